"""The arrays of one public call."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from fastopt._backend import backend_for
from fastopt._intake import views
from fastopt._intake.bfloat16 import as_tensor, from_ml_dtypes, to_ml_dtypes
from fastopt._intake.device_memory import cupy
from fastopt._intake.overlap import Footprint, overlaps_itself
from fastopt._intake.streams import DeviceScope, StreamOwner
from fastopt_kernels.arrays import Array, ieee_silently, is_dense, same_layout
from fastopt_kernels.dtypes import (
    FLOAT32,
    FLOAT64,
    SIXTEEN_BIT,
    STORED,
    arithmetic_dtype,
    dtype_name,
)
from fastopt_kernels.interface import Backend, Family, Kernels
from fastopt_kernels.interface.layouts import LAYOUTS

FLOATS = (FLOAT32, FLOAT64)

_TILED_FROM = 1 << 13


class Call:
    """Takes in a call's arrays, picks its kernels, and hands back results of the caller's kind.

    The first keyword that is an array, not a list or None, leads: it sets the device, the stream
    and the kind of the results. Everything is checked by the time that `kernels` returns::

        with Call(H=H) as call:
            H = call.written("H", H)
            s = call.read("s", s, dtype=H.dtype, shape=H.shape[:1])
            call.kernels(FAMILY, H).update(H, s)

    Attributes:
        xp: NumPy or CuPy.
        device: The CUDA device's index, or None for the host.
    """

    def __init__(self, /, **candidates: object) -> None:
        self.xp: Any = np
        self.device: int | None = None
        self._leader: object = None
        self._leader_name = "the first array"
        self._entered: DeviceScope | None = None
        self._written: list[tuple[str, Array]] = []
        self._read: list[tuple[str, Array]] = []
        self._tensors: list[object] = []
        for name, value in candidates.items():
            if type(value) is np.ndarray or views.is_array(value):
                self._leader_name, self._leader = name, value
                self.device = views.device_of(name, value)
                break
        if self.device is not None:
            self.xp = cupy()

    def __enter__(self) -> Self:
        if self.device is not None:
            self._entered = DeviceScope(self.xp, self.device, on_torch_stream=self.is_led_by_tensor)
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if self._entered is not None:
            self._entered.close()
        if self._tensors and error_type is None:
            views.mark_changed(self._tensors)

    def written(
        self, name: str, value: Any, like: Array | None = None, *, narrow: bool = False
    ) -> Array:
        """A view of an array that the call will write, with the shape and dtype of `like`.

        With `narrow`, a 16-bit type may stand for float32.
        """
        if type(value) is np.ndarray and self.device is None and value.dtype in FLOATS:
            array = value
        elif views.is_array(value):
            array = self._view(name, value, written=True, narrow=narrow)
            self.will_write((value,))
        else:
            raise TypeError(
                f"{name} is written in place, so it must be an array; got {type(value).__name__}"
            )
        if array.dtype not in (STORED if narrow else FLOATS):
            found, needed = dtype_name(array.dtype), views.float_names(narrow)
            raise TypeError(f"{name} has dtype {found}; it must be {needed}")
        flags = array.flags
        if not flags.c_contiguous and overlaps_itself(array):
            raise ValueError(f"{name} is a broadcast or overlapping view; copy it to write to it")
        if self.device is None and not flags.writeable:
            raise ValueError(f"{name} is read-only; it must be writable")
        if like is not None:
            if array.shape != like.shape:
                raise self._mismatch(name, "shape", array.shape, like.shape, like)
            if array.dtype != like.dtype and FLOAT64 in (array.dtype, like.dtype):
                found, needed = dtype_name(array.dtype), dtype_name(like.dtype)
                raise self._mismatch(name, "dtype", found, needed, like)
        self._written.append((name, array))
        return array

    def read(
        self,
        name: str,
        value: Any,
        like: Array | None = None,
        *,
        dtype: DTypeLike | None = None,
        shape: tuple[int, ...] | None = None,
        any_layout: bool = False,
        narrow: bool = False,
    ) -> Array:
        """An input as a float array on the call's device. It is copied only if it must be.

        Args:
            name: The argument's name, for errors.
            value: An array, a list or a number.
            like: Gives the shape needed, the dtype, and the layout if it is dense.
            dtype: The dtype wanted. By default float32 stays, and all else becomes float64.
            shape: The shape needed.
            any_layout: Keep the strides and, beside `like`, either float type. Otherwise the
                result is in C order, or that of `like`.
            narrow: Keep a 16-bit type. Any other, beside a 16-bit `like`, counts as beside float32.
        """
        if type(value) is np.ndarray and self.device is None:
            array = from_ml_dtypes(value) if narrow and value.itemsize == 2 else value
        elif views.is_array(value):
            array = self._view(name, value, written=False, narrow=narrow)
        else:
            array = self.xp.asarray(_from_numbers(name, value))
        self._read.append((name, array))
        if like is not None:
            if any_layout and array.dtype is like.dtype and array.shape == like.shape:
                return array  # The rest would find the same, in twice the time.
            shape, dtype = like.shape, arithmetic_dtype(like.dtype)
        elif dtype is None:
            dtype = FLOATS[array.dtype != FLOATS[0]]
        if narrow and array.itemsize == 2 and array.dtype in SIXTEEN_BIT:
            dtype = array.dtype
        if array.dtype != dtype and array.dtype.kind not in "fiub":
            raise TypeError(f"{name} has dtype {array.dtype}; it must hold real numbers")
        if shape is not None and array.shape != shape:
            raise self._mismatch(name, "shape", array.shape, shape, like)
        if like is not None:
            as_it_is = any_layout and (array.dtype in FLOATS or array.dtype == dtype)
            return array if as_it_is else self.conformed(array, like, dtype)
        if array.dtype == dtype and (any_layout or array.flags.c_contiguous):
            return array
        return self.copy(array, self.xp.empty_like(array, dtype, "K" if any_layout else "C"))

    def conformed(self, array: Array, like: Array, dtype: DTypeLike | None = None) -> Array:
        """The array, or else a copy, that `lies_like` another, and has its dtype or `dtype`."""
        dtype = like.dtype if dtype is None else dtype
        if array.dtype == dtype and lies_like(array, like):
            return array
        if like.flags.c_contiguous and not self.would_tile(like) and array.itemsize != 2:
            return _in_c_order(array, dtype)
        return self.copy(array, self.xp.empty_like(like, dtype, "K" if is_dense(like) else "C"))

    def copy(self, source: Array, target: Array) -> Array:
        """Fill an array from another of any layout and dtype, and return it."""
        fused = self.would_tile(source) and source.dtype in FLOATS and target.dtype in FLOATS
        LAYOUTS.on(self.backend if fused else "generic").copy(source, target)
        return target

    def would_tile(self, array: Array) -> bool:
        """Whether our tiled kernels beat the array library's copy by enough to compile them."""
        return self.device is None and array.size >= _TILED_FROM

    def kernels(self, family: Family[Kernels], *arrays: Array) -> Kernels:
        """Refuse overlaps, then pick the back end. `cuda` needs `arrays` to be in C order."""
        self.refuse_overlaps()
        if self.device is not None and not all(a.flags.c_contiguous for a in arrays):
            return family.on("generic")
        return family.on(self.backend)

    @property
    def backend(self) -> Backend:
        """The back end for arrays whose layout suits the fused kernels."""
        return backend_for(on_device=self.device is not None)

    @property
    def is_led_by_tensor(self) -> bool:
        return views.is_tensor(self._leader)

    @property
    def stream_owners(self) -> frozenset[StreamOwner]:
        """Those of the arrays so far. A later call that reuses their views must `join` these."""
        return frozenset(self._entered.owners if self._entered else ())

    def join(self, owners: Iterable[StreamOwner]) -> None:
        if self._entered:
            for owner in owners:
                self._entered.join(owner)

    def refuse_overlaps(self) -> None:
        """Raise if an output overlaps another or an input."""
        if self._written and not self._all_own_their_memory():
            self.refuse_inputs_in(self.footprint())

    def footprint(self) -> Footprint:
        """The outputs' memory, proved free of overlaps. It can be kept to check later calls."""
        return Footprint(self._written)

    def refuse_inputs_in(self, footprint: Footprint) -> None:
        footprint.refuse_overlaps(self._read)

    def will_write(self, originals: Iterable[object]) -> None:
        """Have any PyTorch tensors among these marked as changed when the call succeeds."""
        if (torch := sys.modules.get("torch")) is not None:
            self._tensors += [value for value in originals if isinstance(value, torch.Tensor)]

    def nothing_written(self) -> None:
        """Say that the call was skipped, so that no tensor is marked as changed."""
        self._tensors.clear()

    def result(self, array: Array) -> Any:
        """A new array as the kind that went in: NumPy, CuPy or PyTorch."""
        return as_tensor(array) if self.is_led_by_tensor else to_ml_dtypes(array)

    def _view(self, name: str, value: object, *, written: bool, narrow: bool) -> Array:
        device = views.device_of(name, value)
        if device != self.device:
            raise ValueError(
                f"{name} is on {views.describe_device(device)}, but {self._leader_name} is on "
                f"{views.describe_device(self.device)}; they must be on one device"
            )
        return views.view(name, value, written=written, narrow=narrow)

    def _all_own_their_memory(self) -> bool:
        """Distinct NumPy arrays that each own their memory cannot overlap: the usual case."""
        if self.device is not None:
            return False
        arrays = self._written + self._read
        return len({id(array) for _, array in arrays if array.flags.owndata}) == len(arrays)

    def _mismatch(
        self, name: str, what: str, found: object, needed: object, like: Array | None
    ) -> Exception:
        models = [other for other, array in self._written + self._read if array is like]
        source = f", as {models[0]} has" if models else ""
        error = TypeError if what == "dtype" else ValueError
        return error(f"{name} has {what} {found}; it must have {what} {needed}{source}")


def lies_like(array: Array, like: Array) -> bool:
    """Whether an array has the layout of `like` if that is dense, else C order."""
    follows_like = not like.flags.c_contiguous and is_dense(like)
    return same_layout(array, like) if follows_like else bool(array.flags.c_contiguous)


@ieee_silently
def _in_c_order(array: Array, dtype: DTypeLike) -> Array:
    return array.astype(dtype, "C")


def _from_numbers(name: str, value: object) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array of real numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        found = "complex numbers" if array.dtype.kind == "c" else type(value).__name__
        raise TypeError(f"{name} must be an array of real numbers, got {found}")
    if array.ndim > 1 and isinstance(value, (list, tuple)):
        for row in value:
            views.refuse_masked(f"a row of {name}", row)
    return array
