"""Runs kernels, and knows none: the CUDA driver or Triton's interpreter, and the library that holds the memory."""
