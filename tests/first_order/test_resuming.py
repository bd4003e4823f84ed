from pathlib import Path

import numpy as np
import pytest

import fastopt
from fastopt._state.format import ADDED_LATER
from fastopt.first_order.adam import AdamRule
from fastopt.first_order.settings import FLAG
from tests.first_order.rules import every_setting

SAVED = Path(__file__).parents[1] / "data/state"
OPTIONS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5},
    "Adam": {"lr": 0.1, "amsgrad": True, "max_grad_norm": 1.0},
    "AdamW": {"lr": 0.1},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "YellowFin": {"window": 2, "sparsity_debias": True},
}
every_class = pytest.mark.parametrize("name", OPTIONS)


def start(name, array=np.array):
    params = {"weight": array([[1, 2], [3, 4]], "float32"), "bias": array([5], "float64")}
    return params, getattr(fastopt, name)(params, **OPTIONS[name])


def advance(optimizer, steps):
    for t in steps:
        optimizer.step({"weight": [[t, -1], [0, 1 / t]], "bias": None if t == 2 else [t - 2.5]})


@every_class
def test_resuming_from_a_file_gives_the_same_bits(backend, name, tmp_path):
    params, optimizer = start(name, backend.array)
    advance(optimizer, [1, 2, 3])
    fastopt.save_state(tmp_path / "state", optimizer.state_dict())
    twins = {key: params[key].copy() for key in reversed(params)}
    resumed = getattr(fastopt, name)(twins, **OPTIONS[name])
    resumed.load_state_dict(fastopt.load_state(tmp_path / "state"))
    advance(optimizer, [4, 5, 6])
    advance(resumed, [4, 5, 6])
    for key in params:
        np.testing.assert_array_equal(backend.host(twins[key]), backend.host(params[key]))


@every_class
def test_a_format_1_file_opens_whole(name):
    params, optimizer = start(name)
    advance(optimizer, [1, 2, 3])
    twins = {key: value.copy() for key, value in params.items()}
    resumed = getattr(fastopt, name)(twins, **OPTIONS[name])
    resumed.load_state_dict(fastopt.load_state(SAVED / f"{name.lower()}-format1.npz"))
    advance(optimizer, [4, 5])
    advance(resumed, [4, 5])
    for key in params:
        np.testing.assert_allclose(
            twins[key], params[key], rtol=4 * np.finfo(params[key].dtype).eps
        )


@every_class
def test_state_is_copied_both_ways(name):
    _, optimizer = start(name)
    advance(optimizer, [1, 2])
    state, pristine = optimizer.state_dict(), optimizer.state_dict()
    advance(optimizer, [3])
    optimizer.load_state_dict(state)
    advance(optimizer, [3])
    np.testing.assert_equal(state, pristine)


def test_saved_settings_replace_the_optimizers_but_a_schedule_must_be_given_again():
    optimizer = fastopt.Adam(np.ones(1))
    optimizer.load_state_dict(fastopt.Adam(np.ones(1), lr=0.5, eps=0.25).state_dict())
    assert (optimizer.lr, optimizer.state_dict()["settings"]["eps"]) == (0.5, 0.25)
    with pytest.raises(ValueError, match="pass that lr again"):
        optimizer.load_state_dict(fastopt.Adam(np.ones(1), lr=lambda step: 0.1).state_dict())


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda s: s.update(kind="SGD"), ValueError, "of kind 'SGD'"),
        (lambda s: s["settings"].update(eps=-1), ValueError, "eps must be"),
        (lambda s: s["params"].pop("bias"), ValueError, r"missing \['bias'\]"),
        (lambda s: s["params"]["bias"].pop("exp_avg"), ValueError, "no entry 'exp_avg'"),
        (lambda s: s["params"]["bias"].update(step=-1), ValueError, "at least 0"),
        (lambda s: s["params"]["bias"].update(exp_avg=np.ones(2)), ValueError, "has shape"),
        (lambda s: s["params"]["bias"].update(exp_avg=np.ones(1, "f4")), TypeError, "has dtype"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(spoil, error, message):
    _, optimizer = start("Adam")
    advance(optimizer, [1])
    state = optimizer.state_dict()
    advance(optimizer, [2])
    before = optimizer.state_dict()
    spoil(state)
    with pytest.raises(error, match=message):
        optimizer.load_state_dict(state)
    np.testing.assert_equal(optimizer.state_dict(), before)


def test_loading_never_couples_adamws_decay():
    state = fastopt.Adam(np.ones(1), weight_decay=0.1).state_dict()
    with pytest.raises(ValueError, match="coupled weight decay"):
        fastopt.AdamW(np.ones(1)).load_state_dict(state)


@every_setting
@pytest.mark.parametrize("direction", [1, -1], ids=["to defaults", "from defaults"])
def test_saved_settings_bring_their_own_slots(setting, direction):
    x, twin_x = np.ones(2), np.ones(2)
    makers = (setting.optimizer, getattr(fastopt, setting.name))[::direction]
    optimizer, twin = makers[0](x), makers[1](twin_x)
    optimizer.step([3, -1])
    twin_x[:] = x
    twin.load_state_dict(optimizer.state_dict())
    optimizer.step([0.5, 2])
    twin.step([0.5, 2])
    np.testing.assert_equal((twin_x, twin.state_dict()), (x, optimizer.state_dict()))


def test_a_setting_added_later_takes_its_default_in_an_older_file(monkeypatch):
    _, optimizer = start("Adam")
    monkeypatch.setitem(AdamRule.SETTINGS, "cautious", FLAG)
    monkeypatch.setitem(ADDED_LATER["Adam"], "settings", {"cautious": False})
    optimizer.load_state_dict(fastopt.load_state(SAVED / "adam-format1.npz"))
    assert optimizer.state_dict()["settings"]["cautious"] is False
