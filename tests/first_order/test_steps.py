import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastopt
from tests.first_order.rules import SETTINGS, assert_close, every_setting, pytorch_result
from tests.support.backends import only
from tests.support.layouts import dtypes, laid_out, layouts, seeds, shapes, untouched_around
from tests.support.optional import need

both_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


@every_setting
@both_dtypes
def test_a_step_function_matches_pytorch(backend, setting, dtype):
    start, *grads = np.random.default_rng(0).standard_normal((6, 3, 103)).astype(dtype)
    param = backend.array(start)
    moments = [backend.xp.zeros_like(param) for _ in range(setting.moment_count)]
    for step, grad in enumerate(map(backend.array, grads), start=1):
        with backend.expect(launches=1, waits=0):
            assert setting.step(param, grad, moments, step) is None
    (expected,) = pytorch_result(need("torch"), setting, [start], [[grad] for grad in grads])
    assert_close(backend.host(param), expected)


# Layouts are handled apart from the formula, and each formula takes seconds to compile for them.
by_slot_count = {setting.moment_count: setting for setting in reversed(SETTINGS.values())}
few_settings = st.sampled_from(list(by_slot_count.values()))


@only("cpu", "cuda-forwards", "cuda-card")
@given(few_settings, shapes, dtypes, layouts, layouts, st.booleans(), seeds)
def test_any_layout_gives_generics_result_in_the_callers_memory(
    backend, setting, shape, dtype, layout, other_layout, moments_differ, seed
):
    rng = np.random.default_rng(seed)
    values = [np.asarray(rng.random(shape), dtype) for _ in range(2 + setting.moment_count)]
    for first_moment in values[2:3]:
        first_moment += 1  # Or centered RMSprop's variance could be all rounding.
    choices = [other_layout, layout, *[other_layout if moments_differ else layout] * 3]
    placed = [laid_out(backend, *pair) for pair in zip(values, choices, strict=False)]
    grad, param, *moments = (view for view, _ in placed)
    setting.step(param, grad, moments, 3)

    expected = [backend.array(value) for value in values]
    with fastopt.use_backend("generic"):
        setting.step(expected[1], expected[0], expected[2:], 3)
    for (view, buffer), wanted in zip(placed, expected, strict=True):
        assert_close(backend.host(view), backend.host(wanted))
        assert untouched_around(backend, view, buffer)


@every_setting
def test_threads_give_generics_bits(setting):
    shape = (2 + setting.moment_count, 601_003)
    arrays = np.random.default_rng(1).random(shape, "float32")
    expected = arrays.copy()
    setting.step(arrays[0], arrays[1], arrays[2:], 2)
    with fastopt.use_backend("generic"):
        setting.step(expected[0], expected[1], expected[2:], 2)
    np.testing.assert_array_equal(arrays, expected)


@every_setting
@both_dtypes
def test_every_length_and_offset_gives_generics_bits(setting, dtype):
    """The CPU steps a range as a part vector up to a cache line, whole vectors, and a part one."""
    buffer = np.random.default_rng(3).random((2 + setting.moment_count, 2200)).astype(dtype)
    for offset, length in enumerate([*range(67), *range(2040, 2100)]):
        arrays, expected = buffer.copy(), buffer.copy()
        part = np.s_[:, offset % 17 : offset % 17 + length]
        setting.step(*arrays[part][:2], arrays[part][2:], 2)
        with fastopt.use_backend("generic"):
            setting.step(*expected[part][:2], expected[part][2:], 2)
        assert np.array_equal(arrays, expected), length


@both_dtypes
def test_adam_moments_follow_their_recurrence(backend, dtype):
    g, m, v = np.random.default_rng(2).random((3, 300)).astype(dtype)
    arrays = [backend.array(values) for values in (g, m, v)]
    with backend.expect(launches=1, waits=0):
        fastopt.adam_moments(*arrays, betas=(0.8, 0.9))
    assert_close(backend.host(arrays[1]), 0.8 * m + 0.2 * g)
    assert_close(backend.host(arrays[2]), 0.9 * v + 0.1 * g * g)


@pytest.mark.parametrize(("mode", "share"), [("corrected", 0.5), ("uncorrected", 0.0306534)])
def test_adams_epsilon_conventions_differ_for_a_small_gradient(backend, mode, share):
    x, m, v = (backend.array([0.0]) for _ in range(3))
    fastopt.adam_step(x, [1e-8], m, v, step=1, lr=1.0, eps_mode=mode)
    assert backend.host(x)[0] == pytest.approx(-share, rel=1e-5)


@pytest.mark.parametrize(("mode", "share"), [("inside", 1e-7), ("outside", 1 / 101)])
def test_adagrads_epsilon_goes_where_it_is_told(backend, mode, share):
    x, squares = backend.array([0.0]), backend.array([0.0])
    fastopt.adagrad_step(x, [1e-12], squares, lr=1.0, eps=1e-10, eps_mode=mode)
    assert backend.host(x)[0] == pytest.approx(-share, rel=1e-9)


@every_setting
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_nan_and_infinity_pass_through_as_in_pytorch(backend, setting):
    if setting.name == "Lion":
        pytest.skip("torch.sign turns NaN into 0, so optax is Lion's oracle for this")
    start = np.array([1, 1, 1, np.inf, np.nan, 1], "float32")
    grads = [np.array([np.nan, np.inf, 1e18, 1, 1, 1], "float32")]
    param = backend.array(start)
    moments = [backend.xp.zeros_like(param) for _ in range(setting.moment_count)]
    setting.step(param, backend.array(grads[0]), moments, 1)
    assert_close(backend.host(param), pytorch_result(need("torch"), setting, [start], [grads])[0])


def test_amsgrads_maximum_keeps_a_nan_from_either_side(backend):
    x, m, v = (backend.array([1.0, 1.0]) for _ in range(3))
    largest = backend.array([np.nan, 1.0])
    fastopt.adam_step(x, [1.0, np.nan], m, v, step=2, max_exp_avg_sq=largest)
    assert np.isnan(backend.host(largest)).all()


@both_dtypes
def test_subnormal_moments_are_stored_as_zero_after_they_are_used(backend, dtype):
    tiny = float(np.finfo(dtype).smallest_normal)
    x, z = backend.array([0.0, 0.0], dtype), backend.array([tiny, 4 * tiny], dtype)
    fastopt.sgd_step(x, [0.0, 0.0], z, lr=1.0, momentum=0.5)
    assert backend.host(z).tolist() == [0, 2 * tiny]
    cupy_flushes = backend.variant == "cuda-generic" and dtype == "float32"
    assert backend.host(x).tolist() == [0 if cupy_flushes else -tiny / 2, -2 * tiny]

    m, v = backend.array([tiny], dtype), backend.array([tiny], dtype)
    fastopt.adam_moments([0.0], m, v)
    assert backend.host(m)[0] == backend.host(v)[0] == 0


def test_one_minus_beta_is_formed_before_narrowing(backend):
    m, v = backend.array([0.0], "float32"), backend.array([0.0], "float32")
    fastopt.adam_moments([1.0], m, v, betas=(0.9, 1 - 1e-9))
    assert backend.host(v)[0] == pytest.approx(1e-9, rel=1e-6)


def test_a_step_count_may_pass_32_bits():
    x, m, v = np.zeros(1), np.ones(1), np.ones(1)
    fastopt.adam_step(x, [1.0], m, v, step=2**40, lr=1.0)
    assert x[0] == pytest.approx(-1)


def test_a_setting_held_in_a_tensor_is_read_afresh():
    decay = need("torch").tensor(0.5, dtype=float)
    x = np.ones(1)
    fastopt.sgd_step(x, [0.0], lr=1.0, weight_decay=decay)
    fastopt.sgd_step(x, [0.0], lr=1.0, weight_decay=decay.fill_(0.25))
    assert x[0] == 0.375


@pytest.mark.parametrize(
    ("name", "keywords", "error", "message"),
    [
        ("adam", {"step": 0}, ValueError, "step must be at least 1, got 0"),
        ("adam", {"step": 1.0}, TypeError, "step must be an integer"),
        ("adam", {"step": True}, TypeError, "step must be an integer"),
        ("adam", {"lr": -1}, ValueError, "lr must be .* at least 0, got -1"),
        ("adam", {"lr": np.nan}, ValueError, "lr must be .* got nan"),
        ("adam", {"lr": np.inf}, ValueError, "lr must be a finite"),
        ("adam", {"lr": "0.1"}, TypeError, "lr must be a real number"),
        ("adam", {"lr": np.complex64(1)}, TypeError, "lr must be a real number"),
        ("adam", {"betas": (0.9, 1.0)}, ValueError, r"betas\[1\] must be .* below 1"),
        ("adam", {"betas": [np.nan, 0.9]}, ValueError, r"betas\[0\]"),
        ("adam", {"betas": 0.9}, TypeError, "betas must be a pair"),
        ("adam", {"eps": -1e-8}, ValueError, "eps must be .* at least 0"),
        ("adam", {"eps_mode": "hat"}, ValueError, "eps_mode must be one of"),
        ("adam", {"weight_decay": -0.1}, ValueError, "weight_decay"),
        ("adam", {"maximize": "no"}, TypeError, "maximize must be True or False"),
        ("adam", {"eps": 1e39}, ValueError, r"eps is 1e\+39, which overflows float32"),
        ("adam", {"lr": 1e39}, ValueError, r"lr is 1e\+39, which overflows float32"),
        ("adam", {"lr": 1e38}, ValueError, r"lr is 1e\+38, so .* overflows float32"),
        ("sgd", {"momentum": 0.9, "weight_decay": 1e39}, ValueError, "weight_decay is 1e"),
        ("sgd", {}, ValueError, "momentum must be above 0"),
        ("sgd", {"momentum": 0.9, "dampening": 0.1, "step": None}, ValueError, "needs step"),
        ("sgd", {"momentum": 0.9, "dampening": 0.1, "nesterov": True}, ValueError, "nesterov"),
        ("sgd", {"momentum": -0.5}, ValueError, "momentum must be"),
        ("adagrad", {"lr_decay": 0.1, "step": None}, ValueError, "lr_decay needs step"),
    ],
)
def test_bad_settings_are_refused_before_any_write(name, keywords, error, message):
    arrays = np.ones((4 if name == "adam" else 3, 5), "float32")
    with pytest.raises(error, match=message):
        getattr(fastopt, f"{name}_step")(*arrays, **{"step": 1, "lr": 0.1, **keywords})
    assert (arrays == 1).all()


@pytest.mark.parametrize("eps", [0.0, 1e-60])
@pytest.mark.parametrize("name", ["Adam", "Adagrad", "RMSprop"])
def test_without_eps_a_zero_gradient_moves_nothing(backend, name, eps):
    x = backend.xp.zeros(2, "float32")
    keywords = {"alpha": 0.0} if name == "RMSprop" else {}
    with np.errstate(all="raise"):
        getattr(fastopt, name)(x, lr=0.5, eps=eps, **keywords).step([0.0, 1e-12])
    assert x.tolist() == [0, pytest.approx(-0.5)]
