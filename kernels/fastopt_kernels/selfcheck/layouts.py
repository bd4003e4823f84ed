"""A case for a transposing copy of n elements."""

from fastopt_kernels.interface.layouts import Layouts
from fastopt_kernels.selfcheck import Inputs, case


@case(moves="2n")
def copy(kernels: Layouts, make: Inputs) -> object:
    target = make.normal(40, 600)
    kernels.copy(make.array(make.rng.random((600, 40)), "float64").T, target)
    return target
