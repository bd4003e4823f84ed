"""A layer's weight and bias, which belong to the caller."""

from __future__ import annotations

from typing import Any, NamedTuple

from fastopt._intake import Call
from fastopt_kernels.arrays import Array


class LayerWeights(NamedTuple):
    """The caller's arrays for one layer, with their names for errors. Either may be None."""

    name: str
    weight_name: str
    weight: Any
    bias_name: str
    bias: Any

    def named(self) -> dict[str, Any]:
        pairs = ((self.weight_name, self.weight), (self.bias_name, self.bias))
        return {name: array for name, array in pairs if array is not None}

    def call(self) -> Call:
        """A call on these arrays' device and stream."""
        return Call(**self.named())

    def view(self, call: Call) -> list[Array]:
        """The layer's blocks: its weight, its bias as a column, or both."""
        blocks = []
        if self.weight is not None:
            weight = call.written(self.weight_name, self.weight)
            if weight.ndim != 2 or not weight.size:
                raise ValueError(
                    f"{self.weight_name} has shape {weight.shape}; "
                    "it must be a matrix (outputs, inputs) that is not empty"
                )
            blocks.append(weight)
        if self.bias is not None:
            bias = call.written(self.bias_name, self.bias)
            needed = (len(blocks[0]) if blocks else bias.size,)
            if bias.shape != needed:
                raise ValueError(
                    f"{self.bias_name} has shape {bias.shape}; it must have shape {needed}"
                )
            blocks.append(bias[:, None])
        return blocks
