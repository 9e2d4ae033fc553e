"""Request bodies, and how each becomes the one typed request. Nothing here imports a web framework."""
