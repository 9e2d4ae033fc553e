"""The decode worker: samples every token."""
