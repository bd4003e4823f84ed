"""K-BFGS among a caller's generators, threads, signals, pickles and changing arrays."""

import copy
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastopt
from tests.kbfgs.kbfgs_support import Network, frozen, made_up_run
from tests.support.backends import only
from tests.support.interrupts import interrupted
from tests.support.pickles import with_read_only_buffers


def trained(steps=2, **settings):
    network = Network(made_up_run())
    optimizer = fastopt.KBFGS(network.weights, lr=0.3, **settings)
    network.train(optimizer, slice(steps))
    return network, optimizer


@pytest.mark.parametrize(
    "make",
    [np.random.default_rng, np.random.RandomState, random.Random, np.random, random],
    ids=["Generator", "RandomState", "Random", "global NumPy", "global Python"],
)
def test_both_passes_draw_alike_and_a_generator_moves_on_by_one_pass(make):
    generator = make(0) if callable(make) else make
    if not callable(make):
        generator.seed(0)
    twin = {np.random: np.random.RandomState, random: random.Random}.get(make, make)(0)
    expected = [twin.random() for _ in range(3)]
    (network, optimizer), drawn = trained(0), []

    def evaluate():
        drawn.append(generator.random())
        return network.evaluator([0, 1])()

    for _ in range(2):
        optimizer.step(evaluate, generators=[generator] if callable(make) else [])
    assert [*drawn, generator.random()] == [expected[i] for i in (0, 0, 1, 1, 2)]


def test_a_draw_that_only_the_first_pass_makes_is_not_undone():
    (network, optimizer), rng, drawn = trained(0), np.random.default_rng(0), {}

    def evaluate():
        if optimizer.steps not in drawn:
            drawn[optimizer.steps] = rng.random()
        return network.evaluator([0, 1])()

    for _ in range(3):
        optimizer.step(evaluate, generators=[rng])
    assert list(drawn.values()) == np.random.default_rng(0).random(3).tolist()


@pytest.mark.parametrize("generators", [np.random.default_rng(0), [7]])
def test_other_things_than_generators_are_refused(generators):
    network, optimizer = trained(0)
    with pytest.raises(TypeError, match=r"^generators must"):
        optimizer.step(network.evaluator([0]), generators=generators)


def test_ctrl_c_at_any_moment_leaves_the_step_whole_or_untaken():
    start = trained(memory=2)
    states, found = [], set()
    for network, optimizer in (start, trained(3, memory=2)):
        states.append(frozen([network.weights, optimizer.state_dict()]))
    for moment in itertools.count(step=11):
        network, optimizer = copy.deepcopy(start)
        if not interrupted(lambda n=network, o=optimizer: n.train(o, slice(2, 3)), moment):
            break
        found.add(states.index(frozen([network.weights, optimizer.state_dict()])))
        network.train(optimizer, slice(1))
    assert found == {0, 1}


def test_threads_that_share_an_optimizer_take_their_steps_in_turn():
    (network, optimizer), (twin, serial) = trained(0), trained(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(optimizer.step, [network.evaluator(range(6))] * 24))
    for _ in range(24):
        serial.step(twin.evaluator(range(6)))
    assert frozen([network.weights, optimizer.state_dict()]) == frozen(
        [twin.weights, serial.state_dict()]
    )


@pytest.mark.parametrize("memory", [None, 2])
def test_an_optimizer_unpickled_with_read_only_buffers_goes_on(memory):
    network, optimizer = with_read_only_buffers(trained(memory=memory))
    with pytest.raises(ValueError, match=r"weights\[0\]\[0\] is read-only"):
        network.train(optimizer)
    network.weights[:] = [(W.copy(), b.copy()) for W, b in network.weights]
    network.train(optimizer, slice(2, 4))
    assert frozen(network.weights) == frozen(trained(4, memory=memory)[0].weights)


def test_arrays_replaced_in_the_list_are_followed_even_during_a_pass():
    network, optimizer = trained()

    def evaluate():
        network.weights[0] = tuple(np.clip(array, -99, 99) for array in network.weights[0])
        return network.evaluator(network.batches[2])()

    optimizer.step(evaluate)
    assert frozen(network.weights) == frozen(trained(3)[0].weights)


@pytest.mark.parametrize("in_the_pass", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights[0].resize((9, 9), refcheck=False), "changed its .* shape"),
        (lambda weights: weights[0].setflags(write=False), "read-only"),
        (lambda weights: weights.append(np.ones((2, 3))), "has 2 layers, but had 1"),
    ],
)
def test_changes_that_cannot_be_followed_are_refused(change, message, in_the_pass):
    weights, h, a = [np.ones((2, 3))], np.ones((4, 3)), np.ones((4, 2))
    optimizer = fastopt.KBFGS(weights, lr=0.1)

    def evaluate():
        change(weights)
        return 1.0, [(h, a, a)]

    if not in_the_pass:
        change(weights)
    with pytest.raises(ValueError, match=message):
        optimizer.step(evaluate)
    assert (weights[0].ravel()[:6] == 1).all() and optimizer.steps == 0


@only("generic", "cpu")
@pytest.mark.parametrize("memory", [None, 2])
def test_only_the_callers_code_runs_under_the_callers_errstate(backend, memory):
    h = np.array([[1, 1e-30, 1e-50], [-2, 1e-44, 0]])

    def evaluate():
        assert np.geterr()["under"] == "raise"
        return 1.0, [(h, h, h)]

    W, b = np.ones((3, 3), "float32"), np.ones(3, "float32")
    optimizer = fastopt.KBFGS([(W, b)], lr=1e-60, memory=memory, input_memory=memory)
    with np.errstate(all="raise"):
        optimizer.warm_start([[h]])
        assert [optimizer.step(evaluate) for _ in range(3)] == [1.0] * 3
        optimizer.load_state_dict(optimizer.state_dict())
