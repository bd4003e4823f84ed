"""Rounding never leaves an H that is not positive definite, and such an H is not taken."""

import numpy as np
import pytest

import fastopt
from fastopt import UpdateStatus, bfgs_update
from tests.quasi_newton.curvature_support import DTYPES, filled, positive_definite, updated
from tests.support.backends import only


def is_positive_definite(H):
    return np.linalg.eigvalsh(H.astype("float64")).min() > 0


@pytest.mark.parametrize(
    ("dtype", "fine", "lost"), [("float32", 1e6, 1e8), ("float64", 1e12, 1e16)]
)
def test_a_large_curvature_is_taken_in_or_declined(backend, dtype, fine, lost):
    s = np.array([0.3, 0.0])
    status, H = updated(backend, np.eye(2), s, fine * s, dtype=dtype)
    assert status
    np.testing.assert_allclose(
        H, np.diag([1 / fine, 1]), rtol=0.15 if backend.name == "generic" else 1e-3
    )
    status, _ = updated(backend, np.eye(2), s, lost * s, dtype=dtype)
    assert status is UpdateStatus.ILL_CONDITIONED


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tiny_curvature_is_declined_only_where_it_would_swamp_the_rest(backend, dtype):
    oblique, along_axis = np.array([0.3, 0.4, 0.0]), np.array([0.3, 0.0, 0.0])
    status, _ = updated(backend, np.eye(3), oblique, 1e-18 * oblique, dtype=dtype)
    assert status is UpdateStatus.ILL_CONDITIONED
    _, H = updated(backend, np.eye(3), along_axis, 1e-18 * along_axis, dtype=dtype)
    np.testing.assert_allclose(H, np.diag([1e18, 1, 1]), rtol=1e-6)


def test_an_entry_that_would_underflow_is_declined(backend):
    status, _ = updated(backend, 1e-36 * np.eye(2), [1e-20, 0], [1e20, 0], dtype="float32")
    assert status is UpdateStatus.ILL_CONDITIONED


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_units_of_each_variable_do_not_matter(backend, dtype):
    rng, units = np.random.default_rng(0), np.geomspace(1e-8, 1e8, 6)
    H, hessian, s = positive_definite(rng, 6), positive_definite(rng, 6), rng.standard_normal(6)
    squares = np.outer(units, units)
    status, scaled = updated(backend, H * squares, s * units, hessian @ s / units, dtype=dtype)
    assert status
    np.testing.assert_allclose(scaled / squares, updated(backend, H, s, hessian @ s)[1], atol=1e-4)


def pairs_of(kind, H, rng, spectrum):
    """Pairs of one quadratic, with steps at random, along its eigenvectors, or chosen with H."""
    basis = np.linalg.qr(rng.standard_normal(H.shape))[0]
    hessian = basis * spectrum @ basis.T
    for _ in range(200):
        s = basis[:, rng.integers(len(H))] if kind == "eigen" else rng.standard_normal(len(H))
        s = H @ s if kind == "preconditioned" else s
        yield s, hessian @ s


@only("generic", "cpu")
@pytest.mark.parametrize("kind", ["random", "eigen", "preconditioned"])
@pytest.mark.parametrize(("low", "high"), [(1e-4, 1e4), (1e-2, 1e5), (1e-8, 1)])
def test_float32_stays_definite_on_a_hessian_that_it_cannot_hold(backend, kind, low, high):
    rng = np.random.default_rng(1)
    for spectrum in ([low, high], np.geomspace(low, high, 6), [low] + [high] * 29):
        H = np.eye(len(spectrum), dtype="float32")
        for s, y in pairs_of(kind, H, rng, spectrum):
            assert not bfgs_update(H, s, y) or is_positive_definite(H)


@only("generic", "cpu")
@pytest.mark.parametrize("kind", ["random", "eigen", "preconditioned"])
@pytest.mark.parametrize(("dtype", "condition"), [("float32", 1e4), ("float64", 1e10)])
def test_no_pair_is_declined_on_a_hessian_that_it_can_hold(backend, kind, dtype, condition):
    rng = np.random.default_rng(2)
    for scale in (1, condition**-0.5, 1 / condition):
        H, spectrum = np.eye(20, dtype=dtype), scale * np.geomspace(1, condition, 20)
        assert all(bfgs_update(H, s, y) for s, y in pairs_of(kind, H, rng, spectrum))


def test_a_matrix_that_is_not_symmetric_positive_definite_is_declined(backend):
    s, full = np.array([1.0, -1, 1, -1]), np.eye(4) + 0.3
    corner, hidden = full.copy(), np.eye(4)
    corner[3, 0] = 0
    hidden[1, 3] = hidden[3, 1] = -9
    for H in (
        np.tril(full),
        np.asfortranarray(np.tril(full)),
        corner,
        -np.eye(4),
        np.zeros((4, 4)),
        np.diag([1, 1, -1e-9, 1]),
        np.eye(4) - 2 * (np.eye(4, k=1) + np.eye(4, k=-1)),
        hidden,
    ):
        assert updated(backend, H, s, 2 * s)[0] is UpdateStatus.INVALID_MATRIX


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_computed_inverse_is_symmetric_enough(backend, dtype):
    rng = np.random.default_rng(3)
    hessian, s = positive_definite(rng, 40, 1e3), rng.standard_normal(40)
    H = np.linalg.inv(hessian) * (1 + 1e-5 * rng.standard_normal((40, 40)))
    assert updated(backend, H, s, hessian @ s, dtype=dtype)[0]


@pytest.mark.parametrize(
    ("dtype", "stiff"), [("float32", 1e9), ("float32", 1e18), ("float64", 1e18)]
)
@pytest.mark.parametrize("gamma", [1.0, "auto"])
def test_limited_memory_products_keep_a_tiny_eigenvalue(backend, dtype, stiff, gamma):
    S = np.array([[0.3, 0, 0], [0, 0.7, 0]], dtype)
    Y = (S * [stiff, 1, 1]).astype(dtype)
    H, loaded = filled(backend, S, Y, gamma=gamma), fastopt.LBFGS(3)
    loaded.load_state_dict(H.state_dict())
    ones, S, Y = (backend.array(array, dtype) for array in (np.ones(3), S, Y))
    for diagonal in (
        H @ ones,
        loaded @ ones,
        H.todense().diagonal(),
        fastopt.lbfgs_hv(S, Y, ones, gamma=gamma),
        fastopt.lbfgs_hv(S, Y, ones[:, None], gamma=gamma)[:, 0],
        fastopt.lbfgs_hv(S, Y, backend.xp.eye(3), gamma=gamma).diagonal(),
    ):
        np.testing.assert_allclose(backend.host(diagonal), [1 / stiff, 1, 1], rtol=1e-5)


@only("generic", "cpu")
def test_damped_pairs_of_any_scale_keep_float32_definite(backend):
    rng, H, accepted = np.random.default_rng(4), np.eye(5, dtype="float32"), 0
    for s, y in rng.standard_normal((300, 2, 5)) * 10 ** rng.uniform(-6, 6, (300, 2, 1)):
        accepted += bool(bfgs_update(H, *fastopt.double_damping(s, y, H, mu2=1e-3)[:2]))
        assert is_positive_definite(H)
    assert accepted > 150
