import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import LbfgsInvHessProduct
from scipy.sparse.linalg import aslinearoperator, cg

from fastopt import LBFGS, UpdateStatus, lbfgs_hv
from fastopt.quasi_newton.limited import LimitedInverse
from tests.quasi_newton.curvature_support import (
    DTYPES,
    HOST,
    TOLERANCE,
    assert_close,
    filled,
    pairs,
    positive_definite,
    reference,
    snapshot,
    textbook_update,
    two_loop,
)
from tests.support.backends import EMULATED, only
from tests.support.layouts import LAYOUTS, dtypes, laid_out, seeds, untouched_around
from tests.support.memory import peak_bytes


def products(backend, S, Y, v, memory=None, gamma="auto"):
    """H v from an `LBFGS` and from `lbfgs_hv`."""
    memory, v = memory or len(S), backend.array(v)
    H = filled(backend, S, Y, memory=memory, gamma=gamma)
    stateless = lbfgs_hv(backend.array(S[-memory:]), backend.array(Y[-memory:]), v, gamma=gamma)
    return backend.host(H @ v), backend.host(stateless)


@pytest.mark.parametrize("run", reference("lbfgs")["runs"], ids=lambda run: run["name"])
def test_reference_runs(backend, run):
    H = LBFGS(run["n"], memory=run["memory"], gamma=run["gamma"])
    v, V = backend.array(run["v"]), backend.array(run["V"])
    gamma = 1 if run["gamma"] == "auto" else run["gamma"]
    assert_close(backend.host(H @ v), gamma * np.array(run["Hv_empty"]), 1e-11)
    assert_close(backend.host(H @ V), gamma * np.array(run["HV_empty"]), 1e-11)
    kept = []
    for step in run["steps"]:
        grad = None if step["g"] is None else backend.array(step["g"])
        status = H.update(backend.array(step["s"]), backend.array(step["y"]), grad=grad)
        assert (bool(status), H.n_pairs) == (step["accepted"], step["count"])
        assert H.gamma == pytest.approx(step["gamma"] or gamma, rel=1e-11)
        initial = 1 if H.n_pairs else gamma  # The reference ignores gamma while it has no pair.
        assert_close(backend.host(H @ v), initial * np.array(step["Hv"]), 1e-11)
        assert_close(backend.host(H @ V), initial * np.array(step["HV"]), 1e-11)
        kept += [(step["s"], step["y"])] * step["accepted"]
    S, Y = (backend.array(rows) for rows in zip(*kept[-run["memory"] :], strict=True))
    assert_close(backend.host(lbfgs_hv(S, Y, v, gamma=run["gamma"])), step["Hv"], 1e-11)
    assert_close(backend.host(lbfgs_hv(S, Y, V, gamma=run["gamma"])), step["HV"], 1e-11)


@settings(max_examples=15)
@given(
    n=st.integers(1, 30),
    memory=st.integers(1, 6),
    offered=st.integers(1, 9),
    gamma=st.sampled_from(["auto", 0.3, 1.0]),
    dtype=dtypes,
    seed=seeds,
)
def test_compact_two_loop_and_dense_forms_agree(backend, n, memory, offered, gamma, dtype, seed):
    rng, tolerance = np.random.default_rng(seed), TOLERANCE[dtype]
    S, Y = pairs(rng, offered, n, dtype)
    v = rng.standard_normal(n).astype(dtype)
    H = filled(backend, S, Y, memory=memory, gamma=gamma)
    S, Y = S[-memory:], Y[-memory:]
    expected = H.gamma * np.eye(n)
    for s, y in zip(S, Y, strict=True):
        expected = textbook_update(expected, s, y)

    dense = backend.host(H.todense())
    assert (H.shape, H.dtype, H.n_pairs, dense.dtype) == ((n, n), dtype, len(S), dtype)
    assert_close(dense, expected, tolerance)
    assert np.array_equal(dense, dense.T)
    assert np.linalg.eigvalsh(dense).min() > 0
    assert_close(backend.host(H @ backend.array(Y[-1])), S[-1], tolerance)
    for product in (H @ backend.array(v), lbfgs_hv(*map(backend.array, (S, Y, v)), gamma=gamma)):
        assert product.dtype == dtype
        assert_close(backend.host(product), two_loop(S, Y, v, gamma), tolerance)


@pytest.mark.parametrize(("n", "dtype"), [(2500, "float32"), (50_003, "float64")])
def test_vectors_that_span_many_blocks_and_threads_match_scipy(backend, n, dtype):
    rng = np.random.default_rng(0)
    (S, Y), v = pairs(rng, 4, n, dtype), rng.standard_normal(n).astype(dtype)
    expected = LbfgsInvHessProduct(S[1:].astype("float64"), Y[1:].astype("float64")) @ v
    for product in products(backend, S, Y, v, memory=3, gamma=1.0):
        assert_close(product, expected, TOLERANCE[dtype] / 10)


@only("cuda-backwards", "cuda-card")
def test_more_pairs_than_a_cuda_block_has_threads(backend):
    rng = np.random.default_rng(1)
    (S, Y), v = pairs(rng, 261, 40), rng.standard_normal(40)
    H = LBFGS(40, memory=260)
    H.load_state_dict(filled(HOST, S[:-1], Y[:-1], memory=260).state_dict())
    assert H.update(backend.array(S[-1]), backend.array(Y[-1]))
    assert_close(backend.host(H @ backend.array(v)), two_loop(S[1:], Y[1:], v), 1e-11)


@pytest.mark.parametrize(
    ("dtype", "scales"), [("float32", (1e-20, 1e-10, 1e12, 1e19)), ("float64", (1e-150, 1e150))]
)
def test_scaling_the_pairs_and_the_operand_scales_only_the_result(backend, dtype, scales):
    rng = np.random.default_rng(2)
    (S, Y), V = pairs(rng, 2, 6), rng.standard_normal((6, 2))
    for scale in scales:
        for operand in (V, V[:, 0]):
            scaled = [(array * scale).astype(dtype) for array in (S, Y, operand)]
            for product in products(backend, *scaled):
                assert_close(product / scale, two_loop(S, Y, operand), TOLERANCE[dtype])


REJECTED = [
    ([1, 0], [-1, 1], None, "NONPOSITIVE_CURVATURE"),
    ([0, 0], [1, 1], None, "NONPOSITIVE_CURVATURE"),
    ([1, 1], [0, 0], None, "NONPOSITIVE_CURVATURE"),
    ([1, 0], [4.9e-4, 0], [3, 4], "BELOW_THRESHOLD"),
    ([1, 0], [1e100, 0], [1e200, 1e200], "BELOW_THRESHOLD"),
    ([np.nan, 1], [1, 1], None, "NON_FINITE"),
    ([1, 1], [np.inf, 1], None, "NON_FINITE"),
    ([1, 1], [-1, -1], [np.nan, 0], "NON_FINITE"),
    ([1e200, 0], [1, 0], None, "OVERFLOW"),
    ([1, 0], [1, 1e200], None, "OVERFLOW"),
    ([1e-160, 0], [1e-160, 0], None, "OVERFLOW"),
    ([1e100, 0], [1e-170, 0], None, "OVERFLOW"),
]


def test_a_rejected_pair_changes_and_evicts_nothing(backend):
    full, empty = filled(backend, *pairs(np.random.default_rng(3), 3, 2), memory=2), LBFGS(2)
    for H in (full, empty):
        before = snapshot(backend, H)
        for *vectors, reason in REJECTED:
            s, y, grad = (vector and backend.array(vector, "float64") for vector in vectors)
            assert H.update(s, y, grad=grad) is UpdateStatus[reason], vectors
            assert snapshot(backend, H) == before
    assert empty.dtype is None


@pytest.mark.parametrize("v", [[1, 2], [[1, 0], [2, 0]]], ids=["vector", "matrix"])
def test_the_stateless_product_never_passes_over_a_pair(backend, v):
    words = {"NONPOSITIVE_CURVATURE": "s·y <= 0", "NON_FINITE": "NaN", "OVERFLOW": "too large"}
    bad = [(s, y, words[reason]) for s, y, grad, reason in REJECTED if grad is None]
    # The last spoils only an automatic gamma, so it must come in the newest row.
    for index, (s, y, fault) in enumerate(reversed(bad)):
        row, gamma = (1, "auto") if index % 2 == 0 else (0, 0.5)
        S, Y = pairs(np.random.default_rng(4), 2, 2)
        S[row], Y[row] = s, y
        arrays = [backend.array(array, "float64") for array in (S, Y, v)]
        if backend.xp is np:
            with pytest.raises(ValueError, match=rf"S\[{row}\], Y\[{row}\].*{fault}"):
                lbfgs_hv(*arrays, gamma=gamma)
        else:
            assert np.isnan(backend.host(lbfgs_hv(*arrays, gamma=gamma))).all()


def test_an_empty_memory_gives_a_new_array_of_gamma_v(backend):
    v, none = backend.array([1, 2], "float32"), backend.array(np.empty((0, 2)), "float32")
    cleared = filled(backend, *pairs(np.random.default_rng(5), 2, 2, "float32"))
    cleared.clear()
    for product, expected in (
        (LBFGS(2) @ v, [1, 2]),
        (cleared @ v, [1, 2]),
        ((cleared @ v[:, None])[:, 0], [1, 2]),
        (LBFGS(2, gamma=0.5) @ v, [0.5, 1]),
        (lbfgs_hv(none, none, v), [1, 2]),
        (lbfgs_hv(none, none, v, gamma=0.5), [0.5, 1]),
    ):
        assert (backend.host(product).tolist(), product.dtype) == (expected, "float32")
        product[...] = 0
    assert backend.host(v).tolist() == [1, 2]
    assert np.array_equal(LBFGS(2, gamma=0.5).todense(), np.eye(2) / 2)


def test_after_clearing_it_behaves_as_new(backend):
    S, Y = pairs(np.random.default_rng(6), 7, 5)
    H = filled(backend, S[:5], Y[:5], memory=3)
    H.clear()
    for s, y in zip(S[5:], Y[5:], strict=True):
        H.update(backend.array(s), backend.array(y))
    assert snapshot(backend, H) == snapshot(backend, filled(backend, S[5:], Y[5:], memory=3))


def test_pairs_are_copied(backend):
    H, s, y = LBFGS(2), backend.array([1.0, 0.0]), backend.array([2.0, 0.0])
    H.update(s, y)
    s[...], y[...] = np.nan, np.nan
    assert backend.host(H @ [2, 4]).tolist() == [1, 2]


@only("generic", "cpu")
def test_thousands_of_evictions_leave_no_drift(backend):
    rng = np.random.default_rng(7)
    (S, Y), v = pairs(rng, 3000, 20, "float32"), rng.standard_normal(20)
    assert_close(filled(backend, S, Y, memory=7) @ v, two_loop(S[-7:], Y[-7:], v), 1e-6)


@only("generic", "cpu")
def test_many_dependent_float32_pairs_stay_definite_in_float64_state(backend):
    rng = np.random.default_rng(8)
    S = rng.standard_normal((100, 5), "float32")
    Y = (S @ positive_definite(rng, 5, 1e6)).astype("float32")
    dense = filled(backend, S, Y, memory=100, dtype="float64").todense()
    assert_close(dense, two_loop(S, Y, np.eye(5)), 1e-10)
    assert np.linalg.eigvalsh(dense).min() > 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(7,), (7, 3), (7, 0)])
def test_operands_and_outputs_of_any_layout_from_either_side(backend, layout, shape):
    rng = np.random.default_rng(9)
    (S, Y), values = pairs(rng, 2, 7), rng.standard_normal(shape)
    H, expected = filled(backend, S, Y), two_loop(S, Y, values)
    v, _ = laid_out(backend, values, layout)
    out, buffer = laid_out(backend, np.full(shape, np.nan), layout)
    assert H.matvec(v, out=out) is out
    assert untouched_around(backend, out, buffer)
    stateless = lbfgs_hv(laid_out(backend, S, layout)[0], laid_out(backend, Y, layout)[0], v)
    for product in (out, H @ v, (v.T @ H).T, stateless):
        assert_close(backend.host(product), expected, 1e-12)


def test_nan_in_the_operand_comes_through(backend):
    for product in products(backend, *pairs(np.random.default_rng(10), 2, 3), [np.nan, 1, 1]):
        assert np.isnan(product).all()


def test_scipy_takes_it_as_a_preconditioner():
    rng = np.random.default_rng(11)
    A, H, b = positive_definite(rng, 8, 1e3), LBFGS(8, memory=8), rng.standard_normal(8)
    assert np.array_equal(aslinearoperator(H) @ b, b)
    for s in np.linalg.eigh(A).eigenvectors.T:
        H.update(s, A @ s)
    operator = aslinearoperator(H)
    for inverse in (operator, operator.T, operator.H):
        assert_close(inverse @ A, np.eye(8), 1e-10)
    assert_close(cg(A, b, M=H, maxiter=1)[0], np.linalg.solve(A, b), 1e-10)


@only("generic", "cpu")
@pytest.mark.parametrize("dtype", DTYPES)
def test_neither_an_update_nor_a_product_copies_the_history(backend, dtype):
    S, Y = pairs(np.random.default_rng(12), 21, 4000, dtype)
    H = filled(backend, S, Y, memory=20)
    H @ S[0]
    peak = peak_bytes(lambda: (H.update(S[0], Y[0]), H @ S[0]))
    assert peak < S.nbytes / 3


@pytest.mark.parametrize("n", [5, 2500])
def test_a_fused_update_and_product_gives_the_bits_of_the_two_apart(backend, n):
    rng = np.random.default_rng(13)
    apart, fused = (LimitedInverse(backend.xp, n, 3, "float64") for _ in range(2))
    S, Y = pairs(rng, 6, n)
    Y[2] *= -1
    for vectors in zip(S, Y, rng.standard_normal((6, n)), np.empty((6, n)), strict=True):
        s, y, v, expected = map(backend.array, vectors)
        status = apart.update(s, y)
        apart.apply(v, expected)
        assert fused.update_and_apply(s, y, v, s) is status
        assert np.array_equal(backend.host(s), backend.host(expected))
    assert_close(backend.host(s), two_loop(S[3:], Y[3:], vectors[2]), 1e-12)


@only("generic", "cpu")
@pytest.mark.parametrize(
    ("dtype", "history_dtype", "size", "v_size"),
    [
        ("float32", None, 1e10, 1),
        ("float64", "float32", 1e-60, 1),
        ("float64", None, 1e-140, 1e-180),  # s·v underflows until the pair is scaled.
        ("float64", None, 1e140, 1e180),
    ],
)
def test_fusing_keeps_the_bits_in_any_dtype_and_range(backend, dtype, history_dtype, size, v_size):
    apart, fused = (LimitedInverse(np, 1031, 5, dtype, None, history_dtype) for _ in range(2))
    S, Y = pairs(np.random.default_rng(3), 7, 1031, dtype)
    for s, y, v in zip(size * S, size * Y, v_size * S[::-1], strict=True):
        expected = np.empty_like(s)
        assert apart.update(s, y)
        apart.apply(v, expected)
        assert fused.update_and_apply(s, y, v, s)
        assert np.isfinite(s).all() and np.array_equal(s, expected)


@only("cpu")
def test_long_vectors_are_cut_into_blocks_that_miss_no_column(backend):
    S, Y = pairs(np.random.default_rng(16), 5, (1 << 18) + 13)
    history, out = LimitedInverse(np, S.shape[1], 3, "float64"), np.full(S.shape[1], np.nan)
    for s, y in zip(S, Y, strict=True):
        assert history.update_and_apply(s, y, S[0], out)
    assert_close(out, two_loop(S[2:], Y[2:], S[0]), 1e-12)


@pytest.mark.parametrize("m", [14, 15, 31])
def test_cuda_takes_bare_pairs_in_batches(cuda_backend, m):
    S, Y = pairs(np.random.default_rng(m), m, 1100)
    found = lbfgs_hv(*map(cuda_backend.array, (S, Y, S[0])))
    assert_close(cuda_backend.host(found), two_loop(S, Y, S[0]), 1e-12)


@only("cuda-generic", *EMULATED)
def test_cuda_launches_and_waits(backend):
    S, Y = pairs(np.random.default_rng(15), 5, 9)
    H, S, Y = filled(backend, S, Y, memory=5), backend.array(S), backend.array(Y)
    with backend.expect(launches=4, waits=1, uploads=0, operations=0), backend.counting() as update:
        H.update(S[0], Y[0], grad=S[1])
    with backend.counting() as multiplying:
        with backend.expect(launches=3, uploads=0, operations=0):
            H @ S[0]
        with backend.expect(launches=6, uploads=0, operations=0):
            lbfgs_hv(S, Y, S[0])
        H @ S.T, S @ H, H.todense(), lbfgs_hv(S, Y, S.T)
    assert update.waits <= 1
    assert multiplying.waits == 0
