"""The K-BFGS step over all layers, which happens whole or not at all.

The array and PyTorch optimizers both run this. They differ only in how they run a pass.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from fastopt._atomic import StepLock, uninterrupted
from fastopt._intake import Call
from fastopt._state.fields import SavedFields
from fastopt.kbfgs.generators import Replay
from fastopt.kbfgs.layer import Layer, LayerWeights
from fastopt.kbfgs.passes import LayerPass, refuse_non_finite, refuse_other_batch
from fastopt.kbfgs.recurrence import FirstPass, WarmStartPass
from fastopt.kbfgs.settings import Rates, checked_settings
from fastopt.kbfgs.state import LayerState
from fastopt.kbfgs.workspace import Workspace
from fastopt.quasi_newton.buffers import OwnsBuffers

RunPass: TypeAlias = Callable[[Sequence[LayerPass]], Any]
"""Runs the caller's network, gives each layer's arrays to its pass, and returns the loss."""


class Engine(OwnsBuffers):
    """Holds the layers, and takes them through a warm start or a step.

    Attributes:
        lock: To be held around every method that reads or changes the state.
    """

    def __init__(
        self,
        weights: Sequence[LayerWeights],
        memory: object,
        input_memory: object,
        full_batch: object,
        dtype: object,
    ) -> None:
        with weights[0].call() as call:
            blocks = [layer.view(call) for layer in weights]
            call.refuse_overlaps()
            if dtype is None:
                dtype = np.result_type(*(block.dtype for layer in blocks for block in layer))
            self.settings = checked_settings(memory, input_memory, full_batch, dtype)
            self.layers = [
                Layer(*pair, self.settings, call) for pair in zip(weights, blocks, strict=True)
            ]
            matrix = max(layer.outputs * layer.columns for layer in self.layers)
            gram = max(layer.inputs**2 for layer in self.layers)
            sizes = (max(matrix, gram), matrix)
            self._buffers = [call.xp.empty(size, self.settings.dtype) for size in sizes]
        self.steps = 0
        self.lock = StepLock()
        self._in_pass = False

    def call(self) -> Call:
        """A call on the weights' device and stream."""
        return self.layers[0].weights.call()

    def warm_start(self, run_batches: RunPass) -> None:
        if self.settings.full_batch:
            raise ValueError("full_batch=True takes no warm start: A is averaged from zero")
        if self.steps:
            raise ValueError(f"a warm start must come before step 1; {self.steps} were taken")
        with self.call() as call:
            work = self._prepare(call)
            passes = [WarmStartPass(layer, work) for layer in self.layers]
            self._run(run_batches, passes)
            used = [seen for seen in passes if seen.rows]
            if not used:
                raise ValueError("the warm start got no batch; it needs at least one")
            refuse_non_finite(used, "in the warm start")
            with uninterrupted():
                for seen in used:
                    seen.finish()

    def step(
        self,
        run_pass: RunPass,
        rates: Rates,
        generators: Iterable[Any],
        step_others: Callable[[], bool] = lambda: False,
    ) -> Any:
        """Take one step, and return the first pass's loss as `run_pass` gave it.

        `step_others` moves parameters outside the layers, all or none, and says whether any moved.
        It is the last thing that may refuse the step.
        """
        with self.call() as call:
            work, replay = self._prepare(call), Replay(generators, call.device)
            first = [FirstPass(layer, work, rates) for layer in self.layers]
            loss = self._run(run_pass, first)
            active = [seen for seen in first if seen.has_gradient]
            if not active:
                self._step_without_layers(step_others, first, loss)
                return loss
            refuse_non_finite(active, "in the first pass", loss)

            steps = self.steps
            try:
                for seen in active:
                    seen.descend()
                self._mark_weights_changed()
                refuse_non_finite(active, "(try a lower lr)")

                replay.rewind()
                second = [LayerPass(layer, work) for layer in self.layers]
                new_loss = self._run(run_pass, second)
                refuse_other_batch(first, second)
                second = [seen for seen in second if seen.has_gradient]
                when = "in the second pass, after the step (try a lower lr)"
                refuse_non_finite(second, when, new_loss)
                with uninterrupted():
                    step_others()
                    for before, after in zip(active, second, strict=True):
                        before.finish(after)
                    self.steps += 1
            finally:
                with uninterrupted():
                    replay.resume()
                    if self.steps == steps:
                        for seen in active:
                            seen.layer.restore_weights(call)
                        self._mark_weights_changed()
        return loss

    def state_dict(self) -> dict[str, Any]:
        with self.call():
            layers = [layer.state.state_dict() for layer in self.layers]
        return {"steps": self.steps, **self.settings.saved(), "layers": layers}

    @contextmanager
    def loading(self, saved: SavedFields) -> Iterator[None]:
        """Check a saved state, and adopt it together with whatever the block loads."""
        self.require_settings(saved)
        states = self.read_layers(saved.sections("layers", len(self.layers)))
        steps = saved.count("steps")
        with uninterrupted():
            yield
            self.adopt(states)
            self.steps = steps

    def require_settings(self, saved: SavedFields) -> None:
        for key, ours in self.settings.saved().items():
            if str(saved[key]) != str(ours):
                raise ValueError(
                    f"{saved.name} was saved with {key}={saved[key]}; this optimizer has {ours}"
                )

    def read_layers(self, sections: Sequence[SavedFields]) -> list[LayerState]:
        """Checked copies of the layers' saved states."""
        self._refuse_nesting()
        with self.call() as call:
            states = [self._new_state(layer, call) for layer in self.layers]
            for state, section in zip(states, sections, strict=True):
                state.load(section)
        return states

    def adopt(self, states: Sequence[LayerState | None]) -> None:
        """Go on from these states. A layer that is given None starts afresh."""
        for layer, state in zip(self.layers, states, strict=True):
            if state is None:
                with self.call() as call:
                    state = self._new_state(layer, call)
            layer.state = state
        self.steps = max(layer.state.counts.steps for layer in self.layers)

    def _step_without_layers(
        self, step_others: Callable[[], bool], first: Sequence[LayerPass], loss: Any
    ) -> None:
        refuse_non_finite(first, "in the first pass", loss)
        with uninterrupted():
            if not step_others():
                raise ValueError("no layer got a gradient; each pass must run backward")
            self.steps += 1

    def _new_state(self, layer: Layer, call: Call) -> LayerState:
        return LayerState(call.xp, layer.outputs, layer.columns, self.settings)

    def _prepare(self, call: Call) -> Workspace:
        """Refuse a step that cannot be taken, before any of the caller's code runs."""
        self._refuse_nesting()
        for layer in self.layers:
            layer.view_weights(call)
        call.refuse_overlaps()
        return Workspace(call, self._buffers)

    def _run(self, run_pass: RunPass, passes: Sequence[LayerPass]) -> Any:
        try:
            self._in_pass = True
            return run_pass(passes)
        finally:
            self._in_pass = False

    def _refuse_nesting(self) -> None:
        if self._in_pass:
            raise ValueError("the optimizer is in the middle of a step or a warm start")

    def _mark_weights_changed(self) -> None:
        with Call() as call:
            for layer in self.layers:
                call.will_write(layer.weights.arrays.values())
