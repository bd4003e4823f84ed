"""Cases for the group kernels, whose vectors are float64 whatever dtype is being checked."""

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.groups import Groups, Segments
from fastopt_kernels.selfcheck import Inputs, case


def wide_normal(make: Inputs, size: int) -> Array:
    return make.array(make.rng.standard_normal(size), "float64")


def _step(kernels: Groups, make: Inputs, sizes: list[int]) -> object:
    groups = Segments(np.cumsum([0, *sizes]), make.xp)
    radii = make.array(np.sqrt(sizes) * make.rng.uniform(0, 2, len(sizes)), "float64")
    dual, ascent = wide_normal(make, sum(sizes)), wide_normal(make, sum(sizes))
    return kernels.dual_step(dual, ascent, 0.3, groups, radii)


@case(moves="m")
def group_norms(kernels: Groups, make: Inputs) -> object:
    groups = Segments(np.cumsum([0, 1, 70, 3, 9, 30]), make.xp)
    return kernels.group_norms(wide_normal(make, groups.elements), groups)


@case(moves="3m")
def dual_step_groups(kernels: Groups, make: Inputs) -> object:
    return _step(kernels, make, [1, 70, 3, 9, 30])


@case(moves="4m")
def dual_step_l1(kernels: Groups, make: Inputs) -> object:
    return _step(kernels, make, [1] * 300)
