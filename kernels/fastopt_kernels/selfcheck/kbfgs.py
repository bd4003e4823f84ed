"""Each K-BFGS kernel, on finite numbers and then on a planted fault."""

import math

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.kbfgs import KBFGSKernels, blend
from fastopt_kernels.selfcheck import Inputs, case


@case(moves="B·n")
def kbfgs_column_means(kernels: KBFGSKernels, make: Inputs) -> object:
    means, faults = make.xp.empty((2, 90), "float64"), _faults(make)
    kernels.column_means(make.positive(37, 90), means[0], faults[:1])
    kernels.column_means(_with_infinity(make, 2, 90), means[1], faults[1:])
    return means[0], faults


@case(moves="3n²")
def kbfgs_average_inputs(kernels: KBFGSKernels, make: Inputs) -> object:
    new, old, faults = make.normal(2, 34, 34), make.normal(34, 34), _faults(make)
    c, means = blend(make.dtype, keep=0.9, gain=0.02, extra_gain=0.1), make.normal(34)
    means = means.astype("float64")
    kernels.average_inputs(new[0], old, make.normal(33, 33), means, c, faults[:1])
    kernels.average_inputs(new[1], old, _with_infinity(make, 34, 34), means, c, faults[1:])
    return new[0], faults


@case(moves="4n")
def kbfgs_average_gradient(kernels: KBFGSKernels, make: Inputs) -> object:
    new, old, faults = make.normal(31, 38), make.normal(31, 38), _faults(make)
    c = blend(make.dtype, keep=0.9, gain=0.1, extra_gain=0.01)
    kernels.average_gradient(new, old, 0, make.normal(31, 37), make.normal(31, 37), c, faults[:1])
    bias, gradient = make.normal(31, 1), _with_infinity(make, 31, 1)
    kernels.average_gradient(new, old, 37, gradient, bias, c, faults[1:])
    return new[:-1], faults


@case(moves="3n")
def kbfgs_descend(kernels: KBFGSKernels, make: Inputs) -> object:
    weight, bias, faults = make.normal(31, 37), make.normal(31, 1), _faults(make)
    direction, lr = _with_infinity(make, 31, 38), np.array(0.3, make.dtype)[()]
    kernels.descend(weight, direction, 0, lr, faults[:1])
    kernels.descend(bias, direction, 37, lr, faults[1:])
    return weight, bias[:-1], faults


def _faults(make: Inputs) -> Array:
    return make.array([0, 0], "int32")


def _with_infinity(make: Inputs, rows: int, columns: int) -> Array:
    values = make.rng.standard_normal((rows, columns))
    values[-1, -1] = math.inf
    return make.array(values)
