"""The CUDA back end: Triton kernels, replayed as CUDA graphs."""
