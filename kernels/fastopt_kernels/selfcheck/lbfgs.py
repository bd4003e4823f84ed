"""An update that evicts a pair, and the product, apart and together."""

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.lbfgs import Lbfgs, Ring
from fastopt_kernels.interface.two_loop import AUTOMATIC
from fastopt_kernels.selfcheck import Inputs, case

_N, _PAIRS = 300, 3


@case(moves="2mn + 8n")
def lbfgs_update(kernels: Lbfgs, make: Inputs) -> object:
    ring = _full_ring(make)
    absent = make.normal(0)
    return _replace_oldest(kernels, make, ring, make.normal(_N), absent, absent), ring


@case(moves="4mn + 3n")
def lbfgs_product(kernels: Lbfgs, make: Inputs) -> object:
    out = make.normal(_N)
    kernels.lbfgs_product(_full_ring(make), _PAIRS, 0.7, make.normal(_N), out)
    return out


@case(moves="4mn + 13n")
def lbfgs_update_and_product(kernels: Lbfgs, make: Inputs) -> object:
    ring, v, out = _full_ring(make), make.normal(_N), make.normal(_N)
    _replace_oldest(kernels, make, ring, make.normal(0), v, out)
    return out


@case(moves="4mn + 13n")
def lbfgs_with_float32_history(kernels: Lbfgs, make: Inputs) -> object:
    ring, v, out = _full_ring(make, "float32"), make.normal(_N), make.normal(_N)
    _replace_oldest(kernels, make, ring, make.normal(0), v, out)
    return out, ring


def _full_ring(make: Inputs, history_dtype: str | None = None) -> Ring:
    S = make.rng.uniform(-0.5, 1.5, (_PAIRS, _N))
    Y = S * make.rng.uniform(0.5, 1.5, _N)
    R = np.triu(S @ Y.T)
    narrow = history_dtype not in (None, make.dtype)
    scales = 2.0 ** np.arange(2 * _PAIRS) if narrow else np.ones(2 * _PAIRS)
    rows = make.array(np.hstack([S, Y]).reshape(-1, _N) / scales[:, None], history_dtype)
    small = np.linalg.inv(R), Y @ Y.T, np.diag(R), scales
    return Ring(rows, *(make.array(matrix, "float64") for matrix in small))


def _replace_oldest(
    kernels: Lbfgs, make: Inputs, ring: Ring, grad: Array, v: Array, out: Array
) -> tuple[int, float, float]:
    s = make.positive(_N)
    y = s * make.positive(_N)
    return kernels.lbfgs_update(ring, _PAIRS, 0, AUTOMATIC, s, y, grad, v, out)
