"""The offline API: the services' own logic in one process, joined by function calls."""
