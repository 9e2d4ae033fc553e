"""`Ops` on batch-invariant CPU kernels."""
