"""Cases for the vector work of a line search."""

from __future__ import annotations

from fastopt_kernels.interface.line import Line
from fastopt_kernels.selfcheck import Inputs, case

_N = 1100


@case(moves="4n")
def trial_point(kernels: Line, make: Inputs) -> object:
    kept, lent = make.normal(_N), make.normal(_N)
    return kernels.trial_point(make.normal(_N), make.normal(_N), 0.3, kept, lent), kept, lent


@case(moves="3n")
def measure_gradient(kernels: Line, make: Inputs) -> object:
    kept = make.normal(_N)
    return kernels.measure_gradient(make.normal(_N), make.normal(_N), kept), kept


@case(moves="6n")
def curvature_pair(kernels: Line, make: Inputs) -> object:
    x, gradient = make.normal(_N), make.normal(_N)
    kernels.curvature_pair(make.normal(_N), make.normal(_N), x, gradient)
    return x, gradient
