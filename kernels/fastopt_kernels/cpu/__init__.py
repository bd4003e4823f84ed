"""Fused Numba loops for contiguous host arrays, vectorised and threaded."""
