import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import fastopt
from fastopt.first_order.yellowfin.tuner import _cubic_root, single_step

REFERENCE = json.loads((Path(__file__).parents[1] / "data/yellowfin.json").read_text())
both_presets = pytest.mark.parametrize("preset", ["current", "classic"])


def estimates(optimizer):
    names = {"var": "variance", "dist": "distance", "mu": "momentum"}
    keys = ("h_max", "h_min", "var", "dist", "lr", "mu")
    return {key: getattr(optimizer, names.get(key, key)) for key in keys}


@pytest.mark.parametrize("case", REFERENCE["current"], ids=lambda case: case["name"])
def test_the_current_preset_matches_the_authors_optimizer(backend, case):
    x = backend.array(case["x0"])
    optimizer = fastopt.YellowFin([x[:1], x[1:]], **case["options"])
    for step, grad in enumerate(case["grads"]):
        with backend.expect(waits=1):
            optimizer.step([grad[:1], grad[1:]])
        for key, value in estimates(optimizer).items():
            tolerance = 1e-4 if key in ("lr", "mu") else 1e-9
            assert value == pytest.approx(case[key][step], rel=tolerance, abs=0), (key, step)
        expected = np.array(case["x"][step])
        assert abs(backend.host(x) - expected).max() <= 1e-4 * abs(expected).max()


@pytest.mark.parametrize("case", REFERENCE["classic"], ids=lambda case: str(case["n"]))
def test_the_classic_preset_meets_the_authors_test_targets(case):
    x = np.zeros(case["n"])
    options = {"lr0": case["lr0"], "mu0": case["mu0"], "zero_debias": False}
    optimizer = fastopt.YellowFin(x, preset="classic", **options)
    for step in range(len(case["lr"])):
        optimizer.step(np.full_like(x, step + 1))
        for key, value in estimates(optimizer).items():
            assert value == pytest.approx(case[key][step], rel=1e-8, abs=0), (key, step)


@pytest.mark.parametrize("case", REFERENCE["single_step"])
def test_the_single_step_rule_matches_the_polynomial_oracle(case):
    found = single_step(case["dist"], case["var"], case["h_min"], case["h_max"], eps=0.0)
    assert found == pytest.approx((case["lr"], case["mu"]), rel=1e-8, abs=0)


@pytest.mark.parametrize("p", [10.0**power for power in range(-120, 121, 15)])
def test_the_cubic_is_solved_over_the_whole_range(p):
    root, margin = Fraction(_cubic_root(p)), Fraction(1, 10**13)
    below, above = (
        Fraction(p) * r - (1 - r) ** 3 for r in (root * (1 - margin), root * (1 + margin))
    )
    assert below < 0 < above
    assert (_cubic_root(0.0), _cubic_root(math.inf)) == (1, 0)


@both_presets
def test_zero_gradients_coast_and_leave_the_statistics_alone(backend, preset):
    x = backend.array([1.0, 1.0])
    optimizer = fastopt.YellowFin(x, preset=preset, lr0=0.1, mu0=0.5)
    assert optimizer.step([0, 0]) == (True, 0)
    assert math.isnan(optimizer.h_max)
    optimizer.step([1, 2])
    tuning = optimizer.state_dict()["tuning"]
    optimizer.step([0, 0])
    assert optimizer.state_dict()["tuning"] == tuning
    np.testing.assert_allclose(backend.host(x), [0.85, 0.7])


@both_presets
@pytest.mark.parametrize("size", [1e-3, 1.0, 1e3, 1e4, 1e19])
def test_constant_gradients_give_no_momentum_in_float32(preset, size):
    x = np.zeros(10, "float32")
    optimizer = fastopt.YellowFin(x, preset=preset)
    for _ in range(50):
        optimizer.step(np.full_like(x, size))
    assert np.isfinite(x).all()
    assert 0 < optimizer.lr < math.inf
    assert optimizer.momentum < (0.05 if size < 1 else 1e-5)


def test_a_spike_is_clipped_and_the_callers_gradient_is_not(backend):
    x = backend.array([0.0, 0.0], "float32")
    optimizer = fastopt.YellowFin(x)
    for step in range(10):
        optimizer.step([1, (-1) ** step])
    spike = backend.array([3e37, 4e37], "float32")
    assert optimizer.step(spike).grad_norm == pytest.approx(5e37)
    assert optimizer.h_max < 4
    assert abs(backend.host(x)).max() < 1
    assert backend.host(spike)[0] == np.float32(3e37)


@both_presets
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e200])
def test_a_gradient_that_cannot_be_measured_raises_and_changes_nothing(preset, bad):
    x = np.ones(2)
    optimizer = fastopt.YellowFin(x, preset=preset, adaptive_clip=False)
    optimizer.step([1, 2])
    before = (optimizer.state_dict(), x.copy())
    with pytest.raises(ValueError, match="Nothing was changed"):
        optimizer.step([bad, 1])
    np.testing.assert_equal((optimizer.state_dict(), x), before)


def test_a_rate_that_overflows_float32_raises_and_changes_nothing():
    x = np.ones(2, "float32")
    optimizer = fastopt.YellowFin(x, preset="classic")
    optimizer.step([1e-22, 0])
    before = (optimizer.state_dict(), x.copy())
    with pytest.raises(ValueError, match="overflows float32"):
        optimizer.step([1e-22, 0])
    np.testing.assert_equal((optimizer.state_dict(), x), before)


def test_a_missing_gradient_counts_as_zero_but_moves_nothing(backend):
    params, twins = ([backend.array([1.0]) for _ in range(2)] for _ in range(2))
    optimizer, twin = fastopt.YellowFin(params, mu0=0.5), fastopt.YellowFin(twins, mu0=0.5)
    optimizer.step([[1], [2]])
    twin.step([[1], [2]])
    resting = backend.host(params[1])
    for grad in (3, -1):
        optimizer.step([[grad], None])
        twin.step([[grad], [0]])
    assert estimates(optimizer) == estimates(twin)
    assert backend.host(params[1]) == resting != backend.host(twins[1])


def test_lr_factor_scales_the_update_alone():
    x, y = np.zeros(2), np.zeros(2)
    plain, halved = fastopt.YellowFin(x), fastopt.YellowFin(y, lr_factor=lambda step: 0.5)
    for grad in np.random.default_rng(0).standard_normal((5, 2)):
        plain.step(grad)
        halved.step(grad)
    assert estimates(plain) == estimates(halved)
    np.testing.assert_array_equal(y, x / 2)


def test_lr_factor_can_be_set_between_steps():
    x, y = np.zeros(2), np.zeros(2)
    plain, changed = fastopt.YellowFin(x), fastopt.YellowFin(y)
    changed.lr_factor = 0.5
    with pytest.raises(ValueError, match="lr_factor"):
        changed.lr_factor = -1
    plain.step([1.0, 2.0])
    changed.step([1.0, 2.0])
    assert changed.lr_factor == 0.5 and y.all()
    np.testing.assert_array_equal(y, x / 2)


def test_untuned_it_minimises_a_noisy_quadratic():
    rng = np.random.default_rng(0)
    x, curvatures = np.ones(10), np.linspace(0.5, 5, 10)
    optimizer = fastopt.YellowFin(x)
    for _ in range(1000):
        optimizer.step(curvatures * x + 0.1 * rng.standard_normal(10))
    assert abs(x).max() < 0.1


@pytest.mark.parametrize(
    ("scale", "distance"), [(1e-4, 18), (0.01, 0.22), (1, 0.0016), (100, 0.97), (1e4, 4.0)]
)
def test_the_loss_scale_matters_as_the_manual_says(scale, distance):
    x = np.ones(10)
    optimizer = fastopt.YellowFin(x)
    for _ in range(300):
        optimizer.step(scale * np.linspace(1, 5, 10) * x)
    assert abs(x).max() == pytest.approx(distance, rel=0.03)


@pytest.mark.parametrize(
    "keywords",
    [{"preset": "new"}, {"beta": 1}, {"window": 0}, {"clip": 0}, {"mu0": 1}, {"eps": math.nan}],
)
def test_bad_options_are_refused_by_name(keywords):
    with pytest.raises(ValueError, match=f"{next(iter(keywords))} must be"):
        fastopt.YellowFin(np.ones(1), **keywords)
