"""A K-BFGS step over all layers, and a warm start. Each happens whole or not at all.

The optimizers for arrays and for PyTorch drive them alike, and differ in how they run a pass::

    with engine.call() as call, KBFGSStep(engine, call, rates, generators) as step:
        step.descend(run(step.first_pass()))
        step.check(run(step.second_pass()))
        step.finish()

`run` runs the caller's network, hands each layer's arrays to its `LayerPass`, and returns the loss.
"""

from collections.abc import Iterable
from typing import Any, Self

from fastopt._atomic import uninterrupted
from fastopt._intake import Call
from fastopt.kbfgs.engine import Engine
from fastopt.kbfgs.generators import Replay
from fastopt.kbfgs.passes import LayerPass, refuse_non_finite, refuse_other_batch
from fastopt.kbfgs.recurrence import FirstPass, WarmStartPass
from fastopt.kbfgs.settings import Rates


class KBFGSStep:
    """If its block ends before `finish`, the weights are put back. Nothing else has changed then.

    Args:
        call: From `engine.call()`, and open until the block ends.
        generators: The caller's own, whose draws the second pass repeats.

    Attributes:
        moving: The first passes of the layers that got a gradient, once `descend` has begun.
    """

    def __init__(self, engine: Engine, call: Call, rates: Rates, generators: Iterable[Any]) -> None:
        self._engine, self._call, self._work = engine, call, engine.workspace(call)
        self._replay, self._threads = Replay(generators, call.device), self._work.threads()
        self._first = [FirstPass(layer, self._work, rates) for layer in engine.layers]
        self._second = [LayerPass(layer, self._work) for layer in engine.layers]
        self.moving: list[FirstPass] = []
        self.is_finished = False

    def __enter__(self) -> Self:
        self._threads.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        with uninterrupted():
            self._threads.__exit__(None, None, None)
            if not self.is_finished:
                self._end()
                for seen in self.moving:
                    seen.layer.restore_weights(self._call)
                self._mark_weights_changed()

    def first_pass(self) -> list[FirstPass]:
        self._engine.is_busy = True
        return self._first

    def descend(self, loss: Any) -> None:
        """Check the first pass, and move each layer that got a gradient."""
        moving = [seen for seen in self._first if seen.has_gradient]
        refuse_non_finite(moving or self._first, "in the first pass", loss)
        self.moving = moving
        if moving:
            for seen in moving:
                seen.descend()
            self._mark_weights_changed()
            refuse_non_finite(moving, "(try a lower lr)")

    def second_pass(self) -> list[LayerPass]:
        self._replay.rewind()
        return self._second

    def check(self, loss: Any) -> None:
        """Check the second pass."""
        refuse_other_batch(self._first, self._second)
        moved = [seen for seen in self._second if seen.has_gradient]
        refuse_non_finite(moved, "in the second pass, after the step (try a lower lr)", loss)

    def finish(self) -> None:
        """Let each layer that moved learn from its two passes."""
        with uninterrupted():
            for first, second in zip(self._first, self._second, strict=True):
                if first.has_gradient:
                    first.finish(second)
            self._engine.steps += 1
            self._end()
            self.is_finished = True

    def _end(self) -> None:
        self._engine.is_busy = False
        self._replay.resume()

    def _mark_weights_changed(self) -> None:
        with Call() as call:
            for seen in self.moving:
                call.will_write(seen.layer.weights.arrays.values())


class WarmStart:
    """A block in which any number of batches give their inputs to `passes`, and then `finish`."""

    def __init__(self, engine: Engine, call: Call) -> None:
        if engine.settings.full_batch:
            raise ValueError("full_batch=True takes no warm start: A is averaged from zero")
        if engine.steps:
            raise ValueError(f"a warm start must come before step 1; {engine.steps} were taken")
        work = engine.workspace(call)
        self._engine = engine
        self._passes = [WarmStartPass(layer, work) for layer in engine.layers]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.is_busy = False

    def passes(self) -> list[WarmStartPass]:
        self._engine.is_busy = True
        return self._passes

    def finish(self) -> None:
        used = [seen for seen in self._passes if seen.rows]
        if not used:
            raise ValueError("the warm start got no batch; it needs at least one")
        refuse_non_finite(used, "in the warm start")
        with uninterrupted():
            for seen in used:
                seen.finish()
            self._engine.is_busy = False
