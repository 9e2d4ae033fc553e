"""The KV cache: who owns each block, its memory, and KV transfers between workers."""
