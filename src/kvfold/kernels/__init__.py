"""Attention over pages: a plan for each step, and kernels that run it for each layer."""
