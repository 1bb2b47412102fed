"""What differs between a CPU and a GPU, outside the kernels."""
