"""K-BFGS: its own work in a step, and whole trainings of the paper's MNIST autoencoder.

The optimizer's share of a step is what is left after two passes of the bare network, timed apart
on the same model. It thus counts the hooks, and any harm that our threads do to PyTorch's.
"""

import functools
import itertools
import json
import math
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import fastopt
from fastopt_bench.data import copy_to, normal
from fastopt_bench.registry import (
    GENERIC,
    OURS,
    Case,
    Contest,
    Report,
    Rival,
    Size,
    Trial,
    operation,
)
from fastopt_bench.targets import AtMost, Finite, Speedup

LIMITED = f"{OURS} limited"
_LR, _MEMORY, _ADAM_RATES = 0.1, 100, (0.001, 0.003, 0.01)
_FULL_WIDTH, _STEPS_AN_EPOCH = 1000, 5
_WIDTH, _BATCH = Size(_FULL_WIDTH, tiny=8, power=0), Size(1000, tiny=4, power=0)
_SHARES = (AtMost("optimizer_share", 0.38), AtMost("optimizer_share", 0.38, of=LIMITED))
_NEEDS = ["torch", "mlxtend", "examples"]
_OUTPUT = Path("build")


@operation(
    Case(Speedup(1, over=GENERIC), n=Size(500, tiny=6, power=2), batch=_BATCH),
    Case(Speedup(1, over=GENERIC), n=Size(4000, tiny=6, power=2), batch=_BATCH, device="cuda"),
)
def kbfgs_update(n: int, batch: int, device: str = "cpu") -> Contest:
    """K-BFGS's own work in a step, on two float32 layers of n × n, with no network to run."""

    def prepare(memory: int | None = None) -> Trial:
        def array(*shape: int) -> Any:
            return copy_to(device, normal(shape, "float32", seed=next(seeds)))

        seeds = itertools.count()
        layers = [(array(n, n), array(n)) for _ in range(2)]
        optimizer = fastopt.KBFGS(layers, lr=1e-3, memory=memory)
        # Three passes in rotation, so that no step sees the pair of the one before.
        passes = itertools.cycle(
            [(0.0, [[array(batch, n) for _ in range(3)] for _ in layers]) for _ in range(3)]
        )
        optimizer.step(passes.__next__)  # The first step inverts A.
        return Trial(lambda: optimizer.step(passes.__next__))

    return Contest(prepare, generic=True)


@operation(Case(*_SHARES, width=_WIDTH, batch=_BATCH))
def kbfgs_step(width: int, batch: int) -> Contest:
    """An early step on the MNIST autoencoder in PyTorch, and the optimizer's share of it."""

    def prepare(build: Callable[[Any], Any], passes: int) -> Trial:
        example = _example()
        model, images = example.autoencoder(width), _images(width, batch)[:batch]
        optimizer, closure = build(model), functools.partial(example.closure, model, images)
        optimizer.step(closure)  # The first step inverts A.
        shares = []

        def run() -> Report:
            bare = sum(_seconds(closure) for _ in range(passes))
            step = _seconds(lambda: optimizer.step(closure))
            shares.append(1 - bare / step)
            return Report(step, {"optimizer_share": median(shares)} if passes else {})

        return Trial(run)

    return Contest(
        lambda: prepare(_kbfgs, passes=2),
        rivals=[
            Rival(LIMITED, lambda: prepare(functools.partial(_kbfgs, memory=_MEMORY), passes=2)),
            Rival("adam", lambda: prepare(functools.partial(_example().adam, lr=0.003), passes=0)),
        ],
        needs=_NEEDS,
    )


@operation(
    Case(
        AtMost("loss", 75),
        Finite("loss", of=LIMITED),
        *_SHARES,
        epochs=Size(100, tiny=1, power=0),
        width=_WIDTH,
        batch=_BATCH,
        long=True,
        once=True,
    )
)
def kbfgs_training(epochs: int, width: int, batch: int) -> Contest:
    """The MNIST autoencoder's loss after so many epochs, and Adam's after as long as K-BFGS took.

    At full width, each training that ends is added to build/kbfgs.json and build/kbfgs.png.
    A run that diverges has a loss of NaN, and so misses its target.
    """
    curves: dict[str, Any] = {}
    figures: dict[str, dict[str, float]] = {}

    def prepare(label: str, build: Callable[[Any], Any]) -> Trial:
        example, is_adam = _example(), label.startswith("Adam")
        images = _images(width, batch)

        def run() -> Report:
            _compile(build, width, images[:batch])
            model, shares = example.autoencoder(width), []
            closure = functools.partial(example.closure, model, images[:batch])
            budget = curves["K-BFGS"].seconds[-1] if is_adam and "K-BFGS" in curves else 0

            def note_share(step: float) -> None:
                shares.append(1 - 2 * _seconds(closure) / step)

            curve = curves[label] = example.train(
                model,
                build(model),
                images,
                epochs=epochs,
                batch_size=batch,
                label=label,
                at_least_seconds=budget,
                after_epoch=(lambda step: None) if is_adam else note_share,
            )
            steps = epochs * _STEPS_AN_EPOCH
            last = curve.steps.index(steps) if steps in curve.steps else -1
            found = figures[label] = {"loss": curve.losses[last]}
            if not is_adam:
                found["optimizer_share"] = median(shares) if shares else math.nan
            elif budget:
                found["loss_in_equal_time"] = np.interp(budget, curve.seconds, curve.losses)
                found["steps_in_equal_time"] = round(np.interp(budget, curve.seconds, curve.steps))
            if width == _FULL_WIDTH:
                _save(curves, figures)
            return Report(curve.seconds[last], found)

        return Trial(run)

    def adam(lr: float) -> Rival:
        def build(model: Any) -> Any:
            return _example().adam(model, lr)

        return Rival(f"adam {lr:g}", lambda: prepare(f"Adam, lr {lr:g}", build))

    limited = functools.partial(_kbfgs, memory=_MEMORY)
    return Contest(
        lambda: prepare("K-BFGS", _kbfgs),
        rivals=[Rival(LIMITED, lambda: prepare("K-BFGS(L)", limited)), *map(adam, _ADAM_RATES)],
        needs=[*_NEEDS, "matplotlib"],
    )


def _example() -> Any:
    """The example's network and training loop, so that what is measured is what users run."""
    from examples import kbfgs_autoencoder

    return kbfgs_autoencoder


def _kbfgs(model: Any, memory: int | None = None) -> Any:
    from fastopt.interop.torch import KBFGS

    return KBFGS(model, lr=_LR, memory=memory)


@functools.cache
def _images(width: int, batch: int) -> Any:
    """An epoch's images. A tiny run takes noise, since reading MNIST would be most of its time."""
    import torch

    if width == _FULL_WIDTH:
        return _example().load_images()
    return torch.tensor(normal((batch * _STEPS_AN_EPOCH, 784), "float32", seed=0)).sigmoid()


def _compile(build: Callable[[Any], Any], width: int, images: Any) -> None:
    """Step a spare model, so that a training's clock does not count compilation."""
    model = _example().autoencoder(width)
    optimizer = build(model)
    for _ in range(2):
        optimizer.step(functools.partial(_example().closure, model, images))


def _seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _save(curves: dict[str, Any], figures: dict[str, dict[str, float]]) -> None:
    """Keep all that has finished. A failure here is only shown: raising would lose the figures."""
    try:
        _OUTPUT.mkdir(exist_ok=True)
        runs = {label: asdict(curve) | figures[label] for label, curve in curves.items()}
        (_OUTPUT / "kbfgs.json").write_text(json.dumps(runs))
        _example().plot(curves, _OUTPUT / "kbfgs.png", faint=_beaten_adams(figures))
    except Exception:
        traceback.print_exc()


def _beaten_adams(figures: dict[str, dict[str, float]]) -> tuple[str, ...]:
    """The rates that are best neither after equal steps nor after equal time."""
    adams = [label for label in figures if label.startswith("Adam")]
    winners = set()
    for name in ("loss", "loss_in_equal_time"):
        losses = [(figures[label].get(name, math.nan), label) for label in adams]
        if finite := [pair for pair in losses if math.isfinite(pair[0])]:
            winners.add(min(finite)[1])
    return tuple(label for label in adams if label not in winners)
