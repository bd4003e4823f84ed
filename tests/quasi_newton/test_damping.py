import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastopt import (
    LBFGS,
    UpdateStatus,
    bfgs_update,
    double_damping,
    modified_damping,
    powell_damping,
)
from tests.quasi_newton.curvature_support import (
    DTYPES,
    TOLERANCE,
    assert_close,
    filled,
    pairs,
    positive_definite,
    reference,
    two_loop,
)
from tests.support.backends import EMULATED, only
from tests.support.layouts import LAYOUTS, dtypes, laid_out, seeds

REFERENCE = reference("damping")
DAMPINGS = {
    "powell": lambda s, y, H: powell_damping(s, y, H),
    "modified": lambda s, y, H: modified_damping(s, y, mu=0.5),
    "double": lambda s, y, H: double_damping(s, y, H, mu2=0.5),
}
every_damping = pytest.mark.parametrize("damping", DAMPINGS.values(), ids=DAMPINGS)


def on_host(backend, pair):
    for theta in pair[2:]:
        assert theta.shape == () if backend.on_device else type(theta) is float
    return backend.host(pair.s), backend.host(pair.y), float(pair.theta_s), float(pair.theta_y)


@pytest.mark.parametrize("name", DAMPINGS)
def test_reference_cases(backend, name):
    dense, limited = REFERENCE["operators"]["dense"], REFERENCE["operators"]["lbfgs"]
    operators = {
        "dense": backend.array(dense["H"]),
        "lbfgs": filled(backend, limited["S"], limited["Y"], gamma=limited["gamma"]),
    }
    for case in REFERENCE[name]:
        s, y, H = (
            backend.array(case["s"]),
            backend.array(case["y"]),
            operators.get(case.get("operator")),
        )
        if name == "powell":
            pair, fired = powell_damping(s, y, H, mu=case["mu1"]), [case["damped"], False]
        elif name == "modified":
            pair, fired = modified_damping(s, y, mu=case["mu2"]), [False, case["damped"]]
        else:
            pair, fired = double_damping(s, y, H, mu1=case["mu1"], mu2=case["mu2"]), case["damped"]
        new_s, new_y, *thetas = on_host(backend, pair)
        assert_close(new_s, case["s_out"], 1e-12)
        assert_close(new_y, case["y_out"], 1e-12)
        assert [theta != 1 for theta in thetas] == fired


@given(n=st.integers(1, 30), mu=st.floats(0.05, 0.95), dtype=dtypes, seed=seeds)
def test_each_bound_is_just_met_and_double_damping_is_one_after_the_other(
    backend, n, mu, dtype, seed
):
    rng = np.random.default_rng(seed)
    H, (s, y) = positive_definite(rng, n).astype(dtype), rng.standard_normal((2, n)).astype(dtype)
    arrays, near = [backend.array(array) for array in (s, y, H)], 10 * TOLERANCE[dtype]

    powell = powell_damping(*arrays, mu=mu)
    new_s, same_y, theta, _ = on_host(backend, powell)
    assert new_s @ y == pytest.approx(max(s @ y, mu * y @ H @ y), rel=near)
    assert_close(new_s, theta * s + (1 - theta) * H @ y, near)
    assert (new_s.dtype, same_y.tobytes()) == (dtype, y.tobytes())

    same_s, new_y, _, theta_y = on_host(backend, modified_damping(powell.s, powell.y, mu=mu))
    assert new_s @ new_y == pytest.approx(max(new_s @ y, mu * new_s @ new_s), rel=near)
    assert (new_y.dtype, same_s.tobytes()) == (dtype, new_s.tobytes())

    double = on_host(backend, double_damping(*arrays, mu1=mu, mu2=mu))
    np.testing.assert_equal(double, (new_s, new_y, theta, theta_y))


def test_vectors_that_span_many_blocks_and_threads(backend):
    rng = np.random.default_rng(0)
    (S, Y), (s, y) = pairs(rng, 2, 33_001), rng.standard_normal((2, 33_001))
    H, u = filled(backend, S, Y), two_loop(S, Y, y)
    new_s, same_y, theta, _ = on_host(
        backend, powell_damping(backend.array(s), backend.array(y), H)
    )
    assert theta == pytest.approx(0.8 * (y @ u) / (y @ u - s @ y), rel=1e-12)
    assert_close(new_s, theta * s + (1 - theta) * u, 1e-12)
    assert np.array_equal(same_y, y)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_zero_vector_is_left_alone_and_the_update_then_skips(backend, dtype):
    zero, other = backend.array([0, 0], dtype), backend.array([1, -2], dtype)
    H = backend.array(np.eye(2), dtype)
    for pair, expected in (
        (powell_damping(other, zero, H), ([1, -2], [0, 0])),
        (modified_damping(zero, other, mu=0.5), ([0, 0], [1, -2])),
        (double_damping(zero, zero, H, mu2=0.5), ([0, 0], [0, 0])),
    ):
        np.testing.assert_equal(on_host(backend, pair), (*expected, 1, 1))
        assert bfgs_update(H, pair.s, pair.y) is UpdateStatus.NONPOSITIVE_CURVATURE


def test_powell_leaves_a_pair_along_which_the_matrix_is_not_positive(backend):
    pair = powell_damping(backend.array([-9.0, 0]), [1, 0], [[-1, 0], [0, 1]])
    np.testing.assert_equal(on_host(backend, pair), ([-9, 0], [1, 0], 1, 1))


def test_a_float32_y_whose_squares_vanish(backend):
    s, y = backend.array([1, 2], "float32"), backend.array([1e-24, 0], "float32")
    H = backend.array(np.eye(2), "float32")
    assert on_host(backend, powell_damping(s, y, H))[2] == 1
    new_s = backend.host(powell_damping(-s, y, H).s)
    assert new_s[0] == pytest.approx(0.2e-24, rel=1e-5, abs=0)


@pytest.mark.parametrize(
    ("dtype", "scales"), [("float32", (1e-30, 1e30)), ("float64", (1e-290, 1e-160, 1e154, 1e290))]
)
def test_scaling_the_pair_scales_the_result(backend, dtype, scales):
    s, y, H = np.array([-1.0, 9.0]), np.array([1.0, 0.0]), backend.array(np.eye(2), dtype)

    def damped(scale):
        pair = backend.array(s * scale, dtype), backend.array(y * scale, dtype)
        new_s, new_y, *thetas = on_host(backend, double_damping(*pair, H, mu2=0.5))
        return np.array([*new_s / scale, *new_y / scale, *thetas])

    expected = damped(1)
    assert (expected[-2:] < 1).all()
    for scale in scales:
        assert_close(damped(scale), expected, TOLERANCE[dtype])


def test_mu_of_one_is_allowed_in_modified_damping(backend):
    s = backend.array([1.0, 0.0])
    np.testing.assert_equal(on_host(backend, modified_damping(s, s, mu=1))[1:], ([1, 0], 1, 1))
    np.testing.assert_equal(
        on_host(backend, modified_damping(s, [0.5, 7], mu=1))[1:], ([1, 0], 1, 0)
    )


@every_damping
def test_a_non_finite_pair_is_not_disguised(backend, damping):
    H = backend.array(np.eye(2))
    for fault in (np.nan, np.inf, -np.inf):
        for s, y in (([fault, 1], [1.0, -2]), ([1.0, -2], [fault, 1]), ([0.0, 1], [fault, -1])):
            pair = damping(backend.array(s), backend.array(y), H)
            assert bfgs_update(H, pair.s, pair.y) is UpdateStatus.NON_FINITE


@every_damping
@pytest.mark.parametrize("sign", [1, -1])
def test_results_are_new_arrays_whether_damped_or_not(backend, damping, sign):
    s, y = backend.array([1.0, 2.0]), backend.array([sign, 2.0 * sign])
    pair = damping(s, y, LBFGS(2))
    pair.s[...], pair.y[...] = 0, 0
    assert (backend.host(s).tolist(), backend.host(y).tolist()) == ([1, 2], [sign, 2 * sign])


@every_damping
def test_empty_vectors(backend, damping):
    pair = damping(backend.array([]), backend.array([]), backend.array(np.empty((0, 0))))
    np.testing.assert_equal(on_host(backend, pair), ([], [], 1, 1))


@pytest.mark.parametrize(("own", "other"), [DTYPES, DTYPES[::-1]])
def test_any_layout_and_a_matrix_of_the_other_width(backend, own, other):
    rng = np.random.default_rng(1)
    (S, Y), y = pairs(rng, 2, 6, other), rng.standard_normal(6).astype(own)
    limited = filled(backend, S, Y)
    u = two_loop(S, Y, y)
    theta = 0.8 * (y @ u) / (y @ u + y @ y)
    dense = [laid_out(backend, backend.host(limited.todense()), layout)[0] for layout in LAYOUTS]
    for H in (limited, *dense):
        pair = powell_damping(laid_out(backend, -y, "strided")[0], y.tolist(), H)
        assert pair.s.dtype == pair.y.dtype == own
        assert_close(backend.host(pair.s), (1 - theta) * u - theta * y, TOLERANCE["float32"])


@only("cuda-generic", *EMULATED)
def test_cuda_launches_and_no_wait(backend):
    S, Y = pairs(np.random.default_rng(2), 2, 9)
    limited, s, y = filled(backend, S, Y), backend.array(S[0]), backend.array(-Y[0])
    dense = limited.todense()
    for name, H, launches in (
        ("modified", None, 2),
        ("powell", dense, 3),
        ("powell", limited, 5),
        ("double", dense, 5),
        ("double", limited, 7),
    ):
        with backend.expect(launches=launches, uploads=0), backend.counting() as counts:
            DAMPINGS[name](s, y, H)
        assert counts.waits == 0
