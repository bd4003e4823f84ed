"""L-BFGS in place of `torch.optim.LBFGS`, with optional bounds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Literal

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from fastopt import _checks
from fastopt._atomic import uninterrupted
from fastopt._intake import Call, Packing, as_tensor
from fastopt._minimize.box import read_box
from fastopt._state.fields import SavedFields
from fastopt._torch_threads import on_torch_threads
from fastopt.interop.torch.base import CheckedOptimizer
from fastopt.interop.torch.grad_mode import restoring_grad_mode
from fastopt.interop.torch.groups import Group, State, States, current_lr
from fastopt.interop.torch.lbfgs.descent import TooFlat, TorchDescent
from fastopt.interop.torch.lbfgs.flat import FlatParameters
from fastopt.interop.torch.lbfgs.step import LBFGSStep, StepSettings, checked_limit
from fastopt_kernels.arrays import Array, to_host


class LBFGS(CheckedOptimizer):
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

    _PICKLED = ("_bounds",)

    @restoring_grad_mode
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
            max_eval = checked_limit("max_iter", max_iter) * 5 // 4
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
        StepSettings.of(self.param_groups)
        _checks.number("lr", current_lr(self.param_groups[0]), at_least=0)
        # (low, high) for each flat variable. On the host, it suits parameters that move later.
        self._bounds: Array | None = None
        if bounds is not None:
            with torch.no_grad():
                box = read_box(bounds, Packing("params", FlatParameters(self._params).tensors))
            self._bounds = np.stack([to_host(side) for side in box], axis=1) if box else None

    @restoring_grad_mode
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
        with self._lock, on_torch_threads():
            settings, flat = StepSettings.of(self.param_groups), FlatParameters(self._params)
            state = self.state[self._params[0]]
            with flat.call() as call, ExitStack() as signals:
                start = flat.values()
                descent = self._descent(call, start, settings.history_size, state)
                run = LBFGSStep(closure, flat, descent, state, settings, signals)
                try:
                    with suppress(TooFlat):
                        run.iterate(start)
                finally:
                    with uninterrupted(), torch.no_grad():  # Ctrl-C can leave autograd on.
                        flat.assign(start if run.point is None else run.point)
                        run.publish()
            return run.first_loss

    def _finish_saved(self, saved: dict[str, Any]) -> None:
        if "descent" in (state := saved["state"].get(0, {})):
            saved["state"][0] = _torch_state(state)

    @restoring_grad_mode
    @torch.no_grad()
    def _loaded_states(self, saved: SavedFields, groups: list[Group]) -> States:
        """From a state of ours, to go on bit for bit, or from one of `torch.optim.LBFGS`."""
        settings, flat = StepSettings.of(groups), FlatParameters(self._params)
        # The key is the first parameter's number or, in a distributed checkpoint, its name.
        if not saved["state"].get(first := groups[0]["params"][0]):
            return {}
        entries = saved.section("state").section(first)
        state: State = {key: entries.count(key) for key in ("func_evals", "n_iter")}
        if entries.entries.get("prev_flat_grad") is not None:
            with flat.call() as call:
                memory = settings.history_size
                state["descent"] = self._new_descent(call, flat.values(), memory, entries)
        return {self._params[0]: state}

    @property
    def _params(self) -> list[torch.Tensor]:
        """Named as in PyTorch, since scripts find their counters in `state[_params[0]]`."""
        return self.param_groups[0]["params"]  # type: ignore[no-any-return]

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
        return self._new_descent(call, x, memory, SavedFields(_torch_state(state)))

    def _new_descent(
        self, call: Call, x: Array, memory: int, saved: SavedFields | None = None
    ) -> TorchDescent:
        descent = TorchDescent(call, x, memory, read_box(self._bounds, Packing("params", x)))
        if saved is not None:
            descent.load_torch_state(call, saved)
        return descent


def _torch_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state in PyTorch's form."""
    descent = state["descent"]
    with Call(x=as_tensor(descent.x)) as call:
        entries = descent.torch_state(call)
    return {"func_evals": state["func_evals"], "n_iter": state["n_iter"], **entries}
