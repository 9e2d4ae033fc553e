"""The GPU backend: `Ops` on batch-invariant Triton kernels, for NVIDIA GPUs."""
