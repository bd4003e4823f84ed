"""One dense layer: the caller's weights, the optimizer's state for them, and spare buffers."""

from typing import Any, NamedTuple

from fastopt._intake import Call
from fastopt.kbfgs.settings import FixedSettings
from fastopt.kbfgs.state import LayerState
from fastopt.quasi_newton.buffers import OwnsBuffers
from fastopt_kernels.arrays import Array


class LayerWeights(NamedTuple):
    """The caller's arrays for one layer, by their names in errors: its weight, its bias or both."""

    name: str
    arrays: dict[str, Any]
    has_bias: bool

    def call(self) -> Call:
        """A call on these arrays' device and stream."""
        return Call(**self.arrays)

    def view(self, call: Call) -> list[Array]:
        """Each array as a block of the matrix [W | bias]. Viewing marks no tensor as changed."""
        blocks: list[Array] = []
        for position, (name, array) in enumerate(self.arrays.items(), start=1):
            block = call.written(name, array)
            if self.has_bias and position == len(self.arrays):
                needed = (len(blocks[0]) if blocks else block.size,)
                if block.shape != needed:
                    raise ValueError(f"{name} has shape {block.shape}; it must have shape {needed}")
                block = block[:, None]
            elif block.ndim != 2 or not block.size:
                raise ValueError(
                    f"{name} has shape {block.shape}; "
                    "it must be a matrix (outputs, inputs) that is not empty"
                )
            blocks.append(block)
        call.nothing_written()
        return blocks


class Layer(OwnsBuffers):
    """A step builds the next M and A in spares, and backs up the weights, so it can be abandoned.

    Attributes:
        inputs: The columns of the weight, or 0 if only the bias is trained.
        columns: Those, and one for a separate bias.
    """

    def __init__(
        self, weights: LayerWeights, blocks: list[Array], settings: FixedSettings, call: Call
    ) -> None:
        self.weights, self.full_batch, self._device = weights, settings.full_batch, call.device
        self.outputs, self.columns = len(blocks[0]), sum(block.shape[1] for block in blocks)
        self.inputs = self.columns - weights.has_bias
        self.state = LayerState(call.xp, self.outputs, self.columns, settings)
        self.next_M = call.xp.empty_like(self.state.M)
        self.next_A = call.xp.empty_like(self.state.A)
        self.backups = [call.xp.empty_like(block) for block in blocks]

    def view_weights(self, call: Call) -> list[Array]:
        """The weights' blocks as they are now. They last until the caller's code next runs."""
        blocks = self.weights.view(call)
        now, at_first = ([(b.shape, b.dtype) for b in both] for both in (blocks, self.backups))
        if call.device != self._device or now != at_first:
            raise ValueError(
                f"{self.weights.name} has changed its device, dtype or shape since the optimizer "
                "was made; make the optimizer afterwards"
            )
        return blocks

    def restore_weights(self, call: Call) -> None:
        """From copies, since adding the step back would not give the same bits."""
        for block, backup in zip(self.view_weights(call), self.backups, strict=True):
            block[...] = backup
