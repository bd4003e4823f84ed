"""Cases for the vector work of a line search."""

from fastopt_kernels.interface.line import Line
from fastopt_kernels.selfcheck import Inputs, case

_N = 1100


@case(moves="4n")
def trial_point(kernels: Line, make: Inputs) -> object:
    x, direction, gradient, out = (make.normal(_N) for _ in range(4))
    return kernels.trial_point(x, direction, 0.3, gradient, out), out


@case(moves="2n")
def measure_gradient(kernels: Line, make: Inputs) -> object:
    return kernels.measure_gradient(make.normal(_N), make.normal(_N))


@case(moves="8n")
def take_step(kernels: Line, make: Inputs) -> object:
    x, direction, gradient, new, y = (make.normal(_N) for _ in range(5))
    kernels.take_step(x, direction, 0.3, gradient, new, y)
    return x, direction, gradient, y
