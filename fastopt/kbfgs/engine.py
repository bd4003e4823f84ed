"""K-BFGS's layers and their state, which the optimizers for arrays and for PyTorch both hold."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastopt._atomic import StepLock, uninterrupted
from fastopt._intake import Call
from fastopt._state.fields import SavedFields
from fastopt.kbfgs.layer import Layer, LayerWeights
from fastopt.kbfgs.settings import checked_settings
from fastopt.kbfgs.state import LayerState
from fastopt.kbfgs.workspace import Workspace, scratch_size
from fastopt.quasi_newton.buffers import OwnsBuffers


class Engine(OwnsBuffers):
    """Holds the layers, and saves and loads them. `step.py` takes them through a step.

    Attributes:
        lock: To be held around every method that reads or changes the state.
        is_busy: Whether a step or a warm start is under way, so that its passes cannot start one.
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
            matrix = max(scratch_size(layer.outputs, layer.columns) for layer in self.layers)
            gram = max(scratch_size(layer.inputs, layer.inputs) for layer in self.layers)
            sizes = (max(matrix, gram), matrix)
            self._buffers = [call.xp.empty(size, self.settings.dtype) for size in sizes]
        self.steps = 0
        self.lock = StepLock()
        self.is_busy = False

    def call(self) -> Call:
        """A call on the weights' device and stream."""
        return self.layers[0].weights.call()

    def workspace(self, call: Call) -> Workspace:
        """That of a step, or a refusal of the step before any of the caller's code runs."""
        self._refuse_nesting()
        for layer in self.layers:
            layer.view_weights(call)
        call.refuse_overlaps()
        return Workspace(call, self._buffers)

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

    def _new_state(self, layer: Layer, call: Call) -> LayerState:
        return LayerState(call.xp, layer.outputs, layer.columns, self.settings)

    def _refuse_nesting(self) -> None:
        if self.is_busy:
            raise ValueError("the optimizer is in the middle of a step or a warm start")
