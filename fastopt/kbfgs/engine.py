"""The K-BFGS step over all layers, which either pass can abandon without a trace.

The array and PyTorch optimizers differ only in how they watch a pass, and both run this.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fastopt._intake import Call, is_tensor
from fastopt._state.fields import SavedFields
from fastopt.kbfgs.layer import Layer, LayerShape, LayerState
from fastopt.kbfgs.observation import (
    FirstObservation,
    Observation,
    WarmObservation,
    non_finite,
    refuse_non_finite,
)
from fastopt.kbfgs.products import Products, TorchProducts
from fastopt.kbfgs.workspace import Rates, Workspace, checked_method
from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.kbfgs import KBFGS_KERNELS

Watch = Callable[[Call, Sequence[Observation]], Any]
"""Runs the network, shows each layer's arrays to its observation, and returns any loss."""


class Parameters(NamedTuple):
    """The caller's arrays for one layer, with their names for errors. Either may be None."""

    name: str
    weight_name: str
    weight: Any
    bias_name: str
    bias: Any

    def named(self) -> dict[str, Any]:
        pairs = ((self.weight_name, self.weight), (self.bias_name, self.bias))
        return {name: array for name, array in pairs if array is not None}


class Engine:
    """Holds the layers' state. Each call views the parameters afresh, as they may have moved."""

    def __init__(
        self,
        parameters: Sequence[Parameters],
        *,
        memory: object,
        input_memory: object,
        full_batch: object,
        dtype: object,
    ) -> None:
        with _call_on(parameters) as call:
            shapes, blocks = zip(*(_take(call, layer) for layer in parameters), strict=True)
            call.refuse_overlaps()
            call.nothing_written()
            if dtype is None:
                dtype = np.result_type(*(block.dtype for layer in blocks for block in layer))
            self.method = checked_method(memory, input_memory, full_batch, dtype)
            self.layers = [Layer(*pair, self.method) for pair in zip(shapes, blocks, strict=True)]
            matrix = max(shape.outputs * shape.columns for shape in shapes)
            gram = max(shape.inputs**2 for shape in shapes)
            self._buffers = (
                call.xp.empty(max(matrix, gram), self.method.dtype),
                call.xp.empty(matrix, self.method.dtype),
            )
        self._device = call.device
        self._running = False
        self.steps = 0

    def warm_start(self, parameters: Sequence[Parameters], rates: Rates, watch: Watch) -> None:
        if self.method.full_batch:
            raise ValueError("full_batch=True takes no warm start: A is averaged from zero")
        if self.steps:
            raise ValueError(f"a warm start must come before step 1; {self.steps} were taken")
        with self._session(parameters, rates) as (call, settings):
            observations = [WarmObservation(*setting) for setting in settings]
            watch(call, observations)
            used = [seen for seen in observations if seen.rows]
            if not used:
                raise ValueError("the warm start got no batch; it needs at least one")
            refuse_non_finite(used, "in the warm start")
            for seen in used:
                seen.layer.finish_warm_start()

    def step(self, parameters: Sequence[Parameters], rates: Rates, watch: Watch) -> Any:
        """Take one step, and return the first pass's loss as `watch` gave it."""
        with self._session(parameters, rates) as (call, settings):
            first = [FirstObservation(*setting) for setting in settings]
            loss = watch(call, first)
            before = [seen for seen in first if seen.complete]
            if not before:
                raise ValueError("no layer got a gradient; each pass must run backward")
            _check_pass(loss, before, "in the first pass")
            work = before[0].work
            with _undone_on_error(before, parameters):
                for seen in before:
                    seen.descend()
                _mark_changed(parameters)
                refuse_non_finite(before, "(try a lower lr)")
                second = [Observation(*setting) for setting in settings]
                new_loss = watch(call, second)
                _refuse_other_batch(first, second)
                after = [seen for seen in second if seen.complete]
                _check_pass(new_loss, after, "in the second pass, after the step (try a lower lr)")
            for old, new in zip(before, after, strict=True):
                old.layer.finish_step(old.means, new.means, work)
            self.steps += 1
        return loss

    def state_dict(self, parameters: Sequence[Parameters]) -> dict[str, Any]:
        with _call_on(parameters):
            return {
                "steps": self.steps,
                **self.method._asdict(),
                "dtype": self.method.dtype.name,
                "layers": [layer.state_dict() for layer in self.layers],
            }

    def read_state(
        self, parameters: Sequence[Parameters], saved: SavedFields
    ) -> tuple[int, list[LayerState]]:
        """Check and copy a saved state, for `adopt`."""
        self._refuse_nesting()
        for key, ours in self.method._asdict().items():
            if str(saved[key]) != str(ours):
                raise ValueError(
                    f"{saved.name} was saved with {key}={saved[key]}; this optimizer has {ours}"
                )
        sections = saved.sections("layers", len(self.layers))
        with _call_on(parameters):
            states = [layer.read_state(it) for layer, it in zip(self.layers, sections, strict=True)]
        return saved.count("steps"), states

    def adopt(self, steps: int, states: Sequence[LayerState]) -> None:
        self.steps = steps
        for layer, state in zip(self.layers, states, strict=True):
            layer.state = state

    @contextmanager
    def _session(
        self, parameters: Sequence[Parameters], rates: Rates
    ) -> Iterator[tuple[Call, list[tuple[Layer, list[Array], Workspace]]]]:
        """Check the parameters, and give the arguments for each layer's observations."""
        self._refuse_nesting()
        with _call_on(parameters) as call:
            blocks = [_take(call, layer)[1] for layer in parameters]
            call.nothing_written()  # A step marks its tensors itself, before its second pass.
            for layer, views in zip(self.layers, blocks, strict=True):
                if call.device != self._device or _forms(views) != _forms(layer.backups):
                    raise ValueError(
                        f"{layer.shape.name} has changed its device, dtype or shape since the "
                        "optimizer was made; make the optimizer afterwards"
                    )
            kernels = call.kernels(KBFGS_KERNELS, *(view for views in blocks for view in views))
            under_torch = call.device is None and is_tensor(_arrays(parameters)[0])
            products = TorchProducts() if under_torch else Products()
            work = Workspace(call.xp, kernels, products, self._buffers, rates)
            self._running = True
            try:
                yield call, [(*pair, work) for pair in zip(self.layers, blocks, strict=True)]
            finally:
                self._running = False

    def _refuse_nesting(self) -> None:
        if self._running:
            raise ValueError("the optimizer is in the middle of a step or a warm start")


def loss_value(loss: Any) -> float:
    try:
        return float(loss.detach() if is_tensor(loss) else loss)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"the loss must be one real number, got {loss!r}") from None


def _call_on(parameters: Sequence[Parameters]) -> Call:
    return Call(**parameters[0].named())


def _arrays(parameters: Sequence[Parameters]) -> list[Any]:
    return [array for layer in parameters for array in layer.named().values()]


def _forms(blocks: Sequence[Array]) -> list[tuple[object, object]]:
    return [(block.shape, block.dtype) for block in blocks]


def _take(call: Call, layer: Parameters) -> tuple[LayerShape, list[Array]]:
    """A layer's shape, and its weight and bias as matrices."""
    blocks, inputs = [], 0
    if layer.weight is not None:
        weight = call.written(layer.weight_name, layer.weight)
        if weight.ndim != 2 or not weight.size:
            raise ValueError(
                f"{layer.weight_name} has shape {weight.shape}; "
                "it must be a matrix (outputs, inputs) that is not empty"
            )
        blocks, inputs = [weight], weight.shape[1]
    if layer.bias is not None:
        bias = call.written(layer.bias_name, layer.bias)
        needed = (len(blocks[0]) if blocks else bias.size,)
        if bias.shape != needed:
            raise ValueError(
                f"{layer.bias_name} has shape {bias.shape}; it must have shape {needed}"
            )
        blocks.append(bias[:, None])
    return LayerShape(layer.name, len(blocks[0]), inputs, layer.bias is not None), blocks


@contextmanager
def _undone_on_error(
    observations: Sequence[Observation], parameters: Sequence[Parameters]
) -> Iterator[None]:
    """Restore from copies, on Ctrl-C too: adding the step back would not give the same bits."""
    pairs = [
        pair for seen in observations for pair in zip(seen.blocks, seen.layer.backups, strict=True)
    ]
    for block, backup in pairs:
        backup[...] = block
    try:
        yield
    except BaseException:
        for block, backup in pairs:
            block[...] = backup
        _mark_changed(parameters)
        raise


def _mark_changed(parameters: Sequence[Parameters]) -> None:
    with Call() as call:
        call.will_write(_arrays(parameters))


def _check_pass(loss: Any, observations: Sequence[Observation], when: str) -> None:
    value = loss_value(loss)
    refuse_non_finite(observations, when)
    if not math.isfinite(value):
        raise non_finite("the loss", when)


def _refuse_other_batch(first: Sequence[Observation], second: Sequence[Observation]) -> None:
    for old, new in zip(first, second, strict=True):
        rows = [seen.rows if seen.complete else 0 for seen in (old, new)]
        if rows[0] != rows[1]:
            raise ValueError(
                f"{old.layer.shape.name} got gradients for {rows[0]} rows in the first pass and "
                f"{rows[1]} in the second; both passes of a step must use the same batch"
            )
