"""What a layer carries from one K-BFGS step to the next, and how that is saved."""

from typing import Any, NamedTuple

from fastopt import _checks
from fastopt._state.fields import SavedFields
from fastopt.kbfgs.settings import FixedSettings
from fastopt.quasi_newton.buffers import OwnsBuffers, read_like
from fastopt.quasi_newton.dense import DenseInverse
from fastopt.quasi_newton.limited import LimitedInverse

_COUNT_KEYS = ("steps", "output_skipped", "input_skipped", "powell_damped", "modified_damped")


class UpdateCounts(NamedTuple):
    """What became of one layer's curvature pairs.

    Attributes:
        steps: The steps that the layer took. Each offers one pair to H_g and one to H_a.
        output_skipped: Pairs that H_g turned down.
        input_skipped: Pairs that H_a turned down.
        powell_damped: Pairs for H_g whose s was changed by Powell's damping.
        modified_damped: Pairs for H_g whose y was changed by the modified damping.
    """

    steps: int = 0
    output_skipped: int = 0
    input_skipped: int = 0
    powell_damped: int = 0
    modified_damped: int = 0


class LayerState(OwnsBuffers):
    """A layer's state, in the paper's names.

    Attributes:
        M: The averaged gradient.
        A: The second moment of the inputs.
        H_a: The inverse Hessian's Kronecker factor on the side of the inputs.
        H_g: That on the side of the outputs.
        s_bar: The averaged change in the pre-activations, from which H_g learns.
        y_bar: That in the deltas.
        warm: Whether A comes from a warm start.
    """

    def __init__(self, xp: Any, outputs: int, columns: int, settings: FixedSettings) -> None:
        def identity(n: int, memory: int | None) -> DenseInverse | LimitedInverse:
            if memory is None:
                return DenseInverse(xp, n, settings.dtype)
            return LimitedInverse(xp, n, memory, settings.dtype, fixed_gamma=1.0)

        self.M = xp.zeros((outputs, columns), settings.dtype)
        self.A = xp.zeros((columns, columns), settings.dtype)
        self.H_a = identity(columns, settings.input_memory)
        self.H_g = identity(outputs, settings.memory)
        self.s_bar, self.y_bar = xp.zeros(outputs), xp.zeros(outputs)
        self.warm = False
        self.counts = UpdateCounts()

    def state_dict(self) -> dict[str, Any]:
        return {
            "M": self.M.copy(),
            "A": self.A.copy(),
            "H_a": self.H_a.state() if self.counts.steps else None,
            "H_g": self.H_g.state(),
            "s_bar": self.s_bar.copy(),
            "y_bar": self.y_bar.copy(),
            "warm": self.warm,
            "counts": dict(zip(_COUNT_KEYS, self.counts, strict=True)),
        }

    def load(self, saved: SavedFields) -> None:
        """Take over a `state_dict()`. This must be a new object."""
        self.counts = UpdateCounts(*map(saved.section("counts").count, _COUNT_KEYS))
        if self.counts.steps:
            self.H_a.load(saved, "H_a")
        self.H_g.load(saved, "H_g")
        self.M, self.A = read_like(saved, "M", self.M), read_like(saved, "A", self.A)
        self.s_bar = read_like(saved, "s_bar", self.s_bar)
        self.y_bar = read_like(saved, "y_bar", self.y_bar)
        self.warm = _checks.flag(f"{saved.name}['warm']", saved["warm"])
