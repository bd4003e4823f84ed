"""Whole loops, in which fastopt's threads take turns with those of another library."""

import functools
import itertools
import math
import operator
import time
from statistics import median
from typing import Any, Literal

import numpy as np

from fastopt_bench.clocks import wait_for_idle_threads
from fastopt_bench.data import normal
from fastopt_bench.operations._optimizers import ArrayAdam, against_numpy_adam
from fastopt_bench.operations._rules import LEVEL_WITH_TORCH, pytorch_class
from fastopt_bench.operations._threaded_calls import CALLS, Action
from fastopt_bench.registry import Case, Contest, Report, Rival, Size, Trial, operation
from fastopt_bench.targets import AtMost, Speedup

_TURN_SECONDS = 0.015
_WIDTH = Size(1024, tiny=8, power=2)
_SMALL_BATCH, _LARGE_BATCH = Size(32, tiny=4, power=0), Size(128, tiny=4, power=0)


@operation(
    *(
        Case(
            AtMost("worst", 1.15),
            call=name,
            n=Size(n * factor, tiny=256, power=0),
            rounds=Size(15, tiny=1, power=0),
            once=True,
        )
        for name, (_, n) in CALLS.items()
        for factor in (1, 10)
    )
)
def in_turn(call: str, n: int, rounds: int) -> Contest:
    """A call and each library's matrix product in turn: the time over that with one kernel thread.

    The time shown is that of the loop with NumPy.
    """

    def ours() -> Trial:
        kernel, products = CALLS[call][0](n), _products()
        for action in (kernel, *products.values()):
            action()

        def run() -> Report:
            times = {name: _race(kernel, product, rounds) for name, product in products.items()}
            ratios = {name: ratio for name, (_, ratio) in times.items()}
            return Report(times["numpy"][0], ratios | {"worst": max(ratios.values())})

        return Trial(run)

    return Contest(ours, needs=["torch", "jax"])


@functools.cache
def _products() -> dict[str, Action]:
    """The gradient of a linear layer, which each library spreads over its threads."""
    import jax
    import torch

    def gradient(X: Any, W: Any) -> Any:
        return X.T @ (X @ W)

    arrays = normal((64, 512), "float32", seed=0), normal((512, 512), "float32", seed=1)
    jitted, placed = jax.jit(gradient), jax.device_put(arrays, jax.devices("cpu")[0])
    return {
        "numpy": functools.partial(gradient, *arrays),
        "torch": functools.partial(gradient, *map(torch.tensor, arrays)),
        "jax": lambda: jitted(*placed).block_until_ready(),
    }


def _race(kernel: Action, product: Action, rounds: int) -> tuple[float, float]:
    """The loop's seconds, and the median of their ratio to those with a single kernel thread."""
    import numba

    wait_for_idle_threads()
    usual = numba.get_num_threads()
    turns: list[list[float]] = [[], []]
    try:
        for round_ in range(rounds):
            for serial in (round_ % 2, 1 - round_ % 2):
                numba.set_num_threads(1 if serial else usual)
                turns[serial].append(_mean_seconds(lambda: (kernel(), product())))
    finally:
        numba.set_num_threads(usual)
    return median(turns[0]), median(map(operator.truediv, *turns))


def _mean_seconds(action: Action, seconds: float = _TURN_SECONDS) -> float:
    """The mean, since a median of calls would hide the few that wait for a whole time slice."""
    action()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        action()
        calls += 1
    return elapsed / calls


@operation(
    Case(Speedup(1.7, over="numpy"), width=_WIDTH, batch=_SMALL_BATCH),
    Case(width=_WIDTH, batch=_LARGE_BATCH),  # The gradient alone is two thirds of NumPy's step.
)
def numpy_network(width: int, batch: int) -> Contest:
    """A training step of a 64-n-n-10 NumPy network on the digits: `Adam`, or NumPy in place."""

    def training(make: ArrayAdam) -> Trial:
        params, batches = _initial_parameters(width), itertools.cycle(_batches(batch))
        step = make(params)
        return _training_trial(lambda: step(_gradients(params, *next(batches))))

    return against_numpy_adam(training, needs=["sklearn"])


@operation(
    Case(LEVEL_WITH_TORCH, width=_WIDTH, batch=_SMALL_BATCH),
    Case(LEVEL_WITH_TORCH, width=_WIDTH, batch=_LARGE_BATCH),
    Case(LEVEL_WITH_TORCH, width=_WIDTH, batch=_SMALL_BATCH, dtype="bfloat16"),
    Case(Speedup(1.1, over="torch"), width=_WIDTH, batch=_SMALL_BATCH, rule="RMSprop"),
    Case(Speedup(1.1, over="torch"), width=_WIDTH, batch=_SMALL_BATCH, rule="Lion"),
)
def torch_network(
    width: int,
    batch: int,
    rule: Literal["AdamW", "RMSprop", "Lion"] = "AdamW",
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> Contest:
    """The same network in PyTorch, with `interop.torch` or PyTorch's fastest: by default, AdamW."""

    def training(ours: bool) -> Trial:
        import torch
        from torch.nn.functional import cross_entropy

        from fastopt.interop import torch as interop

        stored = {"dtype": getattr(torch, dtype), "requires_grad": True}
        params = [torch.tensor(array, **stored) for array in _initial_parameters(width)]
        keywords: dict[str, Any] = {"lr": 1e-3 if rule == "AdamW" else 1e-4}
        if rule == "AdamW" and not ours:
            keywords["fused"] = True  # The other rules have no fused form.
        optimizer = (getattr(interop, rule) if ours else pytorch_class(rule))(params, **keywords)
        batches = itertools.cycle([tuple(map(torch.tensor, pair)) for pair in _batches(batch)])

        def step() -> None:
            images, labels = next(batches)
            optimizer.zero_grad()
            # Most processors multiply in bfloat16 so slowly that it would hide the optimizer.
            W1, b1, W2, b2, W3, b3 = (param.float() for param in params)
            hidden = b2.addmm(b1.addmm(images, W1).relu(), W2).relu()
            loss: Any = cross_entropy(b3.addmm(hidden, W3), labels)
            loss.backward()
            optimizer.step()

        return _training_trial(step)

    return Contest(
        lambda: training(ours=True),
        rivals=[Rival("torch", lambda: training(ours=False))],
        needs=["torch", "sklearn"],
    )


def _training_trial(step: Action) -> Trial:
    return Trial(lambda: Report(_mean_seconds(step, 2 * _TURN_SECONDS)))


def _batches(size: int) -> list[tuple[Any, Any]]:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    starts = range(0, len(labels) - size + 1, size)
    return [(images[i : i + size], labels[i : i + size]) for i in starts]


def _initial_parameters(width: int) -> list[Any]:
    params = []
    for seed, shape in enumerate(itertools.pairwise((64, width, width, 10))):
        weights = normal(shape, "float32", seed=seed) * math.sqrt(2 / shape[0])
        params += [weights, np.zeros(shape[1], "float32")]
    return params


def _gradients(params: list[Any], images: Any, labels: Any) -> list[Any]:
    """Backpropagation of the mean cross-entropy through ReLU layers."""
    weights, biases, inputs = params[::2], params[1::2], [images]
    for W, b in zip(weights[:-1], biases, strict=False):
        inputs.append(np.maximum(inputs[-1] @ W + b, 0))
    logits = inputs[-1] @ weights[-1] + biases[-1]
    delta = np.exp(logits - logits.max(axis=1, keepdims=True))
    delta /= delta.sum(axis=1, keepdims=True)
    delta[np.arange(len(labels)), labels] -= 1
    delta /= len(labels)
    grads: list[Any] = []
    for W, h in zip(weights[::-1], inputs[::-1], strict=True):
        grads = [h.T @ delta, delta.sum(axis=0), *grads]
        if h is not images:
            delta = (delta @ W.T) * (h > 0)
    return grads
