"""NumPy or CuPy views of other libraries' arrays, without a copy."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from fastopt._intake.bfloat16 import from_ml_dtypes
from fastopt._intake.device_memory import (
    cupy,
    has_only_cuda_interface,
    interface_device,
    interface_view,
    refuse_misaligned,
    view_at,
    wait_for_producer,
)
from fastopt._intake.streams import join
from fastopt_kernels import arrays
from fastopt_kernels.arrays import Array
from fastopt_kernels.dtypes import BFLOAT16, STORED, DType, dtype_name

_DLPACK_HOST = (1, 3)  # Ordinary and page-locked memory.
_DLPACK_CUDA = (2, 13)  # Device and managed memory.
_Memory: Any = ctypes.c_char * (sys.maxsize // 2)  # A buffer that starts at any given address.


def is_tensor(value: object) -> bool:
    """Whether this is a PyTorch tensor. Asking never imports PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def mark_changed(tensors: list[Any]) -> None:
    """Bump some PyTorch tensors' versions, so that autograd can tell if it saved one of them."""
    sys.modules["torch"].autograd.graph.increment_version(tensors)


def is_array(value: object) -> bool:
    """Whether this has memory of its own to share, unlike a list or a number."""
    return hasattr(value, "__dlpack_device__") or hasattr(value, "__cuda_array_interface__")


def is_plain(value: Any, shape: tuple[int, ...], dtype: object) -> bool:
    """Whether this is a NumPy array that kernels can read as it is, so that it needs no `Call`."""
    return (
        type(value) is np.ndarray
        and value.shape == shape
        and value.dtype == dtype
        and value.flags.c_contiguous
    )


def device_of(name: str, value: Any) -> int | None:
    """The index of the CUDA device that holds an array, or None for the host."""
    if isinstance(value, np.ndarray):
        return None
    if arrays.is_device_array(value):
        return int(value.data.device_id)
    if is_tensor(value):
        if value.is_cpu or value.is_cuda:
            return None if value.is_cpu else int(value.device.index)
        place = value.device
    elif has_only_cuda_interface(value):
        return interface_device(name, value)
    else:
        place, index = value.__dlpack_device__()
        if place in _DLPACK_HOST or place in _DLPACK_CUDA:
            return None if place in _DLPACK_HOST else int(index)
    raise TypeError(f"{name} is on device {place}; it must be on the host or on a CUDA device")


def describe_device(device: int | None) -> str:
    return "the host" if device is None else f"cuda:{device}"


def float_names(narrow: bool) -> str:
    return "bfloat16, float16, float32 or float64" if narrow else "float32 or float64"


def refuse_masked(name: str, value: object) -> None:
    """Raise for a masked array. Asking never imports `numpy.ma`."""
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; fill it first")


def view(name: str, value: Any, *, written: bool, narrow: bool = False) -> Array:
    """The memory of an array, for which `is_array` holds, as a plain NumPy or CuPy array.

    With `narrow`, a 16-bit tensor is not widened, and any library's bfloat16 becomes `BFLOAT16`.
    """
    if isinstance(value, np.ndarray):
        refuse_masked(name, value)
        return from_ml_dtypes(np.asarray(value)) if narrow else np.asarray(value)
    if arrays.is_device_array(value):
        join("cupy")
        array = value
    elif is_tensor(value):
        if not value.is_cuda:
            return _tensor_view(name, value, written=written, narrow=narrow)
        join("torch")
        array = _tensor_view(name, value, written=written, narrow=narrow)
    elif has_only_cuda_interface(value):
        array = interface_view(name, value, written=written)
    else:
        array = _dlpack_view(name, value, written=written)
    if not arrays.address(array) and array.size:  # CuPy would believe it, and so would a kernel.
        raise _without_memory(name, value)
    if not isinstance(array, np.ndarray):
        refuse_misaligned(name, array)
    return from_ml_dtypes(array) if narrow else array


def on_host(name: str, value: Any, *, narrow: bool = False) -> Array:
    """An array from any library and device as NumPy's, sharing its memory if it is on the host."""
    if is_tensor(value):
        value = value.detach().cpu()
    elif has_only_cuda_interface(value):
        wait_for_producer(value)
    return arrays.to_host(view(name, value, written=False, narrow=narrow))


def _dlpack_view(name: str, value: Any, *, written: bool) -> Array:
    if written and type(value).__module__.startswith("jax"):
        raise TypeError(f"{name} is a JAX array, which is immutable; it must be writable")
    module = np if device_of(name, value) is None else cupy()
    try:
        return module.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot share its memory through DLPack: {error}") from error


def _without_memory(name: str, value: object) -> TypeError:
    advice = "; pass its local shard, from to_local()" if hasattr(value, "to_local") else ""
    return TypeError(f"{name} is a {type(value).__name__} with no memory of its own{advice}")


def _tensor_view(name: str, tensor: Any, *, written: bool, narrow: bool) -> Array:
    if tensor.layout is not sys.modules["torch"].strided:
        raise TypeError(f"{name} is a sparse tensor ({tensor.layout}); it must be dense")
    try:
        storage, address, strides = _memory_of(name, tensor)
        dtype, is_negated = tensor.dtype, tensor.is_neg()
        stored = _array_dtypes().get(dtype) if narrow or dtype.itemsize > 2 else None
        if stored is None and (written or dtype.is_complex):
            needed = float_names(narrow) if written else "real"
            raise TypeError(f"{name} has dtype {dtype}; it must be {needed}")
        if written and is_negated:
            raise ValueError(f"{name} is a lazily negated view; it must be an ordinary tensor")
        if stored is None or is_negated:
            return _exported(tensor, stored)
        if not tensor.is_cpu:  # DLPack would cost more than a launch.
            device = tensor.device.index
            return view_at(address, tensor.shape, stored, strides, device=device, owner=storage)
        if not address:
            return np.empty(tensor.shape, stored)
        # `numpy()` would forbid resizing the storage from then on, as offloading does.
        memory = _Memory.from_address(address)
        memory.owner = storage
        return np.ndarray(tensor.shape, stored, memory, 0, strides)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot share its memory: {error}") from error


def _exported(tensor: Any, stored: DType | None) -> Array:
    """The values of a tensor that is only read, in a copy if kernels cannot take its memory."""
    tensor = tensor.detach().resolve_neg()
    if stored is BFLOAT16:
        tensor = tensor.view(sys.modules["torch"].int16)
    elif stored is None and tensor.is_floating_point():
        tensor = tensor.float()
    array = tensor.numpy() if tensor.is_cpu else cupy().from_dlpack(tensor)
    return array.view(BFLOAT16) if stored is BFLOAT16 else array


@functools.cache
def _array_dtypes() -> dict[Any, DType]:
    """For each of PyTorch's float types that kernels take, the dtype of a view."""
    return {getattr(sys.modules["torch"], dtype_name(dtype)): dtype for dtype in STORED}


def _memory_of(name: str, tensor: Any) -> tuple[Any, int, list[int] | None]:
    """Its storage, its address, and its strides in bytes, or None for C order.

    A null or short storage is refused, so only an empty tensor's address can be 0.
    """
    storage, width, strides, extent = tensor.untyped_storage(), tensor.itemsize, None, tensor.nbytes
    if not tensor.is_contiguous():
        strides = [width * stride for stride in tensor.stride()]
        extent = width + sum(s * (n - 1) for s, n in zip(strides, tensor.shape, strict=True))
    address, offset = tensor.data_ptr(), width * tensor.storage_offset()
    if extent and storage.nbytes() < offset + extent:
        raise ValueError(f"{name} has had its storage freed or cut short; it must hold its values")
    if extent and address == offset:  # The storage starts at the null pointer.
        raise _without_memory(name, tensor)
    return storage, address, strides
