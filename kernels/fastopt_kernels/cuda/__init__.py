"""Fused Numba-CUDA kernels for contiguous CuPy arrays."""
