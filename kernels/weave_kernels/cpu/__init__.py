"""Numba kernels, written on explicit SIMD vectors and run on PyTorch's own threads."""
