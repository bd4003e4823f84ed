"""K-BFGS computes what its authors' program does, and what a plain version does elsewhere."""

import weakref

import numpy as np
import pytest

import fastopt
from tests.kbfgs.kbfgs_support import (
    RUNS,
    SETTINGS,
    Network,
    assert_close,
    frozen,
    made_up_run,
    plain_kbfgs,
)
from tests.support.backends import only
from tests.support.memory import peak_bytes
from tests.support.optional import need


def as_matrix(backend, saved):
    """A saved factor as a matrix, whichever form it has."""
    if not isinstance(saved, dict):
        return backend.host(saved)
    rows, oldest = backend.host(saved["rows"]), saved["next_slot"]
    S, Y = np.roll(rows[0::2], -oldest, axis=0), np.roll(rows[1::2], -oldest, axis=0)
    return fastopt.lbfgs_hv(S, Y, np.eye(rows.shape[1]), gamma=1.0)


@pytest.mark.parametrize("name", RUNS)
def test_reproduces_the_authors_runs(backend, name):
    run = RUNS[name]
    network = Network(run, backend, form="joined" if "squared" in name else "pair")
    optimizer = fastopt.KBFGS(network.weights, **{key: run[key] for key in SETTINGS})
    if not run["full_batch"]:
        optimizer.warm_start(network.inputs(rows) for rows in run["warm_batches"])
    for layer, expected in zip(optimizer.state_dict()["layers"], run["A_warm"], strict=True):
        assert_close(backend.host(layer["A"]), expected)
    for step in run["steps"]:
        assert optimizer.step(network.evaluator(step["batch"])) == pytest.approx(step["loss"], 1e-9)
        for actual, expected in zip(network.matrices(), step["weights"], strict=True):
            assert_close(actual, expected)
    for key, layers in run["final"].items():
        for layer, expected in zip(optimizer.state_dict()["layers"], layers, strict=True):
            assert_close(as_matrix(backend, layer[key]), expected)


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("pair", {"damping": 0.01, "weight_decay": 0.1, "lr": 1.0}),
        ("unbiased", {"damping": 1.0}),
        ("pair", {"input_memory": 2}),
        ("joined", {"input_memory": 9, "memory": 2}),
    ],
)
def test_matches_a_plain_version_on_uneven_batches_with_no_warm_start(backend, form, settings):
    network, settings = Network(made_up_run(), backend, form), {"lr": 0.3} | settings
    weights, counts = plain_kbfgs(network, **settings)
    optimizer = fastopt.KBFGS(network.weights, **settings)
    network.train(optimizer)
    for actual, expected in zip(network.matrices(), weights, strict=True):
        assert_close(actual, expected)
    assert optimizer.counts == counts
    assert optimizer.steps == len(network.batches)


@only("generic", "cpu", "cuda-generic", "cuda-card")
@pytest.mark.parametrize(("state", "memory"), [(None, None), (None, 3), ("float64", None)])
def test_float32_weights_with_state_of_either_width(backend, state, memory):
    network = Network(made_up_run(), backend, dtype="float32")
    weights, _ = plain_kbfgs(network, lr=0.3, memory=memory)
    optimizer = fastopt.KBFGS(network.weights, lr=0.3, memory=memory, dtype=state)
    network.train(optimizer)
    for actual, expected in zip(network.matrices(), weights, strict=True):
        assert_close(actual, expected, 1e-5)
    assert optimizer.state_dict()["layers"][0]["H_a"].dtype == (state or "float32")


def test_the_warm_start_weighs_every_row_alike_and_may_be_redone(backend):
    h = np.random.default_rng(0).normal(size=(7, 3))
    optimizer = fastopt.KBFGS([(backend.xp.zeros((2, 3)), backend.xp.zeros(2))], lr=0.1)
    optimizer.warm_start([[backend.array(5 * h)]])
    optimizer.warm_start([backend.array(part)] for part in (h[:3], h[3:6], h[6:]))
    h = np.column_stack([h, np.ones(7)])
    assert_close(backend.host(optimizer.state_dict()["layers"][0]["A"]), h.T @ h / 7)


@pytest.mark.parametrize("memory", [None, 2])
def test_a_zero_rate_gives_empty_pairs_which_are_skipped_and_counted(backend, memory):
    network = Network(made_up_run(), backend)
    start = frozen(network.weights)
    optimizer = fastopt.KBFGS(network.weights, lr=0, memory=memory)
    network.train(optimizer, slice(3))
    assert frozen(network.weights) == start
    assert optimizer.counts == [(3, 3, 0, 0, 0)] * 2


def test_a_dead_layer_trains_on_and_its_zero_inputs_are_counted(backend):
    run = made_up_run() | {"activations": ["relu", "linear"]}
    run["X"], run["weights0"][0] = abs(run["X"]), -abs(run["weights0"][0])
    network = Network(run, backend, "unbiased")
    weights, counts = plain_kbfgs(network, lr=0.3)
    optimizer = fastopt.KBFGS(network.weights, lr=0.3)
    network.train(optimizer)
    assert optimizer.counts == counts
    assert optimizer.counts[1].input_skipped == 6
    assert_close(network.matrices()[0], weights[0])


def test_the_rate_may_be_a_function_or_be_set_between_steps():
    scheduled, by_hand = Network(made_up_run()), Network(made_up_run())
    scheduled.train(fastopt.KBFGS(scheduled.weights, lr=lambda step: 0.5 / step))
    optimizer = fastopt.KBFGS(by_hand.weights, lr=1.0)
    for step, rows in enumerate(by_hand.batches, 1):
        optimizer.lr = 0.5 / step
        optimizer.step(by_hand.evaluator(rows))
    assert frozen(scheduled.weights) == frozen(by_hand.weights)


def test_evaluate_is_called_twice_and_may_reuse_its_buffers(backend):
    fresh, reusing = Network(made_up_run(batches=[6] * 3), backend), []
    network = Network(fresh.run, backend)
    fresh.train(fastopt.KBFGS(fresh.weights, lr=0.3))
    optimizer, kept = fastopt.KBFGS(network.weights, lr=0.3), network.evaluator(range(6))()[1]
    for rows in network.batches:

        def evaluate(rows=rows):
            loss, layers = network.evaluator(rows)()
            for buffers, arrays in zip(kept, layers, strict=True):
                for buffer, array in zip(buffers, arrays, strict=True):
                    buffer[...] = array
            reusing.append(loss)
            return loss, kept

        assert optimizer.step(evaluate) == reusing[-2]
    assert len(reusing) == 6
    assert frozen(network.weights) == frozen(fresh.weights)


def test_the_first_loss_is_returned_and_its_pass_is_freed_before_the_second():
    W, x, loss, earlier = np.ones((1, 2)), np.eye(2), np.zeros(()), []

    def evaluate():
        assert all(array() is None for array in earlier)
        a = x @ W.T
        earlier.append(weakref.ref(a))
        loss[...] = np.mean(a**2) / 2
        return loss, [(x, a, a)]

    assert fastopt.KBFGS([W], lr=0.3).step(evaluate) == 0.5 > loss


def test_weights_of_any_layout_are_written_in_place_and_nowhere_else(backend):
    network = Network(made_up_run(), backend)
    weights, _ = plain_kbfgs(network, lr=0.3)
    first, second = network.matrices()
    padded = backend.array(np.pad(first, 1, constant_values=7))
    fortran = backend.array(np.asfortranarray(second[:, :-1]))
    network.weights = [(padded[1:-1, 1:-2], padded[1:-1, -2]), (fortran, network.weights[1][1])]
    network.train(fastopt.KBFGS(network.weights, lr=0.3))
    assert_close(backend.host(padded), np.pad(weights[0], 1, constant_values=7))
    assert_close(network.matrices()[1], weights[1])


def test_what_evaluate_gives_is_converted():
    results = []
    for convert in (np.array, np.ndarray.tolist, np.asfortranarray, np.int32, np.float32):
        W, h = np.ones((2, 3)), np.arange(6.0).reshape(2, 3)
        layer = [convert(array) for array in (h, h[:, :2], h[:, 1:])]
        fastopt.KBFGS([W], lr=0.1).step(lambda layer=layer: (1, [layer]))
        results.append(frozen(W))
    assert results == [results[0]] * 5 != [frozen(np.ones((2, 3)))] * 5


def test_tensors_are_stepped_in_place_and_marked_as_changed():
    torch = need("torch")
    network = Network(made_up_run(sizes=(200, 3)))  # Wider than one band of PyTorch's hᵀh.
    weights, _ = plain_kbfgs(network, lr=0.3)
    W, b = map(torch.from_numpy, network.weights[0])
    optimizer = fastopt.KBFGS([(W, b)], lr=0.3)
    assert W._version == 0
    network.train(optimizer)
    assert_close(network.matrices()[0], weights[0])
    assert W._version == b._version == 6


def test_large_inputs_in_float32_still_give_a_positive_definite_factor():
    h = 1e4 * np.random.default_rng(0).normal(size=(3, 20)).astype("float32")
    assert np.linalg.eigvalsh((h.T @ h / 3).astype("float64")).min() < -(0.3**0.5)
    optimizer = fastopt.KBFGS([np.zeros((1, 20), "float32")], lr=0.1)
    optimizer.step(lambda: (0.0, [(h, np.zeros((3, 1)), np.ones((3, 1)))]))
    H_a = optimizer.state_dict()["layers"][0]["H_a"]
    assert (H_a == H_a.T).all()
    assert np.linalg.eigvalsh(H_a.astype("float64")).min() > 0


@pytest.mark.parametrize("seed", range(3))
def test_float32_learns_from_huge_inputs_with_rare_features(seed):
    """H_a has eigenvalues from 1e-9 to 1. Raising the small ones would saturate the first layer."""
    x, labels = need("sklearn.datasets").load_digits(return_X_y=True)
    x = (1e4 * (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-9)).astype("float32")
    rng, target = np.random.default_rng(seed), np.eye(10)[labels]
    W1 = (rng.normal(size=(16, 64)) / 8e4).astype("float32")
    W2, b1 = (rng.normal(size=(10, 16)) / 4).astype("float32"), np.zeros(16, "float32")
    rows = rng.integers(len(x), size=64)

    def evaluate():
        a1 = x[rows] @ W1.T + b1
        h = np.tanh(a1)
        error = h @ W2.T - target[rows]
        delta1 = error @ W2 * (1 - h * h)
        return np.mean(error**2), [(x[rows], a1, delta1), (h, h @ W2.T, error)]

    optimizer = fastopt.KBFGS([(W1, b1), W2], lr=0.03)
    for _ in range(60):
        optimizer.step(evaluate)
        rows = rng.integers(len(x), size=64)
    assert np.mean(abs(x @ W1.T + b1) > 5) < 0.25


@only("cpu")
def test_a_step_allocates_no_matrix(backend):
    n, rng = 400, np.random.default_rng(0)
    layers = [rng.normal(size=(3, 4, n)).tolist() for _ in range(4)]
    passes = iter([(0.0, [list(map(np.array, layer))]) for layer in layers * 3])
    optimizer = fastopt.KBFGS([(rng.normal(size=(n, n)), np.zeros(n))], lr=0.1)
    for _ in range(3):
        optimizer.step(passes.__next__)
    peak = peak_bytes(lambda: optimizer.step(passes.__next__))
    assert peak < 8 * n * n / 4
