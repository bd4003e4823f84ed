"""L-BFGS in place of `torch.optim.LBFGS`, with optional bounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from fastopt import _checks
from fastopt._atomic import StepLock, uninterrupted
from fastopt._intake import Call, Packing, as_tensor
from fastopt._minimize.box import read_box
from fastopt._state.fields import SavedFields
from fastopt.interop.torch.base import current_lr
from fastopt.interop.torch.flat import FlatParameters
from fastopt.interop.torch.lbfgs_descent import ScaledLine, TooFlat, TorchDescent
from fastopt_kernels.arrays import Array, to_host

_ADVICE = ", which was undone; pass line_search_fn='strong_wolfe', or lower lr"


class LBFGS(torch.optim.Optimizer):
    """L-BFGS, with the keywords, the closure and the state dict of `torch.optim.LBFGS`.

    With `line_search_fn=None` it takes PyTorch's fixed steps. With "strong_wolfe" it iterates as
    `fastopt.minimize` does, which backs off from an infinite or NaN loss.

    If the closure raises, or on Ctrl-C, the parameters and the state are those of the last whole
    iteration.

    Args:
        params: One group of float32, float64 or complex tensors, on one device.
        lr: The fixed step, or a search's first trial, as a multiple of the quasi-Newton step.
        max_iter: The most iterations in one call of `step`.
        max_eval: No iteration starts after so many calls of the closure in one `step`. By default
            it is 1.25 times `max_iter`.
        tolerance_grad: A step ends when no gradient entry is larger, but for those held by bounds.
        tolerance_change: It also ends when the loss, or every parameter, changes by less.
        history_size: How many pairs to keep.
        line_search_fn: "strong_wolfe", or None for fixed steps. With bounds it always searches.
        bounds: A `fastopt.Bounds`. Each side is a number, or a list that has a number, a tensor or
            None for each parameter. The closure is never called outside them.

    Example:
        >>> import fastopt, torch
        >>> x = torch.zeros(2, requires_grad=True)
        >>> optimizer = fastopt.interop.torch.LBFGS([x], bounds=fastopt.Bounds(0, 1))
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (x - torch.tensor([3.0, -3.0])).square().sum()
        ...     loss.backward()
        ...     return loss
        >>> first_loss = optimizer.step(closure)
        >>> x.tolist()
        [1.0, 0.0]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: Literal["strong_wolfe"] | None = None,
        *,
        bounds: Any = None,
    ) -> None:
        if max_eval is None:
            max_eval = _limit("max_iter", max_iter) * 5 // 4
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, defaults)
        _Settings.of(self.param_groups)
        _checks.number("lr", current_lr(self.param_groups[0]), at_least=0)
        self._lock = StepLock()
        # (low, high) for each flat variable. On the host, it suits parameters that move later.
        self._bounds: Array | None = None
        if bounds is not None:
            with torch.no_grad():
                box = read_box(bounds, Packing("params", self._flat().tensors))
            self._bounds = np.stack([to_host(side) for side in box], axis=1) if box else None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lock": self._lock, "_bounds": self._bounds}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Make up to `max_iter` iterations, and return the loss from before them.

        Args:
            closure: Clears the gradients, computes the loss, calls `backward` and returns the loss.

        Raises:
            FloatingPointError: If the loss or a gradient is infinite or NaN at the start, or after
                a fixed step. It is a `ValueError` too.
        """
        _checks.function("closure", closure)
        with self._lock:
            settings, flat = _Settings.of(self.param_groups), self._flat()
            state = self.state[self._params[0]]
            with flat.call() as call, ExitStack() as signals:
                start = flat.values()
                descent = self._descent(call, start, settings.history_size, state)
                run = _Step(closure, flat, descent, state, settings, signals)
                try:
                    with suppress(TooFlat):
                        run.iterate(start)
                finally:
                    with uninterrupted(), torch.no_grad():  # Ctrl-C can leave autograd on.
                        flat.assign(start if run.point is None else run.point)
                        run.publish()
            return run.first_loss

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, which `torch.optim.LBFGS` can load too."""
        with self._lock:
            whole = super().state_dict()
            if "descent" in (state := dict(whole["state"].get(0, {}))):
                whole["state"][0] = _exported(state)
            return whole

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a state of ours, bit for bit, or from one of `torch.optim.LBFGS`."""
        with self._lock:
            whole = SavedFields(state_dict, name="state_dict")
            settings, flat = _Settings.of(whole["param_groups"]), self._flat()
            # The key is the first parameter's number or, in a distributed checkpoint, its name.
            first = next(iter(whole["param_groups"][0]["params"]), None)
            state: dict[str, Any] = {}
            if whole["state"].get(first):
                saved = whole.section("state").section(first)
                state = {key: saved.count(key) for key in ("func_evals", "n_iter")}
                if saved.entries.get("prev_flat_grad") is not None:
                    with flat.call() as call:
                        state["descent"] = self._new_descent(
                            call, flat.values(), settings.history_size, saved
                        )
            with uninterrupted():
                # PyTorch would round every tensor to the parameters' dtype.
                super().load_state_dict({**state_dict, "state": {}})
                if state:
                    self.state[self._params[0]] = state

    @property
    def _params(self) -> list[torch.Tensor]:
        """Named as in PyTorch, since scripts find their counters in `state[_params[0]]`."""
        return self.param_groups[0]["params"]  # type: ignore[no-any-return]

    def _flat(self) -> FlatParameters:
        return FlatParameters(self._params)

    def _descent(self, call: Call, x: Array, memory: int, state: dict[str, Any]) -> TorchDescent:
        """The run so far, converted if the dtype, the device or the history size is new."""
        if (descent := state.get("descent")) is None:
            return self._new_descent(call, x, memory)
        if descent.x.size != x.size:
            raise ValueError(
                f"the parameters have {x.size} elements, but had {descent.x.size} at the last "
                "step; make a new optimizer"
            )
        same_place = descent.x.dtype == x.dtype and Call(x=descent.x).device == call.device
        if same_place and descent.inverse.memory == memory:
            return descent  # type: ignore[no-any-return]
        return self._new_descent(call, x, memory, SavedFields(_exported(state)))

    def _new_descent(
        self, call: Call, x: Array, memory: int, saved: SavedFields | None = None
    ) -> TorchDescent:
        descent = TorchDescent(call, x, memory, read_box(self._bounds, Packing("params", x)))
        if saved is not None:
            descent.load_torch_state(call, saved)
        return descent


def _exported(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state in PyTorch's form."""
    descent = state["descent"]
    with Call(x=as_tensor(descent.x)) as call:
        entries = descent.torch_state(call)
    return {"func_evals": state["func_evals"], "n_iter": state["n_iter"], **entries}


@dataclass(frozen=True)
class _Settings:
    """The parameter group's entries, which a scheduler or the user may change between steps."""

    lr: float
    max_iter: int
    max_eval: int
    tolerance_grad: float
    tolerance_change: float
    history_size: int
    searches: bool

    @classmethod
    def of(cls, groups: Any) -> _Settings:
        if len(groups) != 1:
            raise ValueError(f"LBFGS takes one parameter group, got {len(groups)}")
        group = SavedFields(groups[0], name="the parameter group")
        search = group["line_search_fn"]
        if search is not None:
            _checks.choice("line_search_fn", search, ("strong_wolfe",))
        return cls(
            lr=max(current_lr(group.entries), 0.0),
            max_iter=_limit("max_iter", group["max_iter"]),
            max_eval=_limit("max_eval", group["max_eval"]),
            tolerance_grad=_checks.number("tolerance_grad", group["tolerance_grad"]),
            tolerance_change=_checks.number("tolerance_change", group["tolerance_change"]),
            history_size=_checks.count("history_size", group["history_size"]),
            searches=search is not None,
        )


def _limit(name: str, value: Any) -> int:
    """PyTorch only compares with these, so scripts pass floats, such as 1.25 * max_iter."""
    return math.ceil(_checks.number(name, value, at_least=0))


class _Step:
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
        settings: _Settings,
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
        value, gradient = _as_float(loss), self._flat.gradient()
        if self.point is None:
            self.first_loss = loss
        can_back_off = self._searches and self.point is not None
        if not (can_back_off or math.isfinite(value + self._line.measure(gradient, point)[1])):
            where = "at the start" if self.point is None else f"after a fixed step{_ADVICE}"
            raise _checks.NonFiniteError(f"the loss or a gradient is infinite or NaN {where}")
        return value, gradient


def _as_float(loss: Any) -> float:
    try:
        return float(loss.detach() if isinstance(loss, torch.Tensor) else loss)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"the closure must return the loss as one number, got {loss!r}") from error
