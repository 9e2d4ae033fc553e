"""The `cleave` command."""
