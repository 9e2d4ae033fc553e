"""Model families, each a plain class over `Ops`."""
