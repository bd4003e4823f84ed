"""A saved K-BFGS goes on with the same bits."""

import copy

import numpy as np
import pytest

import fastopt
from tests.kbfgs.kbfgs_support import (
    DATA,
    RUNS,
    SETTINGS,
    Network,
    assert_close,
    frozen,
    made_up_run,
)


@pytest.mark.parametrize(
    ("taken", "settings"),
    [(0, {}), (2, {}), (2, {"full_batch": True}), (3, {"memory": 2, "input_memory": 4})],
)
def test_resuming_from_a_file_gives_the_same_bits(backend, tmp_path, taken, settings):
    network = Network(made_up_run(), backend)
    optimizer = fastopt.KBFGS(network.weights, lr=0.3, damping=0.2, weight_decay=0.01, **settings)
    if not settings:
        optimizer.warm_start([network.inputs(range(9))])
    network.train(optimizer, slice(taken))
    fastopt.save_state(tmp_path / "state", optimizer.state_dict())
    twin = Network(network.run | {"weights0": network.matrices()}, backend)
    resumed = fastopt.KBFGS(twin.weights, lr=1.0, **settings)
    resumed.load_state_dict(fastopt.load_state(tmp_path / "state"))
    network.train(optimizer, slice(taken, 5))
    twin.train(resumed, slice(taken, 5))
    assert frozen(twin.weights) == frozen(network.weights)
    assert frozen(resumed.state_dict()) == frozen(optimizer.state_dict())


def test_states_are_copies_both_ways_and_can_turn_a_run_back():
    network = Network(made_up_run())
    optimizer = fastopt.KBFGS(network.weights, lr=0.3, memory=2)
    network.train(optimizer, slice(2))
    state = optimizer.state_dict()
    before = frozen(state)
    network.train(optimizer)
    optimizer.load_state_dict(state)
    assert frozen(optimizer.state_dict()) == before
    network.train(optimizer)
    assert frozen(state) == before


def test_a_deep_copy_trains_its_own_weights():
    network = Network(made_up_run())
    optimizer = fastopt.KBFGS(network.weights, lr=0.3, memory=2)
    network.train(optimizer, slice(2))
    twin, twin_optimizer = copy.deepcopy((network, optimizer))
    network.train(optimizer)
    twin.train(twin_optimizer)
    assert frozen(twin.weights) == frozen(network.weights)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda state: state.update(kind="Adam"), ValueError, "of kind 'KBFGS'"),
        (lambda state: state.update(memory=5), ValueError, "saved with memory=5"),
        (lambda state: state.update(dtype="float32"), ValueError, "saved with dtype=float32"),
        (lambda state: state.update(damping=2), ValueError, "damping must be"),
        (lambda state: state.update(lr=None), ValueError, "a function for lr"),
        (lambda state: state.update(steps=-1), ValueError, "steps"),
        (lambda state: state["layers"].pop(), ValueError, "must list 2 entries"),
        (lambda state: state["layers"][1].pop("y_bar"), ValueError, "no entry 'y_bar'"),
        (lambda state: state["layers"][1].update(M=np.ones(2)), ValueError, r"'M'\] has shape"),
        (lambda state: state["layers"][1].update(H_a=None), TypeError, "must be an array"),
        (lambda state: state["layers"][1]["H_g"].fill(np.nan), ValueError, "not finite"),
    ],
)
def test_a_bad_state_changes_nothing(spoil, error, message):
    network = Network(made_up_run())
    optimizer = fastopt.KBFGS(network.weights, lr=0.3)
    network.train(optimizer, slice(1))
    state = optimizer.state_dict() | {"lr": 0.5}
    network.train(optimizer, slice(1, 2))
    before = frozen(optimizer.state_dict())
    spoil(state)
    with pytest.raises(error, match=message):
        optimizer.load_state_dict(state)
    assert frozen(optimizer.state_dict()) == before


def test_a_format_1_file_goes_on_as_the_authors_run_does(backend):
    """The file holds a dense H_a and a full, wrapped memory for H_g, after four of six steps."""
    run = RUNS["limited, logistic"]
    network = Network(run | {"weights0": run["steps"][3]["weights"]}, backend)
    optimizer = fastopt.KBFGS(network.weights, **{key: run[key] for key in SETTINGS})
    optimizer.load_state_dict(fastopt.load_state(DATA / "state" / "kbfgs.npz"))
    network.train(optimizer, slice(4, None))
    for actual, expected in zip(network.matrices(), run["steps"][-1]["weights"], strict=True):
        assert_close(actual, expected)
    assert optimizer.steps == 6
