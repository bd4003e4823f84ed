"""A K-BFGS step happens whole or not at all, and bad arguments are refused by name."""

import numpy as np
import pytest

import fastopt
from tests.kbfgs.kbfgs_support import Network, frozen, made_up_run
from tests.support.backends import only

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def spoiled(evaluate, call, spoil):
    """`evaluate`, with the result of one of its two calls replaced by `spoil(loss, layers)`."""
    calls = iter([1, 2])
    return lambda: spoil(*evaluate()) if next(calls) == call else evaluate()


def planting(value, layer, part):
    def spoil(loss, layers):
        layers[layer][part][-1, -1] = value
        return loss, layers

    return spoil


def raising(loss, layers):
    raise KeyboardInterrupt


@pytest.mark.parametrize(("taken", "settings"), [(0, {}), (2, {"memory": 2, "input_memory": 2})])
def test_a_failed_step_leaves_no_trace(backend, taken, settings):
    network, twin = Network(made_up_run(), backend), Network(made_up_run(), backend)
    optimizer = fastopt.KBFGS(network.weights, lr=0.3, **settings)
    network.train(optimizer, slice(taken))
    before = frozen([network.weights, optimizer.state_dict()])
    for call, when in ((1, "first pass"), (2, "second pass")):
        for spoil, error, message in [
            (planting(np.nan, 1, 0), FloatingPointError, f"the input of layer 1 .* {when}"),
            (planting(np.inf, 0, 1), FloatingPointError, f"pre-activation of layer 0 .* {when}"),
            (planting(-np.inf, 1, 2), FloatingPointError, f"the delta of layer 1 .* {when}"),
            (lambda loss, layers: (np.nan, layers), FloatingPointError, f"the loss .* {when}"),
            (lambda loss, layers: (loss, layers[:1]), ValueError, "each of 2 layers; got 1"),
            (raising, KeyboardInterrupt, None),
        ]:
            with pytest.raises(error, match=message):
                optimizer.step(spoiled(network.evaluator([0, 1, 2]), call, spoil))
            assert frozen([network.weights, optimizer.state_dict()]) == before
    network.train(optimizer, slice(taken, 4))
    twin.train(fastopt.KBFGS(twin.weights, lr=0.3, **settings), slice(4))
    assert frozen(network.weights) == frozen(twin.weights)


@pytest.mark.parametrize(
    ("h", "delta", "lr", "what"),
    [
        (1e200, 0.0, 0.1, "input's second moment"),
        (1e150, 1e200, 0.1, "gradient"),
        (1.0, 1e200, 1e200, "step"),
    ],
)
def test_overflow_of_finite_numbers_is_caught(backend, h, delta, lr, what):
    weights, calls = [backend.xp.ones((2, 2)), backend.xp.ones((2, 2))], []
    optimizer = fastopt.KBFGS(weights, lr=lr)
    before = frozen([weights, optimizer.state_dict()])
    ones = backend.xp.ones((3, 2))

    def evaluate():
        calls.append(None)
        return 0.0, [(ones, ones, ones), (h * ones, ones, delta * ones)]

    with pytest.raises(FloatingPointError, match=f"the {what} of layer 1"):
        optimizer.step(evaluate)
    assert frozen([weights, optimizer.state_dict()]) == before
    assert len(calls) == 1


@only("generic", "cpu")
def test_a_step_that_only_overflows_the_narrower_weights_is_caught(backend):
    W, ones = np.ones((2, 2), "float32"), np.ones((3, 2))
    with pytest.raises(FloatingPointError, match="the step of layer 0"):
        fastopt.KBFGS([W], lr=1e50, dtype="float64").step(lambda: (0, [(ones, ones, ones)]))
    assert (W == 1).all()


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "no batch"),
        ([[np.ones((2, 3))], [np.full((2, 3), np.nan)]], FloatingPointError, "input of layer 0"),
        ([[np.ones((2, 3))], [np.ones((2, 4))]], ValueError, r"shape \(rows, 3\)"),
        ([np.ones((2, 3))], TypeError, "must give a list of h"),
    ],
)
def test_a_failed_warm_start_leaves_the_earlier_one(batches, error, message):
    optimizer = fastopt.KBFGS([np.ones((2, 3))], lr=0.1)
    optimizer.warm_start([[np.eye(3)]])
    before = frozen(optimizer.state_dict())
    with pytest.raises(error, match=message):
        optimizer.warm_start(batches)
    assert frozen(optimizer.state_dict()) == before


def test_a_warm_start_is_refused_where_it_has_no_meaning():
    network = Network(made_up_run())
    with pytest.raises(ValueError, match="full_batch=True takes no warm start"):
        fastopt.KBFGS(network.weights, lr=0.1, full_batch=True).warm_start([network.inputs([0])])
    optimizer = fastopt.KBFGS(network.weights, lr=0.1)
    network.train(optimizer, slice(1))
    with pytest.raises(ValueError, match="before step 1"):
        optimizer.warm_start([network.inputs([0])])


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *[("damping", value, ValueError) for value in (0, -0.1, 1.5, np.nan)],
        *[("lr", value, ValueError) for value in (-1, np.inf, np.nan)],
        ("lr", "0.1", TypeError),
        ("weight_decay", -1, ValueError),
        ("memory", 0, ValueError),
        ("input_memory", 2.5, TypeError),
        ("full_batch", "no", TypeError),
        ("dtype", "float16", TypeError),
    ],
)
def test_bad_settings(name, value, error):
    with pytest.raises(error, match=f"^{name} must be"):
        fastopt.KBFGS([np.ones((2, 2))], **{"lr": 0.1, name: value})


SHARED = np.ones((2, 2))


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ([], ValueError, "empty"),
        (np.ones((2, 2, 2)), TypeError, "must list a matrix"),
        ([[[1.0], [2.0]]], TypeError, r"weights\[0\] must be an array"),
        ([np.ones(3)], ValueError, r"weights\[0\] has shape \(3,\)"),
        ([np.ones((0, 3))], ValueError, "not empty"),
        ([np.ones((2, 2), int)], TypeError, "float32 or float64"),
        ([np.ma.ones((2, 2))], TypeError, "masked"),
        ([np.broadcast_to(1.0, (2, 2))], ValueError, "broadcast"),
        ([np.frombuffer(bytes(32)).reshape(2, 2)], ValueError, "read-only"),
        ([(np.ones((2, 3)), np.ones(3))], ValueError, r"weights\[0\]\[1\] .* shape \(2,\)"),
        ([SHARED, SHARED.T], ValueError, "overlaps"),
    ],
)
def test_bad_weights(weights, error, message):
    with pytest.raises(error, match=message):
        fastopt.KBFGS(weights, lr=0.1)


H, A = np.ones((4, 3)), np.ones((4, 2))


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (1.0, TypeError, "must return a pair"),
        ((None, [(H, A, A)]), TypeError, "the loss must be one real number"),
        ((np.ones(4), [(H, A, A)]), TypeError, "the loss must be one real number"),
        ((1.0, [(H, A)]), TypeError, "three arrays"),
        ((1.0, [(A, A, A)]), ValueError, "h of layer 0 .* must end in ones"),
        ((1.0, [(H[:0], A[:0], A[:0])]), ValueError, "at least one row"),
        ((1.0, [(H, A[:1], A)]), ValueError, r"a of layer 0 .* shape \(4, 2\)"),
        ((1.0, [(H, A, A[0])]), ValueError, r"delta of layer 0 .* shape \(4, 2\)"),
        ((1.0, [(H, A, A * 1j)]), TypeError, "real numbers"),
    ],
)
def test_bad_results_of_evaluate(result, error, message):
    W = np.ones((2, 3))
    optimizer = fastopt.KBFGS([W], lr=0.1)
    with pytest.raises(error, match=message):
        optimizer.step(lambda: result)
    assert (W == 1).all()
    assert optimizer.steps == 0


def test_misuse_of_step():
    W = np.ones((2, 3))
    optimizer = fastopt.KBFGS([W], lr=0.1)
    with pytest.raises(TypeError, match="evaluate must be a function"):
        optimizer.step((1.0, [(H, A, A)]))
    with pytest.raises(ValueError, match="4 rows in the first pass and 2 in the second"):
        optimizer.step(iter([(1.0, [(H, A, A)]), (1.0, [(H[:2], A[:2], A[:2])])]).__next__)
    with pytest.raises(ValueError, match=r"h of layer 0 overlaps weights\[0\]"):
        optimizer.step(lambda: (1.0, [(W, A[:2], A[:2])]))
    with pytest.raises(ValueError, match="middle of a step"):
        optimizer.step(lambda: optimizer.step(lambda: (1.0, [(H, A, A)])))
    assert (W == 1).all()


@only("cuda-generic", "cuda-card")
def test_mixed_devices_are_named(backend):
    optimizer = fastopt.KBFGS([backend.xp.ones((2, 3))], lr=0.1)
    with pytest.raises(ValueError, match=r"h of layer 0 is on the host, but weights.0. is on cuda"):
        optimizer.step(lambda: (1.0, [(H, A, A)]))
