"""The `backend` fixture, which runs a test on every back end through the public functions::

    def test_mean(backend):
        samples = backend.array([[1.0], [3.0]], "float32")
        with backend.expect(launches=2, waits=1):
            stats = fastopt.gradient_stats(samples)
        assert backend.host(stats.mean) == [2.0]

Its variants:

    generic, cpu      NumPy arrays
    cuda-generic      `generic` on a strict stand-in for CuPy, as when numba-cuda is missing
    cuda-forwards     the CUDA kernels on that stand-in, emulated with threads in rising order
    cuda-backwards    the same, in falling order
    cuda-card         real CuPy on a real card: marked `gpu`, and skipped where there is none

`@only("cpu", "cuda-forwards", "cuda-card")` narrows a slow test, and the fixture `cuda_backend`
has the last three alone. Each kernel takes about a second to compile for each set of argument
types (dtype, rank and layout), so keep those few.
"""

import functools
import importlib
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import fastopt
from fastopt_kernels import arrays, cuda
from tests.support.optional import unavailable

EMULATED = ("cuda-forwards", "cuda-backwards")
FUSED_CUDA = (*EMULATED, "cuda-card")
VARIANTS = ("generic", "cpu", "cuda-generic", *FUSED_CUDA)


class Backend:
    """One variant.

    Attributes:
        variant: Its id, such as "cuda-forwards".
        name: The kernels in use: "generic", "cpu" or "cuda".
        on_device: Whether arrays are CuPy's, or its stand-in's.
        xp: The module that makes them.
    """

    def __init__(self, variant):
        self.variant = variant
        self.name = "cuda" if variant in FUSED_CUDA else variant.removeprefix("cuda-")
        self.on_device = variant.startswith("cuda")
        self.xp = arrays.device_module() if self.on_device else np

    def array(self, values, dtype=None):
        """A copy of host values on this back end. Fortran order is kept."""
        return self.xp.asarray(np.array(values, dtype))

    def host(self, array):
        """A NumPy copy of a result, which must be of this back end's kind."""
        kinds = self.xp.ndarray if self.on_device else (np.ndarray, np.generic)
        assert isinstance(array, kinds), f"{type(array)} is not an array of {self.variant}"
        return array.get() if self.on_device else np.array(array)

    def sparse(self, matrix):
        """A SciPy sparse matrix as this back end's CSR matrix."""
        if not self.on_device:
            return matrix.tocsr(copy=True)
        return importlib.import_module(f"{self.xp.__name__}x.scipy.sparse").csr_matrix(matrix)

    def kernels(self, family):
        """A family's module, for a test below the public functions."""
        return family.on(self.name)

    def counting(self):
        """A block that gives `launches`, `waits`, `uploads` and `operations` once it has ended.

        Only the stand-in counts: elsewhere they are all zero.
        """
        from tests.support.strict_cupy.activity import counting

        return counting()

    @contextmanager
    def expect(self, **expected):
        """Assert some of the counts of `counting`, on the emulated variants."""
        with self.counting() as counts:
            yield
        if self.variant in EMULATED:
            assert {name: getattr(counts, name) for name in expected} == expected


@functools.cache
def why_no_card():
    try:
        if importlib.import_module("cupy").cuda.runtime.getDeviceCount() == 0:
            return "there is no CUDA card"
    except (ImportError, RuntimeError) as error:
        return f"there is no CUDA card ({str(error).strip().splitlines()[0]})"
    return None


@contextmanager
def activated(variant):
    """The `Backend` for a variant, in force until the block ends."""
    if variant == "cuda-card" and why_no_card():
        pytest.skip(why_no_card())
    if variant in FUSED_CUDA and cuda.unavailable_reason():
        unavailable(cuda.unavailable_reason())
    with ExitStack() as stack:
        if variant.endswith("generic"):
            stack.enter_context(fastopt.use_backend("generic"))
        if variant == "cuda-generic":
            from tests.support.emulator import on_strict_arrays

            stack.enter_context(on_strict_arrays())
        if variant in EMULATED:
            from tests.support.emulator import emulated

            stack.enter_context(emulated(backwards=variant == "cuda-backwards"))
        yield Backend(variant)


@contextmanager
def capturing(cupy):
    """A block in which CuPy's current stream captures a CUDA graph."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            yield stream
        finally:
            stream.end_capture()


def _parameters(variants):
    return [
        pytest.param(variant, marks=[pytest.mark.gpu] if variant == "cuda-card" else [])
        for variant in variants
    ]


def only(*variants):
    """Decorate a test, to run its `backend` on these variants alone."""
    assert set(variants) <= set(VARIANTS)
    return pytest.mark.parametrize("backend", _parameters(variants), indirect=True)


@pytest.fixture(params=_parameters(VARIANTS))
def backend(request):
    with activated(request.param) as active:
        yield active


@pytest.fixture(params=_parameters(FUSED_CUDA))
def cuda_backend(request):
    with activated(request.param) as active:
        yield active
