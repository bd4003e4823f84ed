"""The K-BFGS step over all layers, which happens whole or not at all.

The array and PyTorch optimizers both run this. They differ only in how they measure a pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from fastopt._atomic import StepLock, uninterrupted
from fastopt._intake import Call
from fastopt._state.fields import SavedFields
from fastopt.kbfgs.blas import Blas, TorchBlas
from fastopt.kbfgs.generators import Replay
from fastopt.kbfgs.layer import Layer
from fastopt.kbfgs.passes import LayerPass, NetworkPass, refuse_non_finite
from fastopt.kbfgs.settings import Rates, checked_settings
from fastopt.kbfgs.state import LayerState
from fastopt.kbfgs.weights import LayerWeights
from fastopt.kbfgs.workspace import Workspace
from fastopt.quasi_newton.buffers import OwnsBuffers
from fastopt_kernels.arrays import Array

Phase = Literal["warm start", "first pass", "second pass"]
Measured = TypeVar("Measured")


class Engine(OwnsBuffers):
    """Holds the layers, and takes them through a warm start or a step.

    Attributes:
        lock: To be held around every method that reads or changes the state.
    """

    def __init__(
        self,
        weights: Sequence[LayerWeights],
        *,
        memory: object,
        input_memory: object,
        full_batch: object,
        dtype: object,
    ) -> None:
        with weights[0].call() as call:
            blocks = [layer.view(call) for layer in weights]
            call.refuse_overlaps()
            call.nothing_written()
            if dtype is None:
                dtype = np.result_type(*(block.dtype for layer in blocks for block in layer))
            self._settings = checked_settings(memory, input_memory, full_batch, dtype)
            self.layers = [
                Layer(*pair, self._settings, call) for pair in zip(weights, blocks, strict=True)
            ]
            matrix = max(layer.outputs * layer.columns for layer in self.layers)
            gram = max(layer.inputs**2 for layer in self.layers)
            sizes = (max(matrix, gram), matrix)
            self._buffers = [call.xp.empty(size, self._settings.dtype) for size in sizes]
        self.steps = 0
        self.lock = StepLock()
        self._in_pass = False

    def call(self) -> Call:
        """A call on the weights' device and stream."""
        return self.layers[0].weights.call()

    def warm_start(self, run_batches: Callable[[Workspace], list[LayerPass]]) -> None:
        """`run_batches` gives every batch's inputs to `Layer.accumulate_inputs`."""
        if self._settings.full_batch:
            raise ValueError("full_batch=True takes no warm start: A is averaged from zero")
        if self.steps:
            raise ValueError(f"a warm start must come before step 1; {self.steps} were taken")
        with self.call() as call:
            records = self._measure(run_batches, self._workspace(call))
            used = [index for index, seen in enumerate(records) if seen.rows]
            if not used:
                raise ValueError("the warm start got no batch; it needs at least one")
            refuse_non_finite([records[index] for index in used], "in the warm start")
            with uninterrupted():
                for index in used:
                    self.layers[index].finish_warm_start()

    def step(
        self,
        run_pass: Callable[[Workspace, Phase], NetworkPass],
        rates: Rates,
        generators: Iterable[Any],
    ) -> Any:
        """Take one step, and return the first pass's loss as `run_pass` gave it.

        A first pass also gives each layer's inputs to `Layer.average_inputs`, while they exist.
        """
        with self.call() as call:
            work, replay = self._workspace(call), Replay(generators, call.device)
            first = self._measure(run_pass, work, "first pass")
            active = [index for index, seen in enumerate(first.layers) if seen.has_gradient]
            if not active:
                raise ValueError("no layer got a gradient; each pass must run backward")
            blocks = self._view_weights()
            for i in active:
                self.layers[i].average_gradients(
                    blocks[i], first.layers[i], work, rates.weight_decay
                )
                _copy(blocks[i], self.layers[i].backups)
            first.check("in the first pass")

            steps = self.steps
            try:
                for i in active:
                    self.layers[i].descend(blocks[i], first.layers[i], work, rates)
                self._mark_weights_changed()
                refuse_non_finite([first.layers[i] for i in active], "(try a lower lr)")
                replay.rewind()
                second = self._measure(run_pass, work, "second pass")
                second.refuse_other_batch(first)
                second.check("in the second pass, after the step (try a lower lr)")
                with uninterrupted():
                    for i in active:
                        self.layers[i].finish_step(
                            first.layers[i], second.layers[i], work, rates.damping
                        )
                    self.steps += 1
            finally:
                with uninterrupted():
                    replay.resume()
                    if self.steps == steps:
                        self._restore_weights(active)
        return first.loss

    def state_dict(self) -> dict[str, Any]:
        with self.call():
            layers = [layer.state.state_dict() for layer in self.layers]
        return {"steps": self.steps, **self._settings.saved(), "layers": layers}

    def read_state(self, saved: SavedFields) -> tuple[int, list[LayerState]]:
        """Check and copy a saved state, for `adopt`."""
        self._refuse_nesting()
        for key, ours in self._settings.saved().items():
            if str(saved[key]) != str(ours):
                raise ValueError(
                    f"{saved.name} was saved with {key}={saved[key]}; this optimizer has {ours}"
                )
        with self.call() as call:
            states = [
                LayerState(call.xp, layer.outputs, layer.columns, self._settings)
                for layer in self.layers
            ]
            for state, section in zip(states, saved.sections("layers", len(states)), strict=True):
                state.load(section)
        return saved.count("steps"), states

    def adopt(self, steps: int, states: Sequence[LayerState]) -> None:
        self.steps = steps
        for layer, state in zip(self.layers, states, strict=True):
            layer.state = state

    def _workspace(self, call: Call) -> Workspace:
        """Refuse a step that cannot be taken, before any of the caller's code runs."""
        self._refuse_nesting()
        self._view_weights()
        blas = TorchBlas() if call.device is None and call.is_led_by_tensor else Blas()
        return Workspace(call.xp, call.backend, blas, self._buffers)

    def _measure(self, run: Callable[..., Measured], *arguments: Any) -> Measured:
        try:
            self._in_pass = True
            return run(*arguments)
        finally:
            self._in_pass = False

    def _refuse_nesting(self) -> None:
        if self._in_pass:
            raise ValueError("the optimizer is in the middle of a step or a warm start")

    def _view_weights(self) -> list[list[Array]]:
        with self.call() as call:
            blocks = [layer.view_weights(call) for layer in self.layers]
            call.refuse_overlaps()
            call.nothing_written()
        return blocks

    def _mark_weights_changed(self) -> None:
        with Call() as call:
            for layer in self.layers:
                call.will_write(layer.weights.named().values())

    def _restore_weights(self, active: Sequence[int]) -> None:
        """From copies, since adding the step back would not give the same bits."""
        with self.call() as call:
            for layer in (self.layers[index] for index in active):
                _copy(layer.backups, layer.view_weights(call))


def _copy(sources: Sequence[Array], targets: Sequence[Array]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target[...] = source
