"""An L-BFGS that stores float64 pairs with the digits of float32."""

import tracemalloc

import numpy as np
import pytest

from fastopt import LBFGS, UpdateStatus, load_state, save_state
from fastopt.quasi_newton.limited import LimitedInverse
from fastopt_kernels.formulas.pairs import to_float32_digits
from tests.quasi_newton.curvature_support import (
    HOST,
    assert_close,
    filled,
    pairs,
    snapshot,
    two_loop,
)
from tests.support.backends import only


def rounded(array):
    return array.astype("float32").astype("float64")


def test_rounding_is_float32s_own_on_ties_too():
    ties = 1 + np.arange(-9, 9) * 2.0**-24
    values = np.r_[ties, -ties, np.random.default_rng(0).normal(size=99), 0, np.inf, np.nan]
    np.testing.assert_array_equal([to_float32_digits(v) for v in values], rounded(values))


@pytest.mark.parametrize("n", [3, 1100])
def test_h_is_that_of_the_rounded_pairs(backend, n):
    S, Y = pairs(np.random.default_rng(1), 5, n)
    H = filled(backend, S, Y, memory=3, history_dtype="float32")
    expected = two_loop(rounded(S[2:]), rounded(Y[2:]), S.T)
    assert H.dtype == "float64"
    assert H.state_dict()["history"]["rows"].dtype == "float32"
    assert_close(backend.host(H @ backend.array(S.T)), expected, 1e-13)
    assert_close(backend.host(H @ backend.array(S[0])), expected[:, 0], 1e-13)


@pytest.mark.parametrize(("of_s", "of_y"), [(-400, -400), (400, 400), (-300, 200), (200, -300)])
def test_pairs_far_outside_the_range_of_float32_survive(backend, of_s, of_y):
    S, Y = pairs(np.random.default_rng(2), 3, 6)
    scaled = np.ldexp(S, of_s), np.ldexp(Y, of_y)
    with np.errstate(all="raise"):
        product = filled(backend, *scaled, history_dtype="float32") @ backend.array(S[0])
    expected = two_loop(rounded(S), rounded(Y), S[0])
    assert_close(np.ldexp(backend.host(product), of_y - of_s), expected, 1e-13)


@pytest.mark.parametrize("stiffness", [1.0, 2.0**70], ids=["compact", "two-loop"])
def test_a_matrix_product_widens_the_pairs_a_block_at_a_time(stiffness):
    S = rounded(np.random.default_rng(3).normal(size=(10, 50_001)))
    Y = rounded(S * np.linspace(1, 3, S.shape[1]))
    S[0, 1:] = Y[0, 1:] = S[1:, 0] = Y[1:, 0] = 0
    Y[0] *= stiffness
    H, V = filled(HOST, S, Y, memory=10, history_dtype="float32"), S[:2] + 1
    tracemalloc.start()
    products = H @ V.T, (V @ H).T
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * (S.nbytes + Y.nbytes)
    for product in products:
        assert_close(product, two_loop(S, Y, V.T), 1e-12)


def test_a_pair_is_judged_as_it_would_be_stored(backend):
    H = LBFGS(2, history_dtype="float32")
    for s, y, status in [
        ([1 + 1e-9, 1], [1, -1], UpdateStatus.NONPOSITIVE_CURVATURE),
        ([1, 1e-50], [0, 1], UpdateStatus.OVERFLOW),
        ([1, np.nan], [1, 1], UpdateStatus.NON_FINITE),
    ]:
        assert H.update(backend.array(s, "float64"), backend.array(y, "float64")) is status


def test_a_stiff_pair_takes_the_two_loop_form_with_its_scales(backend):
    S = np.array([[0.25, 0, 0], [0, 0.5, 0]])
    H = filled(backend, S, S * [2.0**70, 1, 1], history_dtype="float32")
    np.testing.assert_allclose(backend.host(H @ backend.array(np.ones(3))), [2.0**-70, 1, 1])


def test_a_fused_update_and_product_gives_the_bits_of_the_two_apart(backend):
    apart, fused = (LimitedInverse(backend.xp, 9, 2, "float64", None, "float32") for _ in range(2))
    S, Y = pairs(np.random.default_rng(3), 4, 9)
    for vectors in zip(S, Y, S[::-1], np.empty((4, 9)), strict=True):
        s, y, v, expected = map(backend.array, vectors)
        assert apart.update(s, y)
        apart.apply(v, expected)
        assert fused.update_and_apply(s, y, v, s)
        assert np.array_equal(backend.host(s), backend.host(expected))


def test_resuming_gives_the_same_bits_and_needs_the_same_history_dtype(backend, tmp_path):
    S, Y = pairs(np.random.default_rng(4), 4, 9)
    options = {"memory": 2, "history_dtype": "float32"}
    unbroken, resumed = filled(backend, S[:3], 1e9 * Y[:3], **options), LBFGS(9, **options)
    save_state(tmp_path / "H.npz", unbroken.state_dict())
    resumed.load_state_dict(load_state(tmp_path / "H.npz"))
    assert all(H.update(backend.array(S[3]), backend.array(Y[3])) for H in (unbroken, resumed))
    assert snapshot(backend, resumed) == snapshot(backend, unbroken)
    with pytest.raises(ValueError, match="history_dtype=float32, but this LBFGS has"):
        LBFGS(9, memory=2).load_state_dict(unbroken.state_dict())


@only("cpu")
@pytest.mark.parametrize(("dtype", "history_dtype"), [("float32", "float32"), ("float32", float)])
def test_a_history_that_is_no_narrower_changes_nothing(backend, dtype, history_dtype):
    S, Y = pairs(np.random.default_rng(5), 2, 5, dtype)
    found = snapshot(HOST, filled(HOST, S, Y, history_dtype=history_dtype))
    assert found["history"] == snapshot(HOST, filled(HOST, S, Y))["history"]


def test_other_dtypes_are_refused():
    with pytest.raises(TypeError, match="history_dtype must be float32 or float64"):
        LBFGS(2, history_dtype="float16")
