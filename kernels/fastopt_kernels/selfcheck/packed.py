"""A pass over a packed triangle, the product after an update, and unpacking."""

from fastopt_kernels.interface.packed import Packed, Triangle, row_start
from fastopt_kernels.selfcheck import Inputs, case

_N = 70


@case(moves="n²")
def packed_pass(kernels: Packed, make: Inputs) -> object:
    H = _triangle(make, _N)
    return kernels.packed_pass(H, make.normal(3, _N), make.normal(3, _N)), H


@case(moves="10n")
def updated_product(kernels: Packed, make: Inputs) -> object:
    diagonal, v, Hv, out = (make.normal(_N) for _ in range(4))
    kernels.updated_product(diagonal, make.normal(3, _N), v, Hv.astype("float64"), out)
    return out


@case(moves="2hn")
def unpack_rows(kernels: Packed, make: Inputs) -> object:
    out = make.normal(18, 21)
    kernels.unpack_rows(_triangle(make, 21), 3, out)
    return out


def _triangle(make: Inputs, n: int) -> Triangle:
    return Triangle(make.normal(row_start(n)), make.normal(n))
