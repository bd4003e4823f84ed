"""Inputs for the curvature tests, and textbook formulas to check the kernels against."""

import json
from pathlib import Path

import numpy as np

import fastopt
from tests.support.backends import Backend

DATA = Path(__file__).parents[1] / "data"
DTYPES = ("float32", "float64")
HOST = Backend("cpu")
TOLERANCE = {"float32": 2e-5, "float64": 1e-12}


def reference(name):
    return json.loads((DATA / f"{name}.json").read_text())


def assert_close(found, expected, tolerance):
    """Compare to within a share of the largest expected magnitude."""
    expected = np.asarray(expected)
    assert found.shape == expected.shape
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def positive_definite(rng, n, condition=10.0):
    """An exactly symmetric matrix with eigenvalues from 1 to `condition`."""
    basis, _ = np.linalg.qr(rng.standard_normal((n, n)))
    matrix = basis * np.geomspace(1, condition, n) @ basis.T
    return (matrix + matrix.T) / 2


def pairs(rng, m, n, dtype="float64"):
    """Pairs with positive curvature that fit no single quadratic, so that S Yᵀ is not symmetric."""
    S = rng.standard_normal((m, n))
    return S.astype(dtype), (S * rng.uniform(0.5, 2, (m, n))).astype(dtype)


def textbook_update(H, s, y):
    s, y = s.astype("float64"), y.astype("float64")
    projection = np.eye(len(s)) - np.outer(s, y) / (s @ y)
    return projection @ H @ projection.T + np.outer(s, s) / (s @ y)


def two_loop(S, Y, v, gamma="auto"):
    S, Y, q = (np.array(array, "float64") for array in (S, Y, v))
    alphas = []
    for s, y in zip(S[::-1], Y[::-1], strict=True):
        alphas.append(s @ q / (s @ y))
        q -= np.multiply.outer(y, alphas[-1])
    q *= S[-1] @ Y[-1] / (Y[-1] @ Y[-1]) if gamma == "auto" else gamma
    for s, y, alpha in zip(S, Y, alphas[::-1], strict=True):
        q += np.multiply.outer(s, alpha - y @ q / (s @ y))
    return q


def filled(backend, S, Y, **options):
    """An `LBFGS` that has accepted each of these pairs."""
    H = fastopt.LBFGS(np.shape(S)[1], **options)
    for s, y in zip(S, Y, strict=True):
        assert H.update(backend.array(s), backend.array(y))
    return H


def snapshot(backend, H):
    """An `LBFGS`'s whole state, in a form that `==` compares bit for bit."""

    def frozen(value):
        if isinstance(value, dict):
            return {key: frozen(item) for key, item in value.items()}
        return backend.host(value).tobytes() if hasattr(value, "shape") else value

    return frozen(H.state_dict())


def updated(backend, H, s, y, grad=None, dtype=None):
    """The status, and H afterwards. A skipped update must leave every bit as it was."""
    before = np.array(H, dtype)
    H, s, y = (backend.array(array, before.dtype) for array in (before, s, y))
    grad = None if grad is None else backend.array(grad, before.dtype)
    status, after = fastopt.bfgs_update(H, s, y, grad=grad), backend.host(H)
    assert status or after.tobytes() == before.tobytes()
    return status, after
