"""`Ops` for NVIDIA GPUs, on Triton kernels."""
