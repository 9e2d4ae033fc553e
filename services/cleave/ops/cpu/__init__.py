"""The CPU backend: `Ops` on batch-invariant kernels."""
