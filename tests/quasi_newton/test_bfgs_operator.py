"""`fastopt.BFGS`: a packed triangle whose updates wait for the next pass."""

import copy
import itertools

import numpy as np
import pytest
from scipy.sparse.linalg import aslinearoperator

import fastopt
from fastopt import BFGS, UpdateStatus, load_state, save_state
from fastopt.quasi_newton.packed import PackedInverse
from tests.quasi_newton.curvature_support import (
    DTYPES,
    HOST,
    TOLERANCE,
    assert_close,
    pairs,
    positive_definite,
    snapshot,
    textbook_update,
)
from tests.support.backends import EMULATED, only
from tests.support.interrupts import interrupted
from tests.support.memory import peak_bytes
from tests.support.optional import need
from tests.support.pickles import with_read_only_buffers
from tests.support.threads import numba_threads


def filled(backend, S, Y, **options):
    H = BFGS(S.shape[1], **options)
    for s, y in zip(S, Y, strict=True):
        assert H.update(backend.array(s), backend.array(y))
    return H


def textbook(S, Y, gamma="auto"):
    S, Y = S.astype("float64"), Y.astype("float64")
    H = np.eye(S.shape[1]) * (S[0] @ Y[0] / (Y[0] @ Y[0]) if gamma == "auto" else gamma)
    for s, y in zip(S, Y, strict=True):
        H = textbook_update(H, s, y)
    return H


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "gamma"), [(1, "auto"), (2, 0.5), (7, "auto"), (131, 3.0)])
def test_every_product_is_that_of_the_textbook_matrix(backend, dtype, n, gamma):
    rng = np.random.default_rng(n)
    (S, Y), V = pairs(rng, 4, n, dtype), rng.standard_normal((n, 11)).astype(dtype)
    H, expected = filled(backend, S, Y, gamma=gamma), textbook(S, Y, gamma)
    for operand in (V[:, :0], V, V[:, :3], V[:, 0]):
        found = backend.host(H @ backend.array(operand))
        assert found.dtype == dtype
        assert_close(found, expected @ operand, TOLERANCE[dtype])
        found = backend.host(backend.array(operand.T) @ H)
        assert_close(found, operand.T @ expected, TOLERANCE[dtype])
    dense = backend.host(H.todense())
    assert_close(dense, expected, TOLERANCE[dtype])
    assert np.array_equal(dense, dense.T)
    assert H.n_pairs == 4


@only("cpu")
@pytest.mark.parametrize("n", [255, 256, 513, 518, 1031])
def test_bands_and_runs_of_columns_miss_no_entry(backend, n):
    S, Y = pairs(np.random.default_rng(n), 3, n)
    H, matrix = filled(backend, S, Y, gamma=1.0), np.eye(n)
    assert all(fastopt.bfgs_update(matrix, s, y) for s, y in zip(S, Y, strict=True))
    assert_close(H @ S[0], matrix @ S[0], 1e-13)
    assert_close(H.todense(), matrix, 1e-14)


def test_the_bits_do_not_depend_on_the_number_of_threads():
    S, Y = pairs(np.random.default_rng(13), 3, 801)
    with numba_threads(1):
        expected = filled(HOST, S, Y) @ S[0]
    assert np.array_equal(filled(HOST, S, Y) @ S[0], expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_bit_depends_on_when_an_update_is_added_or_on_a_resume(backend, tmp_path, dtype):
    S, Y = pairs(np.random.default_rng(0), 5, 70, dtype)
    lazy, resumed = filled(backend, S[:2], Y[:2]), BFGS(70)
    save_state(tmp_path / "H.npz", filled(backend, S[:2], Y[:2]).state_dict())
    resumed.load_state_dict(load_state(tmp_path / "H.npz"))
    for s, y in zip(backend.array(S[2:]), backend.array(Y[2:]), strict=True):
        assert lazy.update(s, y)
        assert resumed.update(s, y)
        resumed.todense()
    assert np.array_equal(backend.host(lazy @ s), backend.host(resumed @ s))
    assert snapshot(backend, lazy) == snapshot(backend, resumed)


@pytest.mark.parametrize("stored", [0, 2])
def test_a_declined_pair_changes_nothing(backend, stored):
    S, Y = pairs(np.random.default_rng(1), stored, 3)
    H, twin = (filled(backend, S, Y, gamma=1.0) for _ in range(2))
    s = np.array([0.3, 0.4, 0.0])
    for y, grad, status in [
        (-s, None, UpdateStatus.NONPOSITIVE_CURVATURE),
        (s * np.nan, None, UpdateStatus.NON_FINITE),
        (s, backend.array(1e6 * s), UpdateStatus.BELOW_THRESHOLD),
        (1e-18 * s, None, UpdateStatus.ILL_CONDITIONED),
        (1e-320 * s, None, UpdateStatus.OVERFLOW),
    ]:
        assert H.update(backend.array(s), backend.array(y), grad=grad) is status
    assert snapshot(backend, H) == snapshot(backend, twin)


@only("generic", "cpu")
@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1e30), ("float64", 1e200)])
def test_the_scale_of_the_pairs_does_not_matter(backend, dtype, scale):
    S, Y = pairs(np.random.default_rng(2), 3, 5, dtype)
    for factor in (scale, 1 / scale):
        scaled = S * factor, Y * factor
        with np.errstate(all="raise"):
            found = filled(backend, *scaled).todense()
        assert_close(found, textbook(S, Y), TOLERANCE[dtype])


@only("generic", "cpu")
def test_float32_stays_definite_on_a_hessian_that_it_cannot_hold(backend):
    rng, H, declined = np.random.default_rng(3), BFGS(6, gamma=1, dtype="float32"), 0
    hessian = positive_definite(rng, 6, 1e9) / 1e2
    for s in rng.standard_normal((200, 6)):
        declined += not H.update(s, hessian @ s)
        assert np.linalg.eigvalsh(H.todense().astype("float64")).min() > 0
    assert 0 < declined < 200


def test_clearing_starts_again_from_the_next_pair(backend):
    S, Y = pairs(np.random.default_rng(4), 4, 5)
    H = filled(backend, S[:2], 9 * Y[:2])
    H.clear()
    assert np.array_equal(backend.host(H.todense()), np.eye(5))
    assert np.array_equal(backend.host(H @ backend.array(S[0])), S[0])
    assert all(H.update(backend.array(S[i]), backend.array(Y[i])) for i in (2, 3))
    assert snapshot(backend, H) == snapshot(backend, filled(backend, S[2:], Y[2:]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_pass_gives_an_update_and_the_product_after_it(backend, dtype):
    rng = np.random.default_rng(5)
    (S, Y), inverse = pairs(rng, 4, 9, dtype), PackedInverse(backend.xp, 9, dtype)
    Y[2] *= -1
    for row, kept in enumerate([[0], [0, 1], [0, 1], [0, 1, 3]]):
        s, y, v = (backend.array(vector) for vector in (S[row], Y[row], S[row - 1]))
        assert bool(inverse.update_and_apply(s, y, v, s)) == (row != 2)
        assert_close(backend.host(s), textbook(S[kept], Y[kept]) @ S[row - 1], TOLERANCE[dtype])


def test_minimize_makes_one_pass_an_iteration(monkeypatch):
    passes, one_pass = [], PackedInverse._pass
    monkeypatch.setattr(PackedInverse, "_pass", lambda *given: passes.append(1) or one_pass(*given))
    curvatures = np.geomspace(1, 100, 30)
    result = fastopt.minimize(
        lambda x: (curvatures @ x**2 / 2, curvatures * x), np.ones(30), jac=True, method="bfgs"
    )
    assert result.success
    assert len(passes) == result.nit - 1 > 10  # The first pair meets γI, which needs none.


def test_a_given_matrix_is_the_start_only_if_it_is_symmetric_positive_definite(backend):
    rng = np.random.default_rng(6)
    start, (S, Y) = positive_definite(rng, 4), pairs(rng, 1, 4)
    inverse = PackedInverse(backend.xp, 4, "float64")
    for matrix, message in [
        (np.eye(3), "has shape"),
        (start * np.nan, "has entries that are not finite"),
        (np.tril(start), "must be symmetric"),
        (2 - np.eye(4), "must be positive definite"),
    ]:
        with pytest.raises(ValueError, match=f"H0 {message}"):
            inverse.start_from("H0", matrix)
    assert inverse.is_empty
    inverse.start_from("H0", start)
    assert inverse.update(backend.array(S[0]), backend.array(Y[0]))
    assert_close(backend.host(inverse.todense()), textbook_update(start, S[0], Y[0]), 1e-13)


def test_it_is_accepted_where_an_lbfgs_is():
    torch = need("torch")
    S, Y = pairs(np.random.default_rng(7), 3, 5)
    H, matrix = filled(HOST, S, Y), textbook(S, Y)
    assert_close(aslinearoperator(H) @ S.T, matrix @ S.T, 1e-13)
    for s in (-S[0], list(-S[0]), torch.tensor(-S[0])):
        found, expected = (fastopt.double_damping(s, Y[0], each, mu2=0.5) for each in (H, matrix))
        assert found.theta_s < 1
        assert_close(np.asarray(found.s), np.asarray(expected.s), 1e-13)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [(np.tri(3), "symmetric"), (-np.eye(3), "positive definite"), (np.eye(2), "has shape")],
)
def test_an_unfit_state_is_refused_and_changes_nothing(matrix, message):
    H = filled(HOST, *pairs(np.random.default_rng(8), 2, 3))
    state, before = H.state_dict(), snapshot(HOST, H)
    state["history"]["matrix"] = matrix
    with pytest.raises(ValueError, match=message):
        H.load_state_dict(state)
    assert snapshot(HOST, H) == before


@only("generic", "cpu")
def test_ctrl_c_never_adds_an_update_twice_or_in_part(backend):
    S, Y = pairs(np.random.default_rng(9), 3, 4)
    start = filled(HOST, S[:2], Y[:2])
    states = [snapshot(HOST, copy.deepcopy(start)), snapshot(HOST, filled(HOST, S, Y))]
    found = set()
    for moment in itertools.count(step=1 if backend.name == "cpu" else 5):
        H = copy.deepcopy(start)
        if not interrupted(lambda H=H: (H @ S[0], H.update(S[2], Y[2]), H @ S[0]), moment):
            break
        found.add(states.index(snapshot(HOST, H)))
    assert found == {0, 1}


def test_a_pickle_with_read_only_buffers_keeps_its_pending_update():
    S, Y = pairs(np.random.default_rng(10), 3, 5)
    H = with_read_only_buffers(filled(HOST, S[:2], Y[:2]))
    assert H.update(S[2], Y[2])
    assert_close(H.todense(), textbook(S, Y), 1e-13)


@only("generic", "cpu")
def test_it_takes_little_more_than_half_of_a_matrix(backend):
    S, Y = pairs(np.random.default_rng(11), 3, 700)
    filled(backend, S, Y) @ S[0]
    assert peak_bytes(lambda: filled(backend, S, Y) @ S[0]) < 0.65 * 8 * 700**2


@only(*EMULATED)
def test_cuda_waits_once_for_an_update_and_never_for_a_product(backend):
    S, Y = pairs(np.random.default_rng(12), 2, 9)
    H, s, y = filled(backend, S, Y), backend.array(S[0]), backend.array(Y[0])
    with backend.expect(launches=5, waits=1, uploads=0, operations=0):
        H.update(s, y)
    with backend.expect(launches=2, waits=0, uploads=0):
        H @ s
