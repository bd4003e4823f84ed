"""Gradients and settings at the ends of a dtype's range."""

from functools import partial

import numpy as np
import pytest

import fastopt
from tests.first_order.rules import CLASS_NAMES, SETTINGS, assert_close, pytorch_result
from tests.support.backends import only
from tests.support.optional import need

LARGEST = float(np.finfo("float32").max)
ADAPTIVE = {label: setting for label, setting in SETTINGS.items() if setting.name != "SGD"}
every_adaptive_setting = pytest.mark.parametrize("setting", ADAPTIVE.values(), ids=ADAPTIVE)


def spiky(steps):
    """Columns with one spike, with spikes of several sizes, that stay huge, and that are plain."""
    grads = np.random.default_rng(0).uniform(-1, 1, (steps, 9))
    grads[0, :2], grads[2, 2:4] = (1e21, -LARGEST), (2e19, LARGEST)
    grads[1:5, 4] = 1e21, -1e30, 1e25, 3e30
    grads[:, 5:8] *= 1.8e19, 1e28, LARGEST
    return np.tile(grads, 5).astype("float32")  # Wide enough for a SIMD vector and a remainder.


def after(backend, optimizer_for, grads):
    x = backend.xp.ones(grads.shape[1], grads.dtype)
    optimizer = optimizer_for(x)
    for grad in grads:
        assert optimizer.step(backend.array(grad)).applied
    return backend.host(x), optimizer


@every_adaptive_setting
def test_huge_float32_gradients_move_x_as_pytorch_does_in_float64(backend, setting):
    grads = spiky(12)
    x, _ = after(backend, setting.optimizer, grads)
    steps = [[grad] for grad in grads.astype("float64")]
    (expected,) = pytorch_result(need("torch"), setting, [np.ones(x.size)], steps)
    assert_close(x, expected.astype("float32"))


@only("generic", "cpu", "cuda-forwards", "cuda-card")
@every_adaptive_setting
def test_huge_float64_gradients_move_x_as_smaller_ones_do(backend, setting):
    grads = np.random.default_rng(1).uniform(-1, 1, (6, 45))
    huge = np.ldexp(grads, np.linspace(505, 1024, 45).astype(int))
    x, expected = (after(backend, setting.optimizer, each)[0] for each in (huge, grads * 2.0**200))
    np.testing.assert_array_equal(x, expected)


@only("generic", "cpu")
def test_a_huge_sum_is_resumed_and_becomes_pytorchs_again_once_it_fits(backend):
    grads = np.ones((60, 40), "float32")
    grads[0] = 1e24
    x, optimizer = after(backend, lambda x: fastopt.Adam(x, betas=(0.5, 0.5)), grads[:2])
    resumed = fastopt.Adam(x)
    resumed.load_state_dict(optimizer.state_dict())
    for grad in grads[2:]:
        resumed.step(grad)
    np.testing.assert_allclose(resumed.state_dict()["params"][0]["exp_avg_sq"], 1e48 / 2**60, 1e-6)


def test_an_infinite_sum_from_elsewhere_decays_and_x_moves_again(backend):
    x, m, v = (backend.array([start] * 40, "float32") for start in (0, 0, np.inf))
    for step in range(1, 31):
        fastopt.adam_step(x, [1] * 40, m, v, step=step, lr=1.0, betas=(0, 2**-10))
    np.testing.assert_allclose(backend.host(v), 1, 1e-6)
    assert (backend.host(x) < -4).all()


def test_adam_moments_stores_a_huge_second_moment_as_documented(backend):
    m, v = backend.array([0.0, 0.0], "float32"), backend.array([0.0, 0.0], "float32")
    fastopt.adam_moments([2.0**100, 2.0], m, v, betas=(0.5, 0.5))
    assert backend.host(v).tolist() == [-(2.0 ** (199 - 160)), 2]


@only("generic", "cpu")
def test_adagrad_adds_eps_inside_the_root_to_a_huge_sum_rightly(backend):
    x, _ = after(backend, lambda x: fastopt.Adagrad(x, lr=1, eps_mode="inside"), spiky(5)[:1, :2])
    np.testing.assert_allclose(x, [0, 2], atol=1e-6)


def test_weight_decay_on_a_huge_parameter_does_not_freeze_its_sum():
    x = np.full(40, 1e30, "float32")
    fastopt.Adam(x, lr=1e28, weight_decay=1.0).step(np.zeros_like(x))
    np.testing.assert_allclose(x, 0.99e30, 1e-6)


@only("generic", "cpu")
@pytest.mark.parametrize("preset", ["current", "classic"])
def test_yellowfin_takes_a_float32_spike_as_it_does_in_float64(backend, preset):
    grads = np.random.default_rng(2).uniform(0.5, 1, (12, 3)).astype("float32")
    grads[4, 0] = LARGEST
    narrow, wide = (
        after(backend, lambda x: fastopt.YellowFin(x, preset=preset), grads.astype(dtype))[0]
        for dtype in ("float32", "float64")
    )
    np.testing.assert_allclose(narrow, wide, 1e-5)


@only("generic", "cpu", "cuda-forwards", "cuda-card")
def test_nesterov_looks_ahead_beyond_float32s_range(backend):
    grads = np.full((1, 40), 0.75 * LARGEST, "float32")
    x, _ = after(backend, lambda x: fastopt.SGD(x, lr=0.1, momentum=0.9, nesterov=True), grads)
    np.testing.assert_allclose(x, -0.1 * 1.9 * 0.75 * LARGEST, 1e-6)


@only("generic", "cpu", "cuda-forwards", "cuda-card")
@pytest.mark.parametrize("beta", [0.0, 0.75])
def test_yellowfin_averages_huge_gradients_of_opposite_signs(backend, beta):
    grads = np.outer([1, -1], np.full(40, 0.9 * LARGEST)).astype("float32")
    _, optimizer = after(backend, lambda x: fastopt.YellowFin(x, beta=beta), grads)
    average = backend.host(optimizer.state_dict()["params"][0]["grad_avg"])
    np.testing.assert_allclose(average, -((1 - beta) ** 2) * 0.9 * LARGEST, 1e-6)


def test_a_momentum_beyond_float32_is_infinite_as_in_pytorch_if_no_norm_is_taken():
    setting = SETTINGS["sgd"]._replace(keywords={"lr": 0.1, "momentum": 0.9})
    x, grad = np.ones(2, "float32"), np.array([0.5, 0.75], "float32") * LARGEST
    (expected,) = pytorch_result(need("torch"), setting, [x], [[grad], [grad]])
    optimizer = setting.optimizer(x)
    optimizer.step(grad), optimizer.step(grad)
    assert np.isinf(x).tolist() == [False, True]
    assert_close(x, expected)


@only("generic", "cpu", "cuda-generic", "cuda-card")
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        partial(fastopt.SGD, momentum=0.9, max_grad_norm=np.inf),
        partial(fastopt.SGD, momentum=0.9, max_grad_norm=np.inf, moment_dtype="bfloat16"),
        partial(fastopt.YellowFin, preset="classic", mu0=0.9, lr0=1e-3),
    ],
)
def test_a_step_that_would_overflow_the_momentum_is_not_taken(backend, make, skips, tmp_path):
    params = [backend.array([1.0], "float32") for _ in range(2)]
    optimizer, twin = make(params, skip_nonfinite=skips), make([x.copy() for x in params])
    huge = [[1.0], [0.75 * LARGEST]]
    assert optimizer.step(huge).applied and twin.step(huge).applied
    before = list(map(backend.host, params))
    if skips:
        assert optimizer.step(huge) == (False, pytest.approx(0.75 * LARGEST))
    else:
        with pytest.raises(FloatingPointError, match="would overflow a momentum"):
            optimizer.step(huge)
    np.testing.assert_equal(list(map(backend.host, params)), before)
    for name, each in (("refused.npz", optimizer), ("twin.npz", twin)):
        fastopt.save_state(tmp_path / name, each.state_dict() | {"guard": None})
    np.testing.assert_equal(*map(fastopt.load_state, tmp_path.iterdir()))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: fastopt.SGD(x, lr=1e39),
        lambda x: fastopt.Adam(x, lr=lambda step: 1e39).step([0]),
        lambda x: fastopt.AdamW(x, lr=1e20, weight_decay=1e20),
        lambda x: fastopt.Adagrad(x, initial_accumulator_value=1e39),
        lambda x: fastopt.YellowFin(x, lr0=1e39).step([1]),
        lambda x: fastopt.stochastic_adam(lambda x, rng: x, x, 1, lr=1e39),
    ],
)
def test_a_setting_beyond_float32_is_refused(build):
    x = np.ones(1, "float32")
    with pytest.raises(ValueError, match="overflows float32"):
        build(x)
    assert x[0] == 1


@only("generic", "cpu", "cuda-forwards", "cuda-card")
@pytest.mark.parametrize("name", CLASS_NAMES)
def test_numpys_error_settings_change_nothing(backend, name):
    def run():
        tiny = (
            {"lr_factor": 1e-60} if name == "YellowFin" else {"lr": 1e-50, "max_grad_norm": 1e-60}
        )
        params = [backend.array([1.0, 1.0], "float32") for _ in range(2)]
        optimizer = getattr(fastopt, name)(params, **tiny)
        info = optimizer.step([[1e-50, 1e30], [1e-30, 1]])
        single = getattr(fastopt, name)(params[0], **tiny).step([1e-50, 1e30])
        return info, single, fastopt.clip_by_global_norm(params, 1e-100), backend.host(params[0])

    expected = run()
    with np.errstate(all="raise"):
        np.testing.assert_equal(run(), expected)


@pytest.mark.parametrize("make", [fastopt.Adam, fastopt.Adagrad])
def test_a_negligible_eps_is_taken_and_no_step_explodes(backend, make):
    grads = np.tile(np.r_[0, np.geomspace(1e-37, 1, 74)].astype("float32"), (5, 1))
    narrow, wide = (
        1 - after(backend, lambda x: make(x, lr=0.1, eps=1e-30), each)[0]
        for each in (grads, grads.astype("float64"))
    )
    has_square = grads[0] > 1e-17
    np.testing.assert_allclose(narrow[has_square], wide[has_square], rtol=1e-5)
    assert (narrow >= 0).all() and (narrow <= wide + 1e-6).all()
