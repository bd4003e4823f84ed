"""Cases for the vector work of a line search in a box."""

import numpy as np

from fastopt_kernels.interface.box import BoxLine, ClippedPath
from fastopt_kernels.selfcheck import Inputs, case

_N = 1100


def _path(make: Inputs) -> ClippedPath:
    """Variables of every kind: free, bounded on one side or both, fixed, and on their bounds."""
    lower = np.resize([-np.inf, -0.5, -np.inf, -0.5, 0.25], _N)
    upper = np.resize([np.inf, np.inf, 0.5, 0.5, 0.25], _N)
    x = make.rng.standard_normal(_N).clip(lower, upper)
    return ClippedPath(make.array(x), make.normal(_N), 0.3, make.array(lower), make.array(upper))


@case(moves="7n")
def clipped_point(kernels: BoxLine, make: Inputs) -> object:
    path, out = _path(make), make.normal(_N)
    return kernels.clipped_point(path, make.normal(_N), out), path.direction, out


@case(moves="5n")
def measure_projected(kernels: BoxLine, make: Inputs) -> object:
    return kernels.measure_projected(_path(make), make.normal(_N))


@case(moves="11n")
def take_clipped_step(kernels: BoxLine, make: Inputs) -> object:
    path = _path(make)
    gradient, new, y, projected = (make.normal(_N) for _ in range(4))
    kernels.take_clipped_step(path, gradient, new, y, projected)
    return path.x, path.direction, gradient, y, projected
