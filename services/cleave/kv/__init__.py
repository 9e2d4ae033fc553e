"""The KV cache: block hashes, the block pool, and the hand-off between workers."""
