"""What a layer carries from one K-BFGS step to the next, and how that is saved."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fastopt import _checks
from fastopt._intake import is_array
from fastopt._state.fields import SavedFields
from fastopt.kbfgs.settings import FixedSettings
from fastopt.quasi_newton.buffers import OwnsBuffers, read_like
from fastopt.quasi_newton.dense import DenseInverse
from fastopt.quasi_newton.limited import LimitedInverse
from fastopt_kernels.arrays import namespace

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

    def state_dict(self, *, fixed_shapes: bool = False) -> dict[str, Any]:
        """A copy. With `fixed_shapes`, a later state can be read into that of a new layer."""

        def of(factor: DenseInverse | LimitedInverse) -> Any:
            if fixed_shapes and isinstance(factor, LimitedInverse):
                return _padded(factor.state(), factor.memory)
            return factor.state()

        input_factor: Any = of(self.H_a) if self.counts.steps or fixed_shapes else None
        if not self.counts.steps and is_array(input_factor):
            input_factor[...] = 0  # It is never read, and may hold what a refused step left.
        return {
            "M": self.M.copy(),
            "A": self.A.copy(),
            "H_a": input_factor,
            "H_g": of(self.H_g),
            "s_bar": self.s_bar.copy(),
            "y_bar": self.y_bar.copy(),
            "warm": self.warm,
            "counts": dict(zip(_COUNT_KEYS, self.counts, strict=True)),
        }

    def load(self, saved: SavedFields) -> None:
        """Take over a `state_dict()`. This must be a new object."""
        self.counts = UpdateCounts(*map(saved.section("counts").count, _COUNT_KEYS))
        if self.counts.steps:
            self.H_a.load(_trimmed(saved, "H_a"), "H_a")
        self.H_g.load(_trimmed(saved, "H_g"), "H_g")
        self.M, self.A = read_like(saved, "M", self.M), read_like(saved, "A", self.A)
        self.s_bar = read_like(saved, "s_bar", self.s_bar)
        self.y_bar = read_like(saved, "y_bar", self.y_bar)
        self.warm = _checks.flag(f"{saved.name}['warm']", saved["warm"])


def _in_use(pairs: int) -> dict[str, tuple[slice, ...]]:
    """The part of each of a limited factor's saved arrays that so many pairs fill."""
    each = slice(pairs)
    corner = (each, each)
    return {"rows": (slice(2 * pairs),), "inverse": corner, "gram": corner, "curvature": (each,)}


def _padded(saved: dict[str, Any], memory: int) -> dict[str, Any]:
    """A limited factor's state with zeros for the pairs to come, and no entry that is None."""
    padded = {key: value for key, value in saved.items() if value is not None}
    for key, part in _in_use(saved["n_pairs"]).items():
        array, lengths = saved[key], [axis.stop for axis in _in_use(memory)[key]]
        padded[key] = namespace(array).zeros((*lengths, *array.shape[len(part) :]), array.dtype)
        padded[key][part] = array
    return padded


def _trimmed(saved: SavedFields, key: str) -> SavedFields:
    """A layer's saved state, without any padding of one factor."""
    if not isinstance(factor := saved[key], Mapping):
        return saved
    parts = _in_use(saved.section(key).count("n_pairs"))
    used = {name: factor[name][part] for name, part in parts.items() if is_array(factor.get(name))}
    return SavedFields({key: {**factor, **used}}, name=saved.name)
