"""What K-BFGS measures in every pass over a batch, and the checks that a pass must meet."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from fastopt._checks import NonFiniteError, loss_value
from fastopt._intake import Call
from fastopt.kbfgs.layer import Layer
from fastopt.kbfgs.workspace import Workspace
from fastopt_kernels.arrays import Array, namespace, to_host

# What a layer can find to be infinite or NaN, with causes before their effects.
_FAULTS = ("input", "pre-activation", "delta", "gradient", "input's second moment", "step")
_FORWARD_FAULTS = 2


class LayerPass:
    """One layer's float64 means over a batch. That is all that a step's second pass measures.

    Arrays are reduced as they come, so their owner is free to overwrite them. They are matrices in
    C order on the state's device.

    Attributes:
        h: The inputs' mean. It ends in a 1 if the layer has a separate bias.
        a: The pre-activations' mean.
        delta: The mean of each row's own gradient in the pre-activations.
        rows: How many rows of inputs have been seen.
        has_gradient: If not, the layer sits the step out.
    """

    NEEDS_INPUTS: ClassVar = False  # If not, they are only counted and checked.

    def __init__(self, layer: Layer, work: Workspace) -> None:
        self.layer, self.work, self.name = layer, work, layer.weights.name
        self.h = work.xp.ones(layer.columns)
        self.a, self.delta = work.xp.empty(layer.outputs), work.xp.empty(layer.outputs)
        self.rows, self.has_gradient = 0, False
        self.faults = work.xp.zeros(len(_FAULTS), "int32")

    def add_inputs(self, h: Array) -> None:
        self.rows += len(h)
        self._reduce("input", h, self.h[: h.shape[1]])

    def add_pre_activations(self, a: Array) -> None:
        self._reduce("pre-activation", a, self.a)

    def add_deltas(self, delta: Array, scale: int = 1) -> None:
        """The rows' own gradients are `scale` times `delta`."""
        self._reduce("delta", delta, self.delta)
        if scale != 1:
            with np.errstate(all="ignore"):
                self.delta *= scale

    def add_gradients(self, call: Call, gradients: list[Array]) -> None:
        """The batch-mean gradient of each block. This comes last, after the caller's code."""
        self.has_gradient = True
        for gradient in gradients:
            self._reduce("gradient", gradient, self.work.xp.empty(gradient.shape[1]))

    def derive_gradients(self, call: Call, h: Array, delta: Array) -> None:
        """In place of `add_gradients`, for a caller that has not formed them."""
        self.has_gradient = True

    def fault(self, what: str) -> Array:
        """The flag that a kernel sets if this is not finite."""
        index = _FAULTS.index(what)
        return self.faults[index : index + 1]

    def _reduce(self, what: str, rows: Array, means: Array) -> None:
        self.work.kernels(rows).column_means(rows, means, self.fault(what))


def refuse_other_batch(first: Sequence[LayerPass], second: Sequence[LayerPass]) -> None:
    for pair in zip(first, second, strict=True):
        old, new = (seen.rows if seen.has_gradient else 0 for seen in pair)
        if old != new:
            raise ValueError(
                f"{pair[0].name} got gradients for {old} rows in the first pass and "
                f"{new} in the second; both passes of a step must use the same batch"
            )


def refuse_non_finite(passes: Sequence[LayerPass], when: str, loss: Any = 0.0) -> None:
    """Raise if one of these saw or made a number that is not finite, or if the loss is not."""
    value = loss_value(loss)
    faults = to_host(namespace(passes[0].faults).stack([seen.faults for seen in passes]))
    if faults.any():
        # Inputs spread their faults forwards through the layers, and deltas backwards.
        forwards = faults[:, :_FORWARD_FAULTS].any(axis=1)
        index = forwards.argmax() if forwards.any() else faults.any(axis=1).nonzero()[0][-1]
        what = f"the {_FAULTS[faults[index].argmax()]} of {passes[index].name}"
    elif not math.isfinite(value):
        what = "the loss"
    else:
        return
    raise NonFiniteError(
        f"{what} is infinite or NaN {when}; the weights and the optimizer's state are unchanged"
    )
