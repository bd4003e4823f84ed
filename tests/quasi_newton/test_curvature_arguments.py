"""What the curvature functions refuse, the kinds of array that they take, and their threads."""

import functools
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

from fastopt import LBFGS, bfgs_update, double_damping, lbfgs_hv, modified_damping, powell_damping
from tests.quasi_newton.curvature_support import HOST, filled, pairs, snapshot
from tests.support.layouts import OnlyDLPack, read_only
from tests.support.optional import need
from tests.support.threads import numba_threads

ONES, EYE = np.ones(3), np.eye(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda H: bfgs_update(H.tolist(), ONES, ONES), TypeError, "H is written in place"),
        (lambda H: bfgs_update(H.astype(int), ONES, ONES), TypeError, "H has dtype int64"),
        (lambda H: bfgs_update(read_only(H), ONES, ONES), ValueError, "H is read-only"),
        (lambda H: bfgs_update(np.ma.array(H), ONES, ONES), TypeError, "H is a masked array"),
        (lambda H: bfgs_update(H[:2], ONES, ONES), ValueError, "must be a square matrix"),
        (lambda H: bfgs_update(H, ONES[:1], ONES), ValueError, r"s has shape \(1,\)"),
        (lambda H: bfgs_update(H, ONES, ONES[:, None]), ValueError, r"y has shape \(3, 1\)"),
        (lambda H: bfgs_update(H, ONES, 2 * ONES, grad=1.0), ValueError, r"grad has shape \(\)"),
        (lambda H: bfgs_update(H, ONES, ONES * 1j), TypeError, "y has dtype complex"),
        (lambda H: bfgs_update(H, H[0], 2 * ONES), ValueError, "s overlaps H"),
        (lambda H: bfgs_update(H, ONES, H[:, 0]), ValueError, "y overlaps H"),
        (lambda H: powell_damping(H, H, H), ValueError, "s has shape .* must be a vector"),
        (lambda H: powell_damping(ONES, ONES, H[:2]), ValueError, r"H has shape \(2, 3\)"),
        (lambda H: powell_damping(ONES, ONES, LBFGS(4)), ValueError, r"H has shape \(4, 4\)"),
        (lambda H: powell_damping(ONES, ONES, None), TypeError, "H must be an array"),
        (lambda H: modified_damping(ONES, ONES[:1], mu=0.5), ValueError, "y has shape"),
        (lambda H: lbfgs_hv(ONES, ONES, ONES), ValueError, r"S has shape \(3,\)"),
        (lambda H: lbfgs_hv(H, H[:2], ONES), ValueError, r"Y has shape \(2, 3\)"),
        (lambda H: lbfgs_hv(H, H, ONES[:2]), ValueError, r"v has shape \(2,\)"),
        (lambda H: lbfgs_hv(H, H, ONES, gamma=0), ValueError, "gamma must be"),
    ],
)
def test_unfit_arrays_are_refused_before_any_write(call, error, message):
    H = np.eye(3)
    with pytest.raises(error, match=message):
        call(H)
    assert np.array_equal(H, EYE)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda H, v: H.update(v[:2], v), ValueError, r"s has shape \(2,\)"),
        (lambda H, v: H.update(v, v * 1j), TypeError, "y has dtype complex"),
        (lambda H, v: H.update(v, v, grad=EYE), ValueError, "grad has shape"),
        (lambda H, v: H @ v[:2], ValueError, r"must have shape \(3,\) or \(3, p\)"),
        (lambda H, v: H @ 2.0, ValueError, r"v has shape \(\)"),
        (lambda H, v: H @ np.ones((3, 3, 3)), ValueError, "v has shape"),
        (lambda H, v: v[:, None] @ H, ValueError, r"\(p, 3\)"),
        (lambda H, v: H @ np.ma.array(v), TypeError, "masked"),
        (lambda H, v: H.matvec(v, out=v), ValueError, "v overlaps out"),
        (lambda H, v: H.matvec(v[::-1], out=v), ValueError, "v overlaps out"),
        (lambda H, v: H.matvec(EYE, out=v), ValueError, "out has shape"),
        (lambda H, v: H.matvec(v, out=v.astype("float32")), TypeError, "out has dtype float32"),
        (lambda H, v: H.matvec(v, out=read_only(v)), ValueError, "out is read-only"),
        (lambda H, v: H.matvec(v, out=[0, 0, 0]), TypeError, "out is written in place"),
    ],
)
def test_an_lbfgs_refuses_unfit_arrays_and_stays_as_it_was(call, error, message):
    H, v = filled(HOST, [ONES], [2 * ONES]), np.ones(3)
    before = snapshot(HOST, H)
    with pytest.raises(error, match=message):
        call(H, v)
    assert (snapshot(HOST, H), v.tolist()) == (before, [1, 1, 1])


@pytest.mark.parametrize(
    ("function", "name", "values"),
    [
        (LBFGS, "n", (0, -1, 2.0)),
        (functools.partial(LBFGS, 3), "memory", (0, 1.5, True)),
        (functools.partial(LBFGS, 3), "gamma", (0, -1, np.nan, np.inf, "scaled", None)),
        (functools.partial(LBFGS, 3), "dtype", (int, "float16", complex, "nonsense")),
        (functools.partial(powell_damping, ONES, ONES, EYE), "mu", (0, 1, np.nan, "0.2")),
        (functools.partial(modified_damping, ONES, ONES), "mu", (0, -1, 3**0.5, np.nan)),
        (functools.partial(double_damping, ONES, ONES, EYE, mu2=1), "mu1", (0, 1)),
        (functools.partial(double_damping, ONES, ONES, EYE), "mu2", (0, 1.001)),
    ],
)
def test_settings_out_of_range_are_refused_by_name(function, name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=f"^{name} must be"):
            function(**{name: value})


def test_the_dtype_comes_from_the_first_pair_unless_given():
    narrow = ONES.astype("float32")
    for H, first, dtype in (
        (LBFGS(3), narrow, "float32"),
        (LBFGS(3), [1, 1, 1], "float64"),
        (LBFGS(3, dtype=np.float64), narrow, "float64"),
    ):
        assert H.update(first, ONES)
        assert H.update(ONES, narrow)
        assert H.dtype == (H @ ONES).dtype == (H @ narrow).dtype == (H @ EYE).dtype == dtype


def test_mixed_devices_are_refused_naming_both(cuda_backend):
    v, on_host = cuda_backend.array(ONES), filled(HOST, [ONES], [ONES])
    on_device = filled(cuda_backend, [ONES], [ONES])
    for call in (
        lambda: bfgs_update(np.eye(3), v, v),
        lambda: on_host @ v,
        lambda: on_host.update(v, v),
        lambda: on_device @ ONES,
        lambda: on_device.update(ONES, ONES),
        lambda: on_device.matvec(v, out=np.ones(3)),
        lambda: lbfgs_hv(EYE, EYE, v),
        lambda: powell_damping(v, v, on_host),
        lambda: double_damping(v, v, EYE, mu2=1),
    ):
        with pytest.raises(ValueError, match=r"host.*cuda:0|cuda:0.*host"):
            call()


def test_tensors_go_in_and_come_out():
    torch = need("torch")
    s, y = torch.tensor([1.0, 0.0], requires_grad=True), torch.tensor([2.0, 0.0])
    dense, limited, out = torch.eye(2), LBFGS(2, gamma=1, dtype=torch.float32), torch.empty(2)
    assert not bfgs_update(dense, s, -y)
    assert dense._version == 0
    assert bfgs_update(dense, s, y)
    assert limited.update(s, y)
    assert limited.matvec(y, out=out) is out
    assert (dense._version, out._version) == (1, 1)
    assert torch.equal(limited.todense(), dense)
    for result in (
        out,
        dense @ y,
        limited @ y,
        y @ limited,
        limited @ [2, 0],
        lbfgs_hv(s[None], y[None], y),
        powell_damping(s, y, dense).s,
        double_damping(s, y, limited, mu2=1).s,
    ):
        assert torch.equal(result, s)
    assert type(limited @ np.ones(2)) is np.ndarray


def test_memory_maps_unaligned_arrays_and_dlpack_exporters(tmp_path):
    def unaligned(values):
        array = np.zeros(values.nbytes + 1, "uint8")[1:].view("float64").reshape(values.shape)
        array[...] = values
        return array

    mapped = np.memmap(tmp_path / "H", "float64", "w+", shape=(3, 3))
    mapped[...] = EYE
    for H in (mapped, unaligned(EYE)):
        assert bfgs_update(H, OnlyDLPack(np.eye(3)[0]), unaligned(2 * EYE[0]))
        assert np.array_equal(H, np.diag([0.5, 1, 1]))
    limited, out = filled(HOST, EYE[:1], 2 * EYE[:1], gamma=1), unaligned(ONES)
    limited.matvec(unaligned(ONES), out=out)
    assert out.tolist() == (limited @ OnlyDLPack(ONES)).tolist() == [0.5, 1, 1]


def threaded_work():
    """The bytes that each kernel gives at a size where it uses threads."""
    S, Y = pairs(np.random.default_rng(0), 4, 100_003)
    limited, dense = filled(HOST, S, Y, memory=3), np.eye(453)
    for s, y in zip(S[:2, :453], Y[:2, :453], strict=True):
        assert bfgs_update(dense, s, y, grad=y)
    damped = double_damping(S[0], -Y[1], limited, mu2=0.9)
    results = (dense, limited @ S[0], lbfgs_hv(S, Y, S[0]), damped.s, damped.y)
    return b"".join(result.tobytes() for result in results)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_same_bits_from_one_thread_from_other_threads_and_from_a_fork():
    expected = threaded_work()
    with numba_threads(1):
        results = [threaded_work()]
    with ThreadPoolExecutor(3) as pool:
        results += [task.result() for task in [pool.submit(threaded_work) for _ in range(3)]]
    with get_context("fork").Pool(1) as pool:
        results.append(pool.apply_async(threaded_work).get(60))
    assert [result == expected for result in results] == [True] * 5
