"""The outside APIs, to and from the typed request: a folder for each, and what they share. No web framework."""
