"""What an update rule is, and how one steps a single array or many."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from itertools import chain
from typing import Any, ClassVar, Self, cast

import numpy as np

from fastopt import _checks
from fastopt._atomic import uninterrupted
from fastopt._backend import backend_for
from fastopt._intake import (
    Call,
    are_plain,
    are_plain_on_device,
    as_plain_bfloat16,
    suits_dense_kernel,
)
from fastopt._state.fields import SavedFields
from fastopt.first_order.guard import Guard, StepInfo
from fastopt.first_order.optimizer import ArrayOptimizer, Schedule, checked_schedule, saved_schedule
from fastopt.first_order.settings import CheckedSettings
from fastopt.first_order.storage import Slot, Storage, any_16_bit, checked_seed, refuse_float16
from fastopt.first_order.tensors import Tensors, share_dense_layout
from fastopt_kernels.arrays import LARGEST, Array
from fastopt_kernels.dtypes import FLOAT32, arithmetic_dtype, dtype_name
from fastopt_kernels.interface.first_order import FIRST_ORDER, Coefficients
from fastopt_kernels.noise import step_key, tensor_keys

__all__ = ["Coefficients", "Optimizer", "Rule", "Schedule", "Slot", "step_array"]

_MODERATE = 1e9  # No product or bias correction of smaller settings overflows float32.
_LATER_STEP = 2  # Stands for a step whose number was not given. Only the first can be special.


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


def step_array(
    rule: Rule,
    lr: float,
    step: int | None,
    grad: Any,
    written: list[Any],
    names: Sequence[str],
    seed: int,
) -> None:
    """Check one tensor's arrays and step them. `names` are those of the written arguments."""
    number = _LATER_STEP if step is None else step
    if not (type(lr) is float and type(number) is int and 0 <= lr < math.inf and number > 0):
        lr, number = _checks.number("lr", lr, at_least=0), _checks.count("step", number)
    if type(seed) is not int or seed:
        seed = checked_seed("seed", seed)
    if are_plain(grad, written) and backend_for(on_device=False) == "cpu":
        FIRST_ORDER.on("cpu").step(rule.coefficients(lr, number, grad.dtype), grad, written)
        return
    if are_plain_on_device([grad, *written]) and backend_for(on_device=True) == "cuda":
        FIRST_ORDER.on("cuda").step(rule.coefficients(lr, number, grad.dtype), grad, written)
        return
    if (views := as_plain_bfloat16(grad, written)) and backend_for(on_device=False) == "cpu":
        keys = _rounding_keys(rule, step, seed, dict(zip(names, views[1:], strict=False)))
        coefficients, columns = rule.coefficients(lr, number, FLOAT32), [[v] for v in views]
        FIRST_ORDER.on("cpu").step_many([coefficients], [0], columns[0], columns[1:], 1.0, keys)
        return
    with Call(**{names[0]: written[0]}) as call:
        arrays: list[Array] = []
        for name, value in zip(names, written, strict=False):
            arrays.append(call.written(name, value, arrays[0] if arrays else None, narrow=True))
        param = arrays[0]
        grad = call.read("grad", grad, param, any_layout=call.would_tile(param), narrow=True)
        coefficients = rule.coefficients(lr, number, arithmetic_dtype(param.dtype))
        plain = are_plain(grad, arrays)  # As the views of PyTorch's tensors usually are.
        if not plain or grad.flags.owndata:  # If it is a copy, the original may still overlap.
            call.refuse_overlaps()
        keys = None
        if not plain and any_16_bit(arrays):
            keys = _rounding_keys(rule, step, seed, dict(zip(names, arrays, strict=False)))
        kernels = FIRST_ORDER.on(backend := call.backend)
        dense = plain or (share_dense_layout(param, arrays[1:]) and suits_dense_kernel(grad, param))
        # One kernel cannot be interrupted, but the others write one array after another.
        with nullcontext() if dense and backend != "generic" else uninterrupted():
            if not dense:
                key = 0 if keys is None else int(keys[0])
                kernels.step_strided(coefficients, grad, arrays, 1.0, key)
            elif keys is None and grad.itemsize > 2:
                kernels.step(coefficients, grad, arrays)
            else:
                kernels.step_many([coefficients], [0], [grad], [[a] for a in arrays], 1.0, keys)


def _rounding_keys(rule: Rule, step: int | None, seed: int, written: dict[str, Array]) -> Array:
    """The one tensor's `tensor_keys`, or a refusal of what cannot go with 16-bit arrays."""
    if step is None:
        raise ValueError("16-bit arrays need step, which keys their rounding; got None")
    for slot, name in zip(reversed(rule.slots()), reversed(written), strict=False):
        if slot.cancels and written[name].itemsize == 2:
            raise TypeError(
                f"{name} has dtype {dtype_name(written[name].dtype)}, which is too coarse for the "
                "variance that comes from it; it must be float32"
            )
        if slot.sums_squares:
            refuse_float16(name, written[name])
    return tensor_keys([step_key(seed, int(step))], [0], [0])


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
