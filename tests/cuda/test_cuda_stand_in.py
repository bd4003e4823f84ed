"""The stand-in offers nothing that CuPy lacks, and refuses what CuPy refuses."""

import inspect
import operator

import numpy as np
import pytest

from tests.support import strict_cupy
from tests.support.backends import capturing, only
from tests.support.optional import need
from tests.support.strict_cupy.activity import counting
from tests.support.strict_cupyx.scipy import sparse

# What the stand-in's modules import for their own use.
TOOLS = {"defaultdict", "SimpleNamespace", "activity", "itertools", "np", "scipy", "strict_cupy"}
TOOLS |= {"on_device", "threading", "unwrapped"}


def missing_from(real, stand_in):
    offered = {name for name in dir(stand_in) if not name.startswith("_")}
    return sorted(name for name in offered - TOOLS if not hasattr(real, name))


@pytest.mark.parametrize(
    "path",
    ["ndarray", "linalg", "add", "maximum", "cuda", "cuda.runtime", "cuda.Device", "cuda.Stream"],
)
def test_every_name_exists_in_cupy(path):
    find = operator.attrgetter(path)
    assert missing_from(find(need("cupy")), find(strict_cupy)) == []


def test_every_top_level_and_sparse_name_exists_in_cupy():
    assert missing_from(need("cupy"), strict_cupy) == []
    real = need("cupyx.scipy.sparse")
    assert missing_from(real, sparse) == []
    # CuPy sets these on each instance.
    assert missing_from(real.csr_matrix, sparse.csr_matrix) == ["data", "indices", "indptr"]


@pytest.mark.parametrize("name", ["array", "asarray", "empty", "empty_like"])
def test_written_out_functions_take_only_cupys_keywords(name):
    real = getattr(need("cupy"), name)
    ours = inspect.signature(getattr(strict_cupy, name)).parameters
    assert set(ours) <= set(inspect.signature(real).parameters)


@pytest.mark.parametrize(
    "misuse",
    [
        np.asarray,
        np.sum,
        lambda array: array + np.ones(3),
        lambda array: np.ones(3) @ array,
        lambda array: array * [1, 2, 3],
        lambda array: array.__setitem__(..., np.ones(3)),
        lambda array: strict_cupy.concatenate([array, np.ones(3)]),
        lambda array: strict_cupy.sqrt(array, where=array > 0),
        lambda array: range(array.argmax()),
    ],
)
def test_host_and_device_do_not_mix(misuse):
    with pytest.raises(TypeError):
        misuse(strict_cupy.ones(3))


@pytest.mark.parametrize(
    ("use", "waits"),
    [
        (lambda array: array[0] * array.sum() > array @ array, 0),
        (lambda array: bool(array[0] > 0), 1),
        (lambda array: float(array.sum()), 1),
        (lambda array: array.tolist(), 1),
        (lambda array: array[array > 0], 1),
        (lambda array: max(array), 2),
    ],
)
def test_waits_are_counted(use, waits):
    with counting() as counts:
        use(strict_cupy.ones(3))
    assert counts.waits == waits


@only("cuda-generic", "cuda-card")
def test_leaving_a_with_block_forgets_the_stream_that_use_chose(backend):
    cuda = backend.xp.cuda
    cuda.Stream().use()
    with cuda.Stream():
        pass
    assert cuda.get_current_stream().ptr == 0


@only("cuda-generic", "cuda-card")
def test_nothing_is_uploaded_during_graph_capture(backend):
    with capturing(backend.xp), pytest.raises(RuntimeError, match="capturing"):
        backend.array([1.0, 2.0])


@only("cuda-generic", "cuda-card")
def test_a_null_pointer_is_believed(backend):
    cuda = backend.xp.cuda
    array = backend.xp.ndarray((4,), "f", cuda.MemoryPointer(cuda.UnownedMemory(0, 16, None, 0), 0))
    assert (array.size, array.data.ptr) == (4, 0)


@only("cuda-generic", "cuda-card")
def test_arithmetic_flushes_float32_subnormals_and_a_copy_keeps_them(backend):
    values = backend.array([1e-40, 2e-38, 1.0], "float32")
    assert backend.host(values.copy())[0] > 0
    assert backend.host(values * 1e10)[0] == 0
    values /= 4
    assert backend.host(values).tolist() == [0, 0, 0.25]
