"""A stand-in for CuPy that works in host memory, and is at least as strict as the real one.

It refuses implicit conversion to NumPy and mixing with host arrays, keeps scalars on the device,
fills `empty` arrays with NaN, and counts the times that the host would wait. A test proves that
every name here exists in CuPy, so code that runs on this uses no name that CuPy lacks.
"""

import ctypes as _ctypes

import numpy as np

from tests.support.strict_cupy import cuda, linalg  # noqa: F401
from tests.support.strict_cupy._array import ndarray, on_device, unwrapped
from tests.support.strict_cupy.activity import activity as _activity

_SHARED_WITH_NUMPY = """bool_ dtype finfo float32 float64 iinfo inf int8 int32 int64 intp nan
    newaxis pi uint8 uint64"""
_VIEWS = """atleast_1d atleast_2d broadcast_to diagonal expand_dims flip moveaxis ravel reshape
    result_type squeeze swapaxes transpose"""
_OPERATIONS = """abs absolute add all allclose amax amin any arange argmax argmin argsort
    array_equal ceil clip column_stack concatenate copy copysign copyto cos cumsum diag diff divide
    dot einsum equal exp expm1 eye fill_diagonal floor fmax fmin frexp full full_like greater hstack
    hypot identity inner isclose isfinite isinf isnan ldexp less linspace log log1p log2 logaddexp
    logical_and logical_not logical_or matmul max maximum mean min minimum multiply nan_to_num
    negative not_equal ones ones_like outer power prod reciprocal roll searchsorted sign signbit sin
    sort sqrt square stack std subtract sum take take_along_axis tanh tensordot tile trace tril triu
    var vdot vstack where zeros zeros_like"""
_WAITING = "bincount flatnonzero nonzero repeat unique"  # Their results' sizes depend on the data.

globals().update({name: getattr(np, name) for name in _SHARED_WITH_NUMPY.split()})
globals().update({name: on_device(getattr(np, name), launches=False) for name in _VIEWS.split()})
globals().update({name: on_device(getattr(np, name)) for name in _OPERATIONS.split()})
globals().update({name: on_device(getattr(np, name), waits=True) for name in _WAITING.split()})

count_nonzero = on_device(lambda a, axis=None: np.asarray(np.count_nonzero(a, axis)))
globals()["add"].at = on_device(np.add.at)
globals()["add"].reduceat = on_device(np.add.reduceat)
globals()["maximum"].at = on_device(np.maximum.at)


_capsule_pointer = _ctypes.PYFUNCTYPE(_ctypes.c_void_p, _ctypes.py_object, _ctypes.c_char_p)(
    ("PyCapsule_GetPointer", _ctypes.pythonapi)
)


def _poisoned(host):
    host[...] = np.nan if host.dtype.kind == "f" else np.array(-1).astype(host.dtype)
    return ndarray(host)


def empty(shape, dtype=float, order="C"):
    return _poisoned(np.empty(shape, dtype, order))


def empty_like(prototype, dtype=None, order="K", shape=None):
    return _poisoned(np.empty_like(unwrapped(prototype), dtype, order, shape=shape))


def array(obj, dtype=None, copy=True, order="K"):
    if isinstance(obj, ndarray):
        host = np.array(obj._host, dtype, copy=copy or None, order=order)
        _activity.operations += host is not obj._host
        return obj if host is obj._host else ndarray(host)
    if isinstance(obj, (list, tuple)) and obj and isinstance(obj[0], ndarray):
        _activity.operations += 1
        return ndarray(np.array(unwrapped(obj), dtype, order=order))
    host = np.array(obj, dtype, order=order)
    if host.dtype.kind not in "biufc":
        raise ValueError(f"Unsupported dtype {host.dtype}")
    cuda._upload()
    return ndarray(host)


def asarray(a, dtype=None, order=None):
    return array(a, dtype, copy=False, order=order or "K")


def ascontiguousarray(a, dtype=None):
    return asarray(ndarray(unwrapped(a)), dtype, "C")


def asfortranarray(a, dtype=None):
    return asarray(ndarray(unwrapped(a)), dtype, "F")


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def from_dlpack(array):
    imported, capsule = ndarray(np.from_dlpack(array)), array.__dlpack__()
    tensor = _capsule_pointer(capsule, b"dltensor")
    imported._is_null = not _ctypes.c_size_t.from_address(tensor).value  # Its first field
    return imported
