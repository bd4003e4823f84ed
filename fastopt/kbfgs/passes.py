"""What K-BFGS keeps of one pass over a batch, and the checks that a pass must meet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastopt._checks import NonFiniteError
from fastopt._intake import is_tensor
from fastopt.kbfgs.workspace import Workspace
from fastopt_kernels.arrays import Array, namespace, to_host

# What a layer can find to be infinite or NaN, with causes before their effects.
_FAULTS = ("input", "pre-activation", "delta", "gradient", "input's second moment", "step")
_FORWARD_FAULTS = 2


class LayerPass:
    """One layer's float64 means over the batch.

    Arrays are reduced as they come, so their owner is free to overwrite them. They are matrices in
    C order on the state's device.

    Attributes:
        h: The inputs' mean. It ends in a 1 if the layer has a separate bias.
        a: The pre-activations' mean.
        delta: The mean of each row's own gradient in the pre-activations.
        rows: How many rows of inputs have been seen.
        has_gradient: If not, the layer sits the step out.
        gradients: In a first pass, until M takes them in: the batch-mean gradient of each block.
        factors: In their place, from a caller that has not formed them: h and delta.
    """

    def __init__(self, name: str, outputs: int, columns: int, work: Workspace) -> None:
        self.name, self._work = name, work
        self.h = work.xp.ones(columns)
        self.a, self.delta = work.xp.empty(outputs), work.xp.empty(outputs)
        self.rows, self.has_gradient = 0, False
        self.gradients: list[Array] = []
        self.factors: tuple[Array, Array] | None = None
        self.faults = work.xp.zeros(len(_FAULTS), "int32")

    def fault(self, what: str) -> Array:
        """The flag that a kernel sets if this is not finite."""
        index = _FAULTS.index(what)
        return self.faults[index : index + 1]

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

    def check_gradient(self, gradient: Array) -> None:
        self._reduce("gradient", gradient, self._work.xp.empty(gradient.shape[1]))

    def _reduce(self, what: str, rows: Array, means: Array) -> None:
        self._work.kernels(rows).column_means(rows, means, self.fault(what))


class NetworkPass(NamedTuple):
    """A forward and backward pass: its loss, as the caller gave it, and a record for each layer."""

    loss: Any
    layers: list[LayerPass]

    def check(self, when: str) -> None:
        """Raise unless the loss, and all that the layers with a gradient saw, is finite."""
        value = loss_value(self.loss)
        refuse_non_finite([seen for seen in self.layers if seen.has_gradient], when)
        if not math.isfinite(value):
            raise _non_finite("the loss", when)

    def refuse_other_batch(self, first: NetworkPass) -> None:
        for pair in zip(first.layers, self.layers, strict=True):
            old, new = (seen.rows if seen.has_gradient else 0 for seen in pair)
            if old != new:
                raise ValueError(
                    f"{pair[0].name} got gradients for {old} rows in the first pass and "
                    f"{new} in the second; both passes of a step must use the same batch"
                )


def loss_value(loss: Any) -> float:
    try:
        return float(loss.detach() if is_tensor(loss) else loss)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"the loss must be one real number, got {loss!r}") from None


def refuse_non_finite(layers: Sequence[LayerPass], when: str) -> None:
    """Wait for the device once, and raise if any of these saw or made a non-finite number."""
    faults = to_host(namespace(layers[0].faults).stack([seen.faults for seen in layers]))
    if not faults.any():
        return
    # Inputs spread their faults forwards through the layers, and deltas spread theirs backwards.
    forwards = faults[:, :_FORWARD_FAULTS].any(axis=1)
    index = forwards.argmax() if forwards.any() else faults.any(axis=1).nonzero()[0][-1]
    raise _non_finite(f"the {_FAULTS[faults[index].argmax()]} of {layers[index].name}", when)


def _non_finite(what: str, when: str) -> FloatingPointError:
    return NonFiniteError(
        f"{what} is infinite or NaN {when}; the weights and the optimizer's state are unchanged"
    )
