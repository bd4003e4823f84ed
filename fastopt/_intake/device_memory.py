"""CuPy views of device memory that another library owns."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastopt._extras import import_extra
from fastopt._intake.streams import join
from fastopt_kernels import arrays
from fastopt_kernels.arrays import Array
from fastopt_kernels.dtypes import DType


def cupy() -> Any:
    """CuPy, or an error that says how to get it."""
    name, purpose = arrays.DEVICE_MODULE, "An array on a CUDA device"
    return sys.modules.get(name) or import_extra(name, extra="cuda13", purpose=purpose)


def view_at(
    address: int,
    shape: Sequence[int],
    dtype: DType,
    strides: Sequence[int] | None,
    *,
    device: int,
    owner: object,
) -> Array:
    """The view keeps `owner` alive. The strides are in bytes, or None for C order."""
    before, size = 0, math.prod(shape) * dtype.itemsize
    if size and strides is not None:
        reaches = [stride * (length - 1) for stride, length in zip(strides, shape, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + dtype.itemsize
    xp = cupy()
    memory = xp.cuda.UnownedMemory(address - before, size, owner, device)
    pointer = xp.cuda.MemoryPointer(memory, before)
    return xp.ndarray(tuple(shape), dtype, pointer, None if strides is None else tuple(strides))


def refuse_misaligned(name: str, array: Array) -> None:
    """Even CuPy's own copy would fault on such an array, and leave the device unusable."""
    offsets = [array.data.ptr]
    if not array.flags.c_contiguous:
        offsets += [stride for stride, n in zip(array.strides, array.shape, strict=True) if n > 1]
    if math.gcd(*offsets) % array.itemsize and array.size:
        raise ValueError(
            f"{name} is misaligned; on a GPU its elements must lie at multiples of "
            f"{array.itemsize} bytes"
        )


def has_only_cuda_interface(value: object) -> bool:
    """Whether it shares its memory by `__cuda_array_interface__` alone, as Numba's arrays do."""
    return not hasattr(value, "__dlpack_device__") and hasattr(value, "__cuda_array_interface__")


def interface_device(name: str, value: Any) -> int:
    """The interface does not say, so the driver is asked. An empty array has no address."""
    runtime, (address, _) = cupy().cuda.runtime, value.__cuda_array_interface__["data"]
    device: int = runtime.pointerGetAttributes(address).device if address else runtime.getDevice()
    if device < 0:
        raise ValueError(f"{name} has an address that CUDA does not know; it must be on a device")
    return device


def wait_for_producer(value: Any) -> None:
    """Block the host until the stream that the interface names, if any, has done its work."""
    if (stream := value.__cuda_array_interface__.get("stream")) is not None:
        cupy().cuda.runtime.streamSynchronize(stream)


def interface_view(name: str, value: Any, *, written: bool) -> Array:
    """`cupy.asarray` would write to a read-only array, and make the host wait for its stream."""
    interface = value.__cuda_array_interface__
    (address, is_read_only), dtype = interface["data"], np.dtype(interface["typestr"])
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; fill it first")
    if dtype.kind not in "fiub" or not dtype.isnative:
        raise TypeError(f"{name} has dtype {dtype}; it must hold real numbers in native byte order")
    if written and is_read_only:
        raise ValueError(f"{name} is read-only; it must be writable")
    if (stream := interface.get("stream")) is not None:
        join(stream)
    shape, strides = interface["shape"], interface.get("strides")
    device = interface_device(name, value)
    return view_at(address or 0, shape, dtype, strides, device=device, owner=value)
