"""What K-BFGS takes from one layer in one pass over a batch."""

from __future__ import annotations

from collections.abc import Sequence

from fastopt._checks import NonFiniteError
from fastopt.kbfgs.layer import Layer, Means
from fastopt.kbfgs.workspace import AVERAGING, Workspace
from fastopt_kernels.arrays import Array, to_host
from fastopt_kernels.interface.kbfgs import blend

# What each of an observation's faults stands for, with causes before their effects.
_FAULTS = ("input", "pre-activation", "delta", "gradient", "input's second moment", "step")
_INPUT, _PRE_ACTIVATION, _DELTA, _GRADIENT, _SECOND_MOMENT, _STEP = (
    slice(index, index + 1) for index in range(len(_FAULTS))
)


class Observation:
    """Reduces a layer's arrays as they come, so that their owner is free to overwrite them.

    The arrays are matrices in C order on the state's device. All but the pre-activations have
    the state's dtype. This class serves a step's second pass, which needs only their means.

    Attributes:
        rows: The size of the batch, or 0 until the inputs have been seen.
        complete: Whether the gradient has been seen. If not, the layer sits the step out.
    """

    def __init__(self, layer: Layer, blocks: list[Array], work: Workspace) -> None:
        xp, shape = work.xp, layer.shape
        self.layer, self.blocks, self.work = layer, blocks, work
        self.rows, self.complete = 0, False
        self.faults = xp.zeros(len(_FAULTS), "int32")
        self.means = Means(
            xp.ones(shape.columns, "float64"),
            xp.empty(shape.outputs, "float64"),
            xp.empty(shape.outputs, "float64"),
        )

    def see_inputs(self, h: Array) -> None:
        """h has no column of ones for a separate bias: that one is implied."""
        self.rows = len(h)
        self.work.kernels.column_means(h, self.means.h[: h.shape[1]], self.faults[_INPUT])

    def see_pre_activations(self, a: Array) -> None:
        self.work.kernels.column_means(a, self.means.a, self.faults[_PRE_ACTIVATION])

    def see_deltas(self, delta: Array, scale: int = 1) -> None:
        """The rows' own gradients are `scale` times `delta`."""
        self.work.kernels.column_means(delta, self.means.delta, self.faults[_DELTA])
        self.means.delta[...] *= scale

    def see_gradients(self, gradients: Sequence[Array]) -> None:
        """Take the batch-mean gradient of each block from a caller that has it already."""
        for gradient in gradients:
            unused = self.work.xp.empty(gradient.shape[1], "float64")
            self.work.kernels.column_means(gradient, unused, self.faults[_GRADIENT])
        self.complete = True

    def derive_gradients(self, h: Array, delta: Array) -> None:
        """Make the gradients from arrays already seen, if the pass has a use for them."""
        self.complete = True

    def _average_inputs(self, h: Array, old: Array, keep: float) -> None:
        work = self.work
        gram = work.scratch(0, h.shape[1], h.shape[1])
        work.products.gram(h, gram)
        c = blend(work.dtype, keep=keep, gain=(1 - keep) / len(h), extra_gain=1 - keep)
        work.kernels.average_inputs(
            self.layer.next_A, old, gram, self.means.h, c, self.faults[_SECOND_MOMENT]
        )


class FirstObservation(Observation):
    """A step's first pass, which also builds the layer's next A and M."""

    def see_inputs(self, h: Array) -> None:
        super().see_inputs(h)
        keep = self.layer.input_averaging()
        if keep == 1:
            self.layer.next_A[...] = self.layer.state.A
        else:
            self._average_inputs(h, self.layer.state.A, keep)

    def see_gradients(self, gradients: Sequence[Array]) -> None:
        self._average_gradients(gradients, [1.0] * len(gradients))

    def derive_gradients(self, h: Array, delta: Array) -> None:
        summed = self.work.scratch(0, delta.shape[1], h.shape[1])
        self.work.products.matmul(delta.T, h, summed)
        gradients, scales = [summed], [1 / self.rows]
        if self.layer.shape.has_bias:
            gradients.append(self.means.delta.astype(self.work.dtype)[:, None])
            scales.append(1.0)
        self._average_gradients(gradients, scales)

    def descend(self) -> None:
        self.layer.descend(self.blocks, self.work, self.faults[_STEP])

    def _average_gradients(self, gradients: Sequence[Array], scales: Sequence[float]) -> None:
        layer, work, gain = self.layer, self.work, 1 - AVERAGING
        decay, offset = gain * work.rates.weight_decay, 0
        for block, gradient, scale in zip(self.blocks, gradients, scales, strict=True):
            c = blend(work.dtype, keep=AVERAGING, gain=gain * scale, extra_gain=decay)
            work.kernels.average_gradient(
                layer.next_M, layer.state.M, offset, gradient, block, c, self.faults[_GRADIENT]
            )
            offset += block.shape[1]
        self.complete = True


class WarmObservation(Observation):
    """A warm start, over many batches: the next A becomes the mean of hᵀh over all their rows."""

    def see_inputs(self, h: Array) -> None:
        earlier = self.rows
        if not earlier:
            self.layer.next_A[...] = 0
        super().see_inputs(h)
        self.rows += earlier
        self._average_inputs(h, self.layer.next_A, keep=earlier / self.rows)


def refuse_non_finite(observations: Sequence[Observation], when: str) -> None:
    """Wait for the device once, and raise if any of these saw or made a non-finite number."""
    faults = to_host(observations[0].work.xp.stack([seen.faults for seen in observations]))
    if not faults.any():
        return
    # Inputs spread their faults forwards through the layers, and deltas spread theirs backwards.
    forwards = faults[:, : _DELTA.start].any(axis=1)
    index = forwards.argmax() if forwards.any() else faults.any(axis=1).nonzero()[0][-1]
    name = observations[index].layer.shape.name
    raise non_finite(f"the {_FAULTS[faults[index].argmax()]} of {name}", when)


def non_finite(what: str, when: str) -> FloatingPointError:
    return NonFiniteError(
        f"{what} is infinite or NaN {when}; the weights and the optimizer's state are unchanged"
    )
