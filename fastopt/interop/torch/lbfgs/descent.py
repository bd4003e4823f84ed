"""`minimize`'s run, with what `torch.optim.LBFGS` adds to it: fixed steps, and its saved state."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastopt._intake import Call
from fastopt._minimize.box import Box
from fastopt._minimize.descent import Descent
from fastopt._minimize.line_search import Failure, TrialStep, Wolfe
from fastopt._minimize.search_line import SearchLine
from fastopt._state.fields import SavedFields
from fastopt.interop.torch.saved import exported
from fastopt.quasi_newton.limited import LimitedInverse
from fastopt_kernels.arrays import Array, ieee_silently, to_host

_WOLFE = Wolfe(max_trials=25)
# PyTorch's. With no search to catch it, a pair that is all rounding error could throw x far away.
_LEAST_CURVATURE = 1e-10


class TooFlat(Exception):
    """The slope along the next direction promises less of a decrease than is wanted."""


class ScaledLine(SearchLine):
    """A line whose first trial is `lr` times as far.

    Attributes:
        move: The largest change in a variable that the last step made.
    """

    def __init__(
        self,
        objective: Callable[[Array], tuple[float, Array]],
        descent: Descent,
        lr: float,
        least_slope: float,
    ) -> None:
        super().__init__(objective, descent.x, descent.gradient, descent.box, _WOLFE)
        self.lr, self.least_slope, self.move = lr, least_slope, math.inf

    def search(self, direction: Array, step: float, value: float, noise: float) -> Failure | None:
        return super().search(direction, self.lr * step, value, noise)

    def _find(self, start: TrialStep, step: float, noise: float) -> TrialStep | Failure:
        if -start.slope < self.least_slope:
            raise TooFlat
        return super()._find(start, step, noise)

    def take_step(self) -> tuple[Array, Array, Array]:
        s, y, projected = super().take_step()
        _, self.move = self.measure(s, s)
        return s, y, projected

    def measure(self, first: Array, second: Array) -> tuple[float, float]:
        """first · second, and max|first|."""
        return self._kernels.measure_gradient(first, second)


class TorchDescent(Descent):
    """A run that can also take PyTorch's fixed steps, and speak its saved format.

    Attributes:
        unpaired_step: A fixed step from the point of `gradient`, whose own gradient is to come.
    """

    inverse: LimitedInverse

    def __init__(self, call: Call, x: Array, memory: int, box: Box | None) -> None:
        super().__init__(x, LimitedInverse(call.xp, x.size, memory, x.dtype), box)
        self.unpaired_step: Array | None = None

    def hold(self, parts: list[slice]) -> None:
        """Keep the next step from moving variables that have no gradient, as old pairs would.

        This is BFGS on the other variables, from their block of H.
        """
        for part in parts:
            self._direction[part] = 0

    @ieee_silently
    def arrive(self, line: ScaledLine, x: Array, value: float, gradient: Array) -> None:
        """Make this the current point, and learn from the fixed step that led to it."""
        s, y = self.unpaired_step, gradient - self.gradient
        self.x[...], self.value, self.gradient[...] = x, value, gradient
        self.gradient_size, self.unpaired_step = line.size_of(gradient), None
        if s is not None and line.measure(s, y)[0] > _LEAST_CURVATURE:
            self.inverse.update_and_apply(s, y, gradient, self._direction)
        else:
            self.inverse.apply(gradient, self._direction)
        self._note_new_lows()

    @ieee_silently
    def fixed_step(self, line: ScaledLine) -> tuple[Array, Array]:
        """The step -lr · H g, and the point that it would lead to. The first one is shorter."""
        slope, size = line.measure(self._direction, self.gradient)
        if slope < line.least_slope:
            raise TooFlat
        length = line.lr
        if not self.nit:
            length /= max(1.0, float(abs(self.gradient).sum(dtype="float64")))
        step, line.move = -length * self._direction, length * size
        return step, self.x + step

    def torch_state(self, call: Call) -> dict[str, Any]:
        """PyTorch's entries, and under "exact" the rest of what a resume to the bit needs."""
        exact = self.state_dict()
        curvature = exact["curvature"]
        rows, count = curvature.pop("rows"), self.inverse.count
        slots = [(self.inverse.next_slot + age) % count for age in range(count)]
        products = to_host(curvature["curvature"]).tolist()
        step = call.xp.zeros_like(self.x) if self.unpaired_step is None else self.unpaired_step
        del exact["method"]
        state = {
            "d": step.copy(),
            "t": 1.0,
            "old_stps": [rows[2 * slot] for slot in slots],
            "old_dirs": [rows[2 * slot + 1] for slot in slots],
            "ro": [1 / products[slot] for slot in slots],
            "H_diag": self.inverse.gamma,
            "prev_flat_grad": exact.pop("gradient"),
            "prev_loss": self.value,
            "exact": exact if math.isfinite(self.value) else None,
        }
        return exported(state, call)  # type: ignore[no-any-return]

    @ieee_silently
    def load_torch_state(self, call: Call, saved: SavedFields) -> None:
        """Take over a state of ours or of PyTorch's, of any dtype, device and history size."""

        def vector(fields: SavedFields, key: Any) -> Array:
            array = fields.array(key, shape=self.x.shape).astype(self.x.dtype, copy=False)
            if not np.isfinite(array).all():
                raise ValueError(f"{fields.name}[{key!r}] has entries that are not finite")
            return array

        def vectors(key: str) -> list[Array]:
            fields = SavedFields(dict(enumerate(saved[key])), name=f"{saved.name}[{key!r}]")
            return [vector(fields, index) for index in fields.entries]

        S, Y, gradient = vectors("old_stps"), vectors("old_dirs"), vector(saved, "prev_flat_grad")
        if len(S) != len(Y):
            raise ValueError(f"{saved.name} has {len(S)} old_stps, but {len(Y)} old_dirs")
        step = vector(saved, "d") * saved.number("t")
        self.unpaired_step = call.xp.asarray(step) if step.any() else None
        if self._fits_exactly(saved):
            exact = saved.section("exact")
            curvature = exact.section("curvature")
            pairs = np.array(list(zip(S, Y, strict=True)), self.x.dtype)
            rows = np.roll(pairs, curvature.count("next_slot"), axis=0).reshape(-1, self.x.size)
            whole = {"gradient": gradient, "curvature": {**curvature.entries, "rows": rows}}
            self.load(SavedFields({**exact.entries, **whole}, name=exact.name))
            return
        self.gradient, self.nit = call.xp.asarray(gradient), saved.count("n_iter")
        for s, y in zip(S, Y, strict=True):
            self.inverse.update(call.xp.asarray(s), call.xp.asarray(y))

    def _fits_exactly(self, saved: SavedFields) -> bool:
        """PyTorch's optimizer keeps "exact" too, but rounds it and does not update it."""
        if saved.entries.get("exact") is None:
            return False
        exact = saved.section("exact")
        curvature = exact.section("curvature")
        return (
            exact.count("nit") == saved.count("n_iter")
            and curvature.count("memory") == self.inverse.memory
            and exact.array("x").dtype == self.x.dtype
            and curvature.array("gram").dtype == np.float64
        )
