"""What an update rule is, and the optimizer that steps many arrays by one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, ClassVar, Self, cast

import numpy as np

from fastopt._atomic import uninterrupted
from fastopt._state.fields import SavedFields
from fastopt.first_order.guard import Guard, StepInfo
from fastopt.first_order.optimizer import ArrayOptimizer, Schedule, checked_schedule, saved_schedule
from fastopt.first_order.settings import CheckedSettings
from fastopt.first_order.storage import Slot, Storage
from fastopt.first_order.tensors import Tensors
from fastopt_kernels.arrays import LARGEST
from fastopt_kernels.dtypes import arithmetic_dtype
from fastopt_kernels.interface.first_order import Coefficients

__all__ = ["Coefficients", "Optimizer", "Rule", "Schedule", "Slot"]

_MODERATE = 1e9  # No product or bias correction of smaller settings overflows float32.


class Rule(CheckedSettings):
    """An element-wise update rule: its settings, its slots, and the formula that they select."""

    KIND: ClassVar[str]
    """In saved state."""

    def __init__(self, given: Mapping[str, Any] | SavedFields) -> None:
        super().__init__(given)
        self._suits_any_dtype = all(
            abs(value) < _MODERATE for value in self.as_dict().values() if type(value) is float
        )

    def slots(self) -> Sequence[Slot]:
        """In the order in which the formula takes them, after the parameter."""
        return ()

    def formula(self, lr: float, step: int) -> Coefficients:
        """The formula with its coefficients, for a parameter's step number `step`, from 1."""
        raise NotImplementedError

    def coefficients(self, lr: float, step: int, dtype: np.dtype[Any]) -> Coefficients:
        """`formula`, or a refusal if a number would narrow to infinity."""
        coefficients = self.formula(lr, step)
        if self._suits_any_dtype and abs(lr) < _MODERATE:
            return coefficients
        given = {"lr": lr, **self.as_dict()}
        for name, value in [*given.items(), *cast(Any, coefficients)._asdict().items()]:
            if type(value) is float and abs(value) > LARGEST[dtype]:
                cause = "" if name in given else f"lr is {lr:g}, so the step's "
                raise ValueError(f"{cause}{name} is {value:g}, which overflows {dtype}")
        return coefficients

    @classmethod
    def of(cls, *values: Any) -> Self:
        """The rule with these `SETTINGS`, in order. Cached: checks cost more than a small step."""
        try:
            rule = _cached_rule(cls, *values)  # type: ignore[arg-type]  # A class is hashable.
        except TypeError:  # A setting is unhashable, or is about to be refused again.
            rule = None
        return rule or cls(dict(zip(cls.SETTINGS, values, strict=True)))


@lru_cache(maxsize=64, typed=True)
def _cached_rule(rule_type: Any, *values: Any) -> Any:
    """None unless all are constants: a tensor, say, is hashable, yet can change."""
    leaves = chain.from_iterable(value if type(value) is tuple else (value,) for value in values)
    constant = all(leaf is None or isinstance(leaf, (float, int, str)) for leaf in leaves)
    return rule_type(dict(zip(rule_type.SETTINGS, values, strict=True))) if constant else None


class Optimizer(ArrayOptimizer):
    """Steps many arrays by one rule.

    Args:
        rule_type: The rule.
        arguments: The public constructor's: `params`, `lr`, and the settings of the rule, of
            `Guard` and of `Storage`.
    """

    _SCHEDULE = "lr"

    def __init__(self, rule_type: type[Rule], arguments: Mapping[str, Any]) -> None:
        self._rule, self._guard = rule_type(arguments), Guard(arguments)
        super().__init__(
            arguments["params"], self._rule.slots(), arguments["lr"], Storage(arguments)
        )
        self._check_rule(self._rule, self.lr)

    @property
    def lr(self) -> Schedule:
        """A number, or a function of the step, counted from 1. It may be set between steps."""
        return self._schedule

    @lr.setter
    def lr(self, lr: Schedule) -> None:
        self._schedule = checked_schedule("lr", lr)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings, the step counts and the moments, but not of the parameters."""
        with self._lock:
            return {
                "kind": self._rule.KIND,
                "settings": self._rule.as_dict(),
                "storage": self._storage.as_dict(),
                **self._shared_state(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`. As in PyTorch, its settings replace this optimizer's."""
        saved = SavedFields(state, self._rule.KIND)
        rule = type(self._rule)(saved.section("settings"))
        with self._lock, uninterrupted():
            self._check_rule(rule, saved_schedule("lr", saved, self.lr))
            self._load_shared_state(saved, rule.slots(), Storage(saved.section("storage")))
            self._rule = rule

    def __repr__(self) -> str:
        settings = {"lr": self.lr, **self._rule.as_dict(), **self._guard.as_dict()}
        settings |= self._storage.as_dict()
        listed = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        return f"{type(self).__name__}({self._params_repr()}, {listed})"

    def _apply(self, tensors: Tensors, grads: list[Any], rate: float) -> StepInfo:
        def coefficients(taken: int, dtype: np.dtype[Any]) -> Coefficients:
            return self._rule.coefficients(rate, taken + 1, dtype)

        def rounding(taken: int) -> tuple[int, int]:
            return self._storage.seed, taken + 1

        keys = self._steps_of_each
        return tensors.step(grads, self._guard, keys, coefficients, rounding=rounding)

    def _check_rule(self, rule: Rule, lr: Schedule) -> None:
        """Refuse now, not at the first step, settings that do not suit this optimizer's arrays."""
        for dtype in {arithmetic_dtype(param.dtype) for param in self._current_tensors().params}:
            rule.coefficients(0.0 if callable(lr) else lr, 1, dtype)
