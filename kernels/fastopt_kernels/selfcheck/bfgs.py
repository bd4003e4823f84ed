"""The dense product and the dense update."""

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.bfgs import Bfgs
from fastopt_kernels.selfcheck import Inputs, case

_N = 13


@case(moves="n²")
def dense_product(kernels: Bfgs, make: Inputs) -> object:
    return kernels.dense_product(_positive_definite(make), make.normal(_N))


@case(moves="3n²")
def bfgs_update(kernels: Bfgs, make: Inputs) -> object:
    H, s = _positive_definite(make), make.normal(_N)
    summary, factors = kernels.bfgs_factors(H, s, s * make.positive(_N), make.normal(_N))
    kernels.bfgs_update(H, factors)
    return summary, factors, H, H == H.T


@case(moves="13n")
def factors_from_product(kernels: Bfgs, make: Inputs) -> object:
    n = 300
    diagonal, s = make.positive(n), make.normal(n)
    y = s * make.positive(n)
    return kernels.factors_from_product(diagonal, (diagonal * y).astype("float64"), s, y, s[:0])


def _positive_definite(make: Inputs) -> Array:
    noise = make.rng.uniform(-0.5, 0.5, (_N, _N)) / _N
    return make.array(np.eye(_N) + (noise + noise.T))
