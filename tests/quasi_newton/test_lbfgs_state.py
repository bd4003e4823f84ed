import copy
import pickle

import numpy as np
import pytest

from fastopt import LBFGS, load_state, save_state
from tests.quasi_newton.curvature_support import (
    DATA,
    DTYPES,
    HOST,
    assert_close,
    filled,
    pairs,
    snapshot,
    two_loop,
)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("stop", "gamma"), [(0, 0.5), (2, "auto"), (4, 0.5)])
def test_resuming_from_a_file_gives_the_same_bits(backend, tmp_path, dtype, stop, gamma):
    S, Y = pairs(np.random.default_rng(0), 6, 9, dtype)
    unbroken, resumed = (
        filled(backend, S[:stop], Y[:stop], memory=3, gamma=gamma),
        LBFGS(9, memory=3),
    )
    save_state(tmp_path / "H.npz", unbroken.state_dict())
    resumed.load_state_dict(load_state(tmp_path / "H.npz"))
    for s, y in zip(backend.array(S[stop:]), backend.array(Y[stop:]), strict=True):
        assert np.array_equal(backend.host(resumed @ s), backend.host(unbroken @ s))
        assert resumed.update(s, y)
        assert unbroken.update(s, y)
    assert snapshot(backend, resumed) == snapshot(backend, unbroken)


def test_a_state_is_a_copy_both_ways_and_rolls_an_object_back(backend):
    S, Y = pairs(np.random.default_rng(1), 3, 4)
    H = filled(backend, S[:2], Y[:2], memory=2)
    state, before = H.state_dict(), snapshot(backend, H)
    H.update(backend.array(S[2]), backend.array(Y[2]))
    H.load_state_dict(state)
    state["history"]["rows"][...] = 0
    assert snapshot(backend, H) == before


def test_a_file_of_format_1_still_opens():
    S = np.array([[1, 0, 2], [0, 1, 1], [3, 1, 0], [1, -1, 1]])
    Y = S * [1, 2, 4] + 1
    H = LBFGS(3, memory=2)
    H.load_state_dict(load_state(DATA / "state" / "lbfgs-format1.npz"))
    assert_close(H.todense(), two_loop(S[1:3], Y[1:3], np.eye(3)), 1e-12)
    assert H.update(S[3], Y[3])
    assert_close(H.todense(), two_loop(S[2:], Y[2:], np.eye(3)), 1e-12)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kind": "Adam"}, ValueError, "of kind 'Adam'"),
        ({"n": 5}, ValueError, "state has n=5, but this LBFGS has n=4"),
        ({"memory": 2}, ValueError, "memory=2"),
        ({"gamma": -1.0}, ValueError, "gamma"),
        ({"dtype": "float32"}, TypeError, "state has dtype float32"),
        ({"dtype": None}, ValueError, "dtype must not be None"),
        ({"n_pairs": 4}, ValueError, "4 pairs"),
        ({"next_slot": 0}, ValueError, "next slot 0"),
        ({"current_gamma": np.nan}, ValueError, "current_gamma"),
        ({"rows": np.ones((4, 5))}, ValueError, r"'rows'\] has shape"),
        ({"rows": np.ones((4, 4), "float32")}, TypeError, r"'rows'\] has dtype"),
        ({"curvature": np.array([1, np.inf])}, ValueError, "'curvature'.* not finite"),
    ],
)
def test_an_unfit_state_is_refused_and_changes_nothing(change, error, message):
    S, Y = pairs(np.random.default_rng(2), 3, 4)
    H, state = filled(HOST, S, Y, memory=3), filled(HOST, S[:2], Y[:2], memory=3).state_dict()
    (state if change.keys() <= state.keys() else state["history"]).update(change)
    before = snapshot(HOST, H)
    with pytest.raises(error, match=message):
        H.load_state_dict(state)
    assert snapshot(HOST, H) == before


def test_copies_and_pickles_are_independent():
    S, Y = pairs(np.random.default_rng(3), 3, 4)
    H = filled(HOST, S[:2], Y[:2])
    before = snapshot(HOST, H)
    for twin in (copy.deepcopy(H), pickle.loads(pickle.dumps(H))):
        assert twin.update(S[2], Y[2])
        assert_close(twin @ S[0], two_loop(S, Y, S[0]), 1e-12)
    assert snapshot(HOST, H) == before
