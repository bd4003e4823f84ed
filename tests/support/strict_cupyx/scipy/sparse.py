"""A stand-in for `cupyx.scipy.sparse`: CSR and CSC matrices whose parts are strict arrays."""

import numpy as np
import scipy.sparse

from tests.support import strict_cupy
from tests.support.strict_cupy._array import on_device, unwrapped
from tests.support.strict_cupy.activity import activity


class spmatrix:
    ndim = 2
    format = None

    def __init__(self, arg1, shape=None, dtype=None, copy=False):
        if isinstance(arg1, spmatrix):
            arg1 = arg1._host
        elif scipy.sparse.issparse(arg1):
            activity.uploads += 1
            copy = True
        else:
            arg1 = unwrapped(arg1)
        kind = getattr(scipy.sparse, f"{self.format}_matrix")
        self._host = kind(arg1, shape=shape, dtype=dtype, copy=copy)
        if self._host.dtype.kind not in "fcb":
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")
        self._host.indices = self._host.indices.astype(np.int32, copy=False)
        self._host.indptr = self._host.indptr.astype(np.int32, copy=False)

    shape = property(lambda self: self._host.shape)
    dtype = property(lambda self: self._host.dtype)
    nnz = property(lambda self: self._host.nnz)
    data = property(lambda self: strict_cupy.ndarray(self._host.data))
    indices = property(lambda self: strict_cupy.ndarray(self._host.indices))
    indptr = property(lambda self: strict_cupy.ndarray(self._host.indptr))
    has_canonical_format = property(lambda self: self._host.has_canonical_format)
    T = property(lambda self: self.transpose())

    def __matmul__(self, other):
        return on_device(self._host.__matmul__)(other)

    def dot(self, other):
        return self @ other

    def transpose(self):
        return _like(self._host.T)

    def astype(self, t):
        return _like(self._host.astype(t))

    def copy(self):
        return _like(self._host.copy())

    def tocsr(self, copy=False):
        return _like(self._host.tocsr(copy=copy))

    def tocsc(self, copy=False):
        return _like(self._host.tocsc(copy=copy))

    def toarray(self):
        return strict_cupy.ndarray(self._host.toarray())

    def sum_duplicates(self):
        self._host.sum_duplicates()

    def get(self):
        activity.waits += 1
        return self._host.copy()


class csr_matrix(spmatrix):
    format = "csr"


class csc_matrix(spmatrix):
    format = "csc"


def issparse(x):
    return isinstance(x, spmatrix)


def _like(host):
    matrix = object.__new__(csr_matrix if host.format == "csr" else csc_matrix)
    matrix._host = host
    return matrix
