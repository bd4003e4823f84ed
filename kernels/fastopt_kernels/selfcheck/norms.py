"""Cases for reductions and scaling over tensors of n elements in all."""

from fastopt_kernels.arrays import Array
from fastopt_kernels.dtypes import BFLOAT16
from fastopt_kernels.interface.norms import Norms
from fastopt_kernels.selfcheck import Inputs, case


def _tensors(make: Inputs) -> list[Array]:
    return [make.normal(*shape) for shape in [(3, 1400), (0,), (), (300,)]]


@case(moves="n")
def global_norm(kernels: Norms, make: Inputs) -> object:
    return kernels.global_norm(_tensors(make))


@case(moves="n")
def global_norm_of_one(kernels: Norms, make: Inputs) -> object:
    return kernels.global_norm([make.normal(4200)])


@case(moves="2n")
def scale(kernels: Norms, make: Inputs) -> object:
    tensors = _tensors(make)
    kernels.scale(tensors, 0.3)
    return tensors


@case(moves="2n")
def scale_one(kernels: Norms, make: Inputs) -> object:
    tensor = make.normal(4200)
    kernels.scale([tensor], 0.3)
    return tensor


@case(moves="3n, of 2 bytes")
def clip_bfloat16(kernels: Norms, make: Inputs) -> object:
    tensors = [make.sixteen_bit(BFLOAT16, size) for size in (4200, 301)]
    norm = kernels.global_norm(tensors)
    kernels.scale(tensors, 0.3)
    return norm, tensors


@case(moves="2n")
def measure(kernels: Norms, make: Inputs) -> object:
    return list(kernels.measure(_tensors(make), _tensors(make)))


@case(moves="2n")
def measure_one(kernels: Norms, make: Inputs) -> object:
    return list(kernels.measure([make.normal(4200)], [make.normal(4200)]))
