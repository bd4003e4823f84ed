"""The checked arguments that every study has."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastopt import __version__, _checks
from fastopt._workers.errors import SamplingError, describe
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.samples import all_finite
from fastopt.studies.batch import Batch
from fastopt_kernels.arrays import Array

Estimators = Mapping[str, Callable[..., Any]]
Reference = Callable[[Any], Any] | str | None

ESTIMATOR_LABEL = "estimator {!r}"
_NUDGE = 1e-3


class StudyPlan:
    """What is to be compared, and with what. The arguments are those of `measure`.

    Attributes:
        exact: The function that gives the exact gradient, if that is the reference.
        reference: The name of the estimator that is the reference, if one is.
    """

    def __init__(
        self,
        estimators: Estimators,
        layout: Layout,
        *,
        reference: Reference,
        baseline: str | None,
        batched: bool,
        label: str | None,
    ) -> None:
        self.estimators = _checked_estimators(estimators)
        self.names = tuple(self.estimators)
        self.layout = layout
        self.batched = _checks.flag("batched", batched)
        self.baseline = self.names[0] if baseline is None else self.name("baseline", baseline)
        self.exact = reference if callable(reference) else None
        self.reference = self.name("reference", reference) if isinstance(reference, str) else None
        if reference is not None and self.exact is None and self.reference is None:
            raise TypeError(
                "reference must be a function of x that gives the exact gradient, or an "
                f"estimator's name; got {type(reference).__name__}"
            )
        if not (label is None or isinstance(label, str)):
            raise TypeError(f"label must be a string, got {type(label).__name__}")
        self.label = label

    def with_layout(self, layout: Layout) -> StudyPlan:
        other = copy.copy(self)
        other.layout = layout
        return other

    def name(self, argument: str, value: str) -> str:
        """An argument that must name one of the estimators."""
        return _checks.choice(argument, value, self.names)

    def settings(self, seed: int, **particular: Any) -> dict[str, Any]:
        """Flat, plain values for reports and checkpoints."""
        kind = "exact" if self.exact else None if self.reference is None else "estimator"
        return {
            "label": self.label,
            "seed": seed,
            **particular,
            "batched": self.batched,
            "baseline": self.baseline,
            "reference_kind": kind,
            "reference": self.reference,
            "dtype": str(self.layout.dtype),
            "fastopt": __version__,
        }

    def binding(self, x: Array | None) -> dict[str, Any]:
        """What, beside the settings, a checkpoint must have been made with."""
        start = {} if x is None else {"x": x.reshape(self.layout.shape)}
        return {"estimators": self.names, "leaves": self.layout.saved_leaves, **start}

    def exact_gradient(self, x: Array) -> Array | None:
        """The reference at a flat point, flat and in float64, if it is exact."""
        if self.exact is None:
            return None
        value = self.evaluate("reference", self.exact, x)
        gradient = self.layout.xp.empty(x.size)
        self.layout.fill(gradient, "the result of reference", value)
        if not all_finite(gradient):
            raise ValueError("the result of reference holds NaN or infinity; it must be finite")
        return gradient

    def term_size(self, x: Array, here: Array | None = None) -> float:
        """How large the terms are that cancel in the exact gradient at x, or 0 if it cannot say.

        Changing each component of x by a small share changes the terms by about that share.

        Args:
            here: The exact gradient at x, if it is at hand.
        """
        if self.exact is None:
            return 0.0
        factors = (1 - _NUDGE * np.random.default_rng(0).random(x.size)).astype(x.dtype)
        try:
            change: Array = self.exact_gradient(x * self.layout.xp.asarray(factors))
            change -= self.exact_gradient(x) if here is None else here
        except (SamplingError, ValueError):  # It need not be defined off the study's own points.
            return 0.0
        return max(float(change.max()), -float(change.min())) / _NUDGE

    def reference_for(self, name: str, batches: Mapping[str, Batch]) -> Batch | None:
        """The samples that an estimator's bias is measured from, if the reference is another."""
        return None if self.reference in (None, name) else batches[str(self.reference)]

    def evaluate(self, name: str, function: Callable[[Any], Any], x: Array) -> Any:
        """Call one of the user's functions of x, on a copy."""
        try:
            return function(self.layout.export(x))
        except Exception as error:
            raise SamplingError(f"{name}(x) raised {describe(error)}") from error


def _checked_estimators(estimators: Estimators) -> dict[str, Callable[..., Any]]:
    if not isinstance(estimators, Mapping):
        raise TypeError(
            f"estimators must be a dict of functions by name, got {type(estimators).__name__}"
        )
    if not estimators:
        raise ValueError("estimators is empty; it must hold at least one function")
    for name, grad in estimators.items():
        if not isinstance(name, str):
            raise TypeError(f"estimators has the key {name!r}; names must be strings")
        if not name:
            raise ValueError("estimators has an empty name; each must have some text")
        _checks.function(f"estimators[{name!r}]", grad)
    return dict(estimators)
