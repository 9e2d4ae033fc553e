"""Where a worker can get the KV that its own cache lacks."""
