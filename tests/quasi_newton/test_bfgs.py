import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastopt
from fastopt import UpdateStatus, bfgs_update
from tests.quasi_newton.curvature_support import (
    DTYPES,
    TOLERANCE,
    assert_close,
    pairs,
    positive_definite,
    reference,
    textbook_update,
    updated,
)
from tests.support.backends import EMULATED, only
from tests.support.layouts import LAYOUTS, dtypes, laid_out, seeds, untouched_around
from tests.support.memory import peak_bytes

REFERENCE = reference("bfgs")


def test_only_an_update_is_true():
    assert [(status.value, bool(status)) for status in UpdateStatus] == [
        (0, True),
        *[(value, False) for value in range(1, 7)],
    ]
    # As an integer, the one true status would equal False, and a sum of statuses would mislead.
    assert not isinstance(UpdateStatus.UPDATED, int)


def test_reference_cases(backend):
    for case in REFERENCE["cases"]:
        status, H = updated(backend, case["H"], case["s"], case["y"], case["g"])
        assert status is UpdateStatus(case["status"]), case["name"]
        assert_close(H, case["H_new"], 1e-12)


def test_reference_sequence(backend):
    H = REFERENCE["sequence"]["H0"]
    for step in REFERENCE["sequence"]["steps"]:
        status, H = updated(backend, H, step["s"], step["y"], step["g"])
        assert status is UpdateStatus(step["status"])
        assert_close(H, step["H_new"], 1e-12)


@given(n=st.integers(1, 40), dtype=dtypes, seed=seeds)
def test_the_textbook_formula_the_secant_equation_symmetry_and_definiteness(
    backend, n, dtype, seed
):
    rng = np.random.default_rng(seed)
    before = positive_definite(rng, n).astype(dtype)
    (s,), (y,) = pairs(rng, 1, n, dtype)
    status, H = updated(backend, before, s, y)
    assert status
    assert_close(H, textbook_update(before, s, y), TOLERANCE[dtype])
    assert_close(H @ y, s, 10 * TOLERANCE[dtype])
    assert np.array_equal(H, H.T)
    assert np.linalg.eigvalsh(H).min() > 0


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_matrix_that_spans_many_blocks_and_threads(backend, dtype):
    rng = np.random.default_rng(0)
    noise = rng.uniform(-1e-3, 1e-3, (451, 451))
    before = (np.eye(451) + (noise + noise.T)).astype(dtype)
    (s,), (y,) = pairs(rng, 1, 451, dtype)
    _, H = updated(backend, before, s, y, grad=y / 100)
    assert_close(H, textbook_update(before, s, y), TOLERANCE[dtype] / 10)
    assert np.array_equal(H, H.T)


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [("float32", (1e-30, 1e-20, 1e-10, 1e12, 1e19, 1e30)), ("float64", (1e-290, 1e-160, 1e290))],
)
def test_scaling_the_pair_changes_nothing(backend, dtype, scales):
    rng = np.random.default_rng(1)
    before, ((s,), (y,)) = positive_definite(rng, 6), pairs(rng, 1, 6)
    for scale in scales:
        status, H = updated(backend, before, s * scale, y * scale, dtype=dtype)
        assert status, scale
        assert_close(H, textbook_update(before, s, y), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_non_finite_entry_outranks_every_other_reason(backend, dtype):
    for fault in (np.nan, np.inf, -np.inf):
        for role in range(3):
            vectors = np.array([[1.0, 1.0, 0.0], [-1.0, -2.0, 0.0], [1.0, 0.0, 0.0]])
            vectors[role, 2] = fault
            assert updated(backend, np.eye(3), *vectors, dtype)[0] is UpdateStatus.NON_FINITE


@pytest.mark.parametrize("dtype", DTYPES)
def test_overflow_is_foreseen_in_the_matrix_s_own_dtype(backend, dtype):
    largest = float(np.finfo(dtype).max)
    root, eye = largest**0.5, np.eye(2)
    assert updated(backend, eye, [root, 0], [0.5 / root, 0], dtype=dtype)[0].name == "OVERFLOW"
    assert updated(backend, eye, [root, 0], [8 / root, 0], dtype=dtype)[0].name == "UPDATED"
    nearly_full = np.diag([1, 0.9 * largest])
    status, _ = updated(backend, nearly_full, [root, root], [4 / root, 0], dtype=dtype)
    assert status is UpdateStatus.OVERFLOW


def test_a_matrix_that_is_not_finite_is_never_called_updated(backend):
    for fault in (np.nan, np.inf):
        H = [[1, 0, fault], [0, 1, 0], [fault, 0, 1]]
        assert updated(backend, H, [1, 1, 0], [1, 1, 0])[0] is UpdateStatus.OVERFLOW


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e25), ("float64", 1e200)])
def test_the_threshold_holds_for_a_gradient_whose_squares_overflow(backend, dtype, size):
    grad, H = [3 * size, 4 * size], np.eye(2) / size
    assert updated(backend, H, [1, 0], [5.1e-4 * size, 0], grad, dtype)[0]
    status, _ = updated(backend, H, [1, 0], [4.9e-4 * size, 0], grad, dtype)
    assert status is UpdateStatus.BELOW_THRESHOLD


@only("generic", "cpu")
def test_float64_stays_definite_and_float32_symmetric_when_ill_conditioned(backend):
    rng = np.random.default_rng(2)
    hessian, wide, narrow = positive_definite(rng, 10, 1e8), np.eye(10), np.eye(10, dtype="float32")
    for s in rng.standard_normal((1000, 10)):
        assert bfgs_update(wide, s, hessian @ s)
        bfgs_update(narrow, s, hessian @ s)
    assert np.linalg.eigvalsh(wide).min() > 0
    assert np.array_equal(narrow, narrow.T)


@only("generic", "cpu")
def test_noisy_pairs_blow_up_undamped_but_never_to_infinity_and_damping_tames_them(backend):
    undamped, damped = np.eye(8, dtype="float32"), np.eye(8, dtype="float32")
    for s, y in np.random.default_rng(3).standard_normal((1000, 2, 8), "float32"):
        y *= np.sign(s @ y)
        bfgs_update(undamped, s, y)
        assert bfgs_update(damped, *fastopt.double_damping(s, y, damped, mu2=0.3**0.5)[:2])
    assert 1e6 < np.abs(undamped).max() < np.inf
    assert np.linalg.eigvalsh(undamped.astype("float64")).min() > 0
    assert 1e-3 < np.linalg.eigvalsh(damped).min() < np.linalg.eigvalsh(damped).max() < 100


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_updated_in_place(backend, layout):
    rng = np.random.default_rng(4)
    before, ((s,), (y,)) = positive_definite(rng, 70), pairs(rng, 1, 70)
    H, buffer = laid_out(backend, before, layout)
    assert bfgs_update(H, laid_out(backend, s, layout)[0], y.tolist())
    after = backend.host(H)
    assert_close(after, textbook_update(before, s, y), 1e-12)
    assert np.array_equal(after, after.T)
    assert untouched_around(backend, H, buffer)


def test_an_empty_matrix_has_no_curvature(backend):
    assert updated(backend, np.empty((0, 0)), [], [])[0] is UpdateStatus.NONPOSITIVE_CURVATURE


@only("generic", "cpu")
def test_no_second_matrix_is_allocated(backend):
    H, s = np.eye(600), np.ones(600)
    bfgs_update(H, s, 2 * s)
    peak = peak_bytes(lambda: bfgs_update(H, s, 3 * s))
    assert peak < H.nbytes / 5


@only("cuda-generic", *EMULATED)
def test_cuda_launches_and_one_wait(backend):
    H, s, y = backend.array(np.eye(9)), backend.array(np.ones(9)), backend.array(-np.ones(9))
    with backend.expect(launches=5, waits=1, uploads=0, operations=0):
        assert bfgs_update(H, s, s, grad=y)
    with backend.expect(launches=4, waits=1), backend.counting() as counts:
        assert not bfgs_update(H, s, y)
    assert counts.waits <= 1
