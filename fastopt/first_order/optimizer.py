"""The optimizer class that serves every element-wise rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from fastopt import _checks
from fastopt._atomic import uninterrupted
from fastopt._state.fields import SavedFields
from fastopt.first_order.parameters import Parameters
from fastopt.first_order.rule import Rule
from fastopt.first_order.tensors import Guard, StepInfo

Schedule: TypeAlias = float | Callable[[int], float]


def checked_schedule(name: str, schedule: Schedule) -> Schedule:
    return schedule if callable(schedule) else _checks.number(name, schedule, at_least=0)


def value_at(name: str, schedule: Schedule, step: int) -> float:
    if callable(schedule):
        return _checks.number(f"{name}({step})", schedule(step), at_least=0)
    return schedule


def saved_schedule(name: str, saved: SavedFields, current: Schedule) -> Schedule:
    """The schedule after loading. A function is saved as None, so the caller must give it again."""
    if callable(current):
        return current
    if saved[name] is None:
        raise ValueError(f"this state was saved with a function for {name}; pass that {name} again")
    return saved.number(name, at_least=0)


class Optimizer:
    """Steps an array, or a sequence or dict of arrays, in place by one rule.

    Args:
        rule_type: The rule.
        arguments: The public constructor's: `params`, `lr`, the rule's settings and the guard's.
    """

    def __init__(self, rule_type: type[Rule], arguments: Mapping[str, Any]) -> None:
        self._rule, self._guard = rule_type(arguments), Guard(arguments)
        self.lr = arguments["lr"]
        self._params = Parameters(arguments["params"], self._rule.slots())
        self._check_rule(self._rule, self._lr)

    @property
    def lr(self) -> Schedule:
        """A number, or a function of the step, counted from 1. It may be set between steps."""
        return self._lr

    @lr.setter
    def lr(self, lr: Schedule) -> None:
        self._lr = checked_schedule("lr", lr)

    @property
    def steps(self) -> int:
        """How many steps have been applied."""
        return self._params.steps

    def step(self, grads: Any) -> StepInfo:
        """Move the parameters in place. The gradients are only read, even when they are clipped.

        Args:
            grads: Mirrors `params`. A None passes that parameter over, and its step count too.

        Raises:
            ValueError: With `max_grad_norm` but not `skip_nonfinite`, the norm is not finite.
        """
        with self._params.lock:
            grads = self._params.match(grads)
            if all(grad is None for grad in grads):
                return StepInfo(False, None)
            with self._params.tensors().reading(grads) as pending:
                info, grad_scale = self._guard.inspect(pending)
                if info.applied:
                    lr = value_at("lr", self._lr, self.steps + 1)
                    with uninterrupted():
                        pending.apply(
                            self._params.steps_of_each,
                            lambda taken, dtype: self._rule.coefficients(lr, taken + 1, dtype),
                            grad_scale,
                        )
                        self._params.count_step(grads)
            return info

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings, the step counts and the moments, but not of the parameters."""
        with self._params.lock:
            return {
                "kind": self._rule.KIND,
                "lr": None if callable(self._lr) else self._lr,
                "settings": self._rule.as_dict(),
                "guard": self._guard.as_dict(),
                **self._params.state_dict(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`. As in PyTorch, its settings replace this optimizer's."""
        saved = SavedFields(state, self._rule.KIND)
        rule, guard = type(self._rule)(saved.section("settings")), Guard(saved.section("guard"))
        lr = saved_schedule("lr", saved, self._lr)
        with self._params.lock, uninterrupted():
            self._check_rule(rule, lr)
            self._params.load(saved, rule.slots())
            self._rule, self._guard, self._lr = rule, guard, lr

    def __repr__(self) -> str:
        settings = {"lr": self._lr, **self._rule.as_dict(), **self._guard.as_dict()}
        listed = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        return f"{type(self).__name__}({self._params!r}, {listed})"

    def _check_rule(self, rule: Rule, lr: Schedule) -> None:
        """Refuse now, not at the first step, settings that do not suit this optimizer's arrays."""
        for dtype in {param.dtype for param in self._params.tensors().params}:
            rule.coefficients(0.0 if callable(lr) else lr, 1, dtype)
