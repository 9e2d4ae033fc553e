"""The reference backend, which the others are compared with."""
