"""Where a worker keeps KV below its pool: host memory, and a folder on disk."""
