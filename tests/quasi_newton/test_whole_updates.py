"""Updates are whole under Ctrl-C and from threads, and mind neither pickles nor errstate."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastopt
from tests.quasi_newton.curvature_support import HOST, filled, pairs, snapshot, two_loop
from tests.support.backends import only
from tests.support.interrupts import interrupted
from tests.support.pickles import with_read_only_buffers


@only("generic", "cpu")
@pytest.mark.parametrize("stored", [0, 2])
def test_ctrl_c_leaves_an_lbfgs_before_or_after_its_update(backend, stored):
    S, Y = pairs(np.random.default_rng(0), stored + 1, 4)
    start, end = filled(HOST, S[:-1], Y[:-1], memory=2), filled(HOST, S, Y, memory=2)
    states, found = [snapshot(HOST, start), snapshot(HOST, end)], set()
    for moment in itertools.count():
        H = copy.deepcopy(start)
        if not interrupted(lambda H=H: H.update(S[-1], Y[-1]), moment):
            break
        found.add(states.index(snapshot(HOST, H)))
    assert found == {0, 1}


@only("generic", "cpu")
def test_ctrl_c_leaves_a_matrix_before_or_after_its_update(backend):
    s, end, found = np.linspace(1, 2, 100), np.eye(100), set()
    assert fastopt.bfgs_update(end, s, s**2)
    for moment in itertools.count(step=3):
        H = np.eye(100)
        if not interrupted(lambda H=H: fastopt.bfgs_update(H, s, s**2), moment):
            break
        found.add([np.eye(100).tobytes(), end.tobytes()].index(H.tobytes()))
    assert found == {0, 1}


def test_threads_that_share_an_lbfgs_lose_no_pair_and_see_no_half_of_one():
    n, H = 20_000, fastopt.LBFGS(20_000, memory=64, gamma=1.0)
    S = np.kron(np.eye(40), np.ones(n // 40))  # Orthogonal pairs give one H in any order.

    def update_and_multiply(s):
        assert H.update(s, 4 * s)
        return H @ s

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(update_and_multiply, S)), S / 4, atol=1e-12)
    assert H.n_pairs == 40


def test_an_lbfgs_unpickled_with_read_only_buffers_takes_a_pair():
    S, Y = pairs(np.random.default_rng(1), 3, 5)
    H = with_read_only_buffers(filled(HOST, S[:2], Y[:2]))
    assert H.update(S[2], Y[2])
    np.testing.assert_allclose(H @ S[0], two_loop(S, Y, S[0]))


@only("generic", "cpu")
def test_nothing_raises_under_a_strict_errstate(backend):
    wide = np.array([1.0, 1e-50, 1e-30])
    narrow = wide.astype("float32")

    def results():
        dense, limited = np.eye(3, dtype="float32"), fastopt.LBFGS(3, gamma=1e-20, dtype="float32")
        return pickle.dumps(
            [
                limited @ narrow,
                fastopt.bfgs_update(dense, wide, 2 * wide),
                limited.update(wide, 2 * wide),
                limited @ wide,
                limited.todense(),
                fastopt.lbfgs_hv(narrow[None], narrow[None], narrow, gamma=1e-20),
                fastopt.double_damping(wide, -wide, dense, mu2=0.5),
                fastopt.double_damping(wide, -wide, limited, mu2=0.5),
                dense,
            ]
        )

    expected = results()
    with np.errstate(all="raise"):
        assert results() == expected
