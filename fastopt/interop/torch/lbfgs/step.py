"""One call of L-BFGS's `step`, which makes up to `max_iter` iterations."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from fastopt import _checks
from fastopt._atomic import uninterrupted
from fastopt._state.fields import SavedFields
from fastopt.interop.torch.groups import current_lr
from fastopt.interop.torch.lbfgs.descent import ScaledLine, TorchDescent
from fastopt.interop.torch.lbfgs.flat import FlatParameters
from fastopt_kernels.arrays import Array

_ADVICE = ", which was undone; pass line_search_fn='strong_wolfe', or lower lr"


@dataclass(frozen=True)
class StepSettings:
    """The parameter group's entries, which a scheduler or the user may change between steps."""

    lr: float
    max_iter: int
    max_eval: int
    tolerance_grad: float
    tolerance_change: float
    history_size: int
    searches: bool

    @classmethod
    def of(cls, groups: Any) -> StepSettings:
        if len(groups) != 1:
            raise ValueError(f"LBFGS takes one parameter group, got {len(groups)}")
        group = SavedFields(groups[0], name="the parameter group")
        search = group["line_search_fn"]
        if search is not None:
            _checks.choice("line_search_fn", search, ("strong_wolfe",))
        return cls(
            lr=max(current_lr(group.entries), 0.0),
            max_iter=checked_limit("max_iter", group["max_iter"]),
            max_eval=checked_limit("max_eval", group["max_eval"]),
            tolerance_grad=_checks.number("tolerance_grad", group["tolerance_grad"]),
            tolerance_change=_checks.number("tolerance_change", group["tolerance_change"]),
            history_size=_checks.count("history_size", group["history_size"]),
            searches=search is not None,
        )


def checked_limit(name: str, value: Any) -> int:
    """PyTorch only compares with these, so scripts pass floats, such as 1.25 * max_iter."""
    return math.ceil(_checks.number(name, value, at_least=0))


class LBFGSStep:
    """One call of `step`.

    Args:
        state: The optimizer's, which the closure may read or save.
        signals: Holds Ctrl-C back whenever the closure is not running.

    Attributes:
        point: Where the parameters are to be left, once the first evaluation is accepted.
    """

    def __init__(
        self,
        closure: Callable[[], Any],
        flat: FlatParameters,
        descent: TorchDescent,
        state: dict[str, Any],
        settings: StepSettings,
        signals: ExitStack,
    ) -> None:
        self._closure, self._flat, self._signals = closure, flat, signals
        self._descent, self._state, self._settings = descent, state, settings
        self._earlier_evaluations = state.get("func_evals", 0)
        self._line = ScaledLine(self._evaluate, descent, settings.lr, settings.tolerance_change)
        self._searches = settings.searches or descent.box is not None
        self._evaluations = 0
        self.first_loss: Any = None
        self.point: Array | None = None

    def iterate(self, start: Array) -> None:
        descent, line, settings = self._descent, self._line, self._settings
        if self._searches:
            descent.x[...] = start
            descent.start(line)
            # The closure may have moved the parameters.
            descent.x[...], descent.unpaired_step = self._flat.values(), None
            if descent.box is not None:
                descent.box.clip(descent.x)
        else:
            descent.arrive(line, *self._visit(start))
        self.point, frozen = descent.x, self._flat.frozen()
        for remaining in reversed(range(settings.max_iter if settings.lr else 0)):
            value = descent.value
            if descent.gradient_size <= settings.tolerance_grad or not descent.gradient_size:
                return
            descent.hold(frozen)
            if not self._searches:
                self._take_fixed_step(is_last=not remaining)
            elif descent.iterate(line) is not None:
                return
            change = settings.tolerance_change
            stalled = line.move <= change or abs(descent.value - value) < change
            if stalled or self._evaluations >= settings.max_eval:
                return

    def publish(self) -> None:
        """Bring the optimizer's state up to the last whole iteration."""
        self._state.update(func_evals=self._earlier_evaluations, n_iter=self._descent.nit)
        if self.point is not None:
            self._state["func_evals"] += self._evaluations
            self._state["descent"] = self._descent

    def _take_fixed_step(self, *, is_last: bool) -> None:
        """The last is left for the next `step` to evaluate, as in PyTorch."""
        descent = self._descent
        step, point = descent.fixed_step(self._line)
        if not math.isfinite(self._line.size_of(point)):
            raise _checks.NonFiniteError(f"the parameters overflowed in a fixed step{_ADVICE}")
        visited = None if is_last else self._visit(point)
        descent.unpaired_step, descent.nit = step, descent.nit + 1
        if visited is None:
            self.point = point
        else:
            descent.arrive(self._line, *visited)

    def _visit(self, point: Array) -> tuple[Array, float, Array]:
        """Evaluate a point, and go on from where the closure leaves it: many clamp an image."""
        value, gradient = self._evaluate(point)
        return self._flat.values(), value, gradient

    def _evaluate(self, point: Array) -> tuple[float, Array]:
        self.publish()
        self._signals.close()
        self._flat.assign(point)
        with torch.enable_grad():
            loss = self._closure()
        self._signals.enter_context(uninterrupted())
        self._evaluations += 1
        value, gradient = _checks.loss_value(loss), self._flat.gradient()
        if self.point is None:
            self.first_loss = loss
        can_back_off = self._searches and self.point is not None
        if not (can_back_off or math.isfinite(value + self._line.measure(gradient, point)[1])):
            where = "at the start" if self.point is None else f"after a fixed step{_ADVICE}"
            raise _checks.NonFiniteError(f"the loss or a gradient is infinite or NaN {where}")
        return value, gradient
