"""An array in host memory that refuses what `cupy.ndarray` refuses."""

import ctypes
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.support.strict_cupy import cuda
from tests.support.strict_cupy.activity import activity

_KEYWORDS_THAT_CUPY_LACKS = {"where", "initial", "like", "signature", "mean", "correction"}


def unwrapped(value):
    """The NumPy arrays behind an argument."""
    if isinstance(value, ndarray):
        return value._host
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was mixed with device arrays")
    if type(value) in (list, tuple):
        return type(value)(map(unwrapped, value))
    return value


def wrapped(result):
    """A NumPy result as CuPy gives it: even a scalar stays on the device."""
    if isinstance(result, (np.ndarray, np.generic)):
        return ndarray(result)
    if isinstance(result, (list, tuple)):
        return tuple(map(wrapped, result))
    return result


def _flushed(value):
    """CuPy compiles with `-ftz=true`, so its arithmetic takes and gives no float32 subnormals."""
    if getattr(value, "dtype", None) != np.float32:
        return value
    is_subnormal = (abs(value) < np.finfo(np.float32).smallest_normal) & (value != 0)
    return np.where(is_subnormal, value * 0, value) if is_subnormal.any() else value


def _flushing(ufunc):
    def call(*arguments, **keywords):
        result = ufunc(*map(_flushed, arguments[: ufunc.nin]), *arguments[ufunc.nin :], **keywords)
        flushed = _flushed(result)
        if flushed is not result and isinstance(result, np.ndarray):
            result[...] = flushed  # It may be the caller's `out`.
            return result
        return flushed

    return call


def on_device(function, *, launches=True, waits=False):
    """A NumPy function as one of CuPy's, which takes no host array and warns of nothing."""
    is_elementwise = isinstance(function, np.ufunc) and function.signature is None
    compute = _flushing(function) if is_elementwise else function

    def call(*arguments, **keywords):
        if lacking := _KEYWORDS_THAT_CUPY_LACKS & set(keywords):
            raise TypeError(f"CuPy takes no keyword {lacking.pop()!r}")
        if isinstance(function, np.ufunc) and {list, tuple} & set(map(type, arguments)):
            raise TypeError("CuPy's ufuncs take no lists")
        activity.operations += launches
        activity.waits += waits
        host_keywords = {name: unwrapped(value) for name, value in keywords.items()}
        with np.errstate(all="ignore"):
            result = compute(*unwrapped(arguments), **host_keywords)
        out = keywords.get("out")
        if out is None:
            return wrapped(result)
        return out[0] if isinstance(out, tuple) else out

    return call


def _index(key, *, waits_for_masks=True):
    """An index that gives a 0-d view where NumPy would give a scalar. It may hold host arrays."""
    parts = key if isinstance(key, tuple) else (key,)
    parts = [part._host if isinstance(part, ndarray) else part for part in parts]
    for part in parts:
        if isinstance(part, (np.ndarray, list)):
            activity.operations += 1
            activity.waits += waits_for_masks and np.asarray(part).dtype == bool
    return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)


def _at(pointer, shape, dtype, strides):
    if not pointer.ptr:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * (1 << 60)).from_address(1)  # Strides may reach either way.
    memory.owner = pointer
    return np.ndarray(shape, dtype, memory, pointer.ptr - 1, strides)


class ndarray(NDArrayOperatorsMixin):
    __slots__ = ("__weakref__", "_host", "_is_null")
    __hash__ = None

    def __init__(self, host, dtype=None, memptr=None, strides=None):
        """Around a NumPy array. With `memptr` it is CuPy's constructor, and `host` is a shape."""
        self._host = np.asarray(host) if memptr is None else _at(memptr, host, dtype, strides)
        self._is_null = memptr is not None and not memptr.ptr  # CuPy accepts that. NumPy cannot.

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        if method != "__call__":
            return NotImplemented
        return on_device(ufunc)(*inputs, **keywords)

    def __array_function__(self, *_):
        return NotImplemented

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, *, stream=None, **keywords):
        return self._host.__dlpack__(**keywords)

    def __getitem__(self, key):
        return ndarray(self._host[_index(key)])

    def __setitem__(self, key, value):
        if isinstance(value, (list, tuple)):
            raise ValueError("CuPy cannot fill an array from a sequence")
        activity.operations += 1
        with np.errstate(all="ignore"):
            self._host[_index(key, waits_for_masks=not np.isscalar(value))] = unwrapped(value)

    def __imatmul__(self, other):
        return self @ other  # CuPy has no product in place, so `@=` makes a new array.

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __repr__(self):
        return f"device {self._host!r}"

    def __format__(self, specification):
        return format(self.get(), specification)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __deepcopy__(self, _):
        return self.copy()

    def get(self, stream=None, order="C"):
        activity.waits += 1
        return self._host.copy(order)

    def set(self, array):
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise ValueError("`set` needs an array of the same shape and dtype")
        cuda._upload()
        self._host[...] = array

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    @property
    def shape(self):
        return self._host.shape

    @shape.setter
    def shape(self, shape):
        self._host = self._host.reshape(shape, copy=False)

    @property
    def T(self):
        return ndarray(self._host.T)

    @property
    def data(self):
        has_memory = self.size and not self._is_null
        return SimpleNamespace(ptr=self._host.ctypes.data if has_memory else 0, device_id=0)

    @property
    def device(self):
        return cuda.Device(0)

    @property
    def flags(self):
        flags = self._host.flags
        return SimpleNamespace(
            c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous, owndata=flags.owndata
        )


def _add_numpy_members():
    for name in ("dtype", "itemsize", "nbytes", "ndim", "size", "strides"):
        setattr(ndarray, name, property(lambda self, name=name: getattr(self._host, name)))
    for name in ("diagonal", "ravel", "reshape", "squeeze", "swapaxes", "transpose", "view"):
        setattr(ndarray, name, on_device(getattr(np.ndarray, name), launches=False))
    computing = """all any argmax argmin argsort astype clip copy cumsum dot fill flatten max mean
        min prod round sort std sum take trace var"""
    for name in computing.split():
        setattr(ndarray, name, on_device(getattr(np.ndarray, name)))


_add_numpy_members()
