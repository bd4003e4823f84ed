"""Fused Numba loops for contiguous host arrays, vectorised and threaded."""

from fastopt_kernels import arrays


def is_usable() -> bool:
    """Whether these kernels can run. They work on addresses, which uncompiled Python cannot."""
    import numba

    return arrays.NUMPY_STRUCT_IS_KNOWN and not numba.config.DISABLE_JIT
