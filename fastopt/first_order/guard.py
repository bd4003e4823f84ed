"""Whether a step goes ahead, and how far its gradients are clipped."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, NamedTuple, TypeAlias

from fastopt._checks import NonFiniteError
from fastopt.first_order.clipping import clip_factor, joint_norm
from fastopt.first_order.settings import FLAG, POSITIVE, CheckedSettings, optional

Indices: TypeAlias = Sequence[int] | None
"""Some of an optimizer's tensors, or None for all."""

Gather: TypeAlias = Callable[[Callable[[Indices], Sequence[float]]], Sequence[Sequence[float]]]
"""Measures each part of a model that is spread over processes, and gives all the same rows."""

# A smaller gradient is lost in rounding beside float32's largest number, with room for a gain of
# 100, so it cannot make a finite momentum infinite.
MAY_OVERFLOW_FROM = 1e29


def in_one_process(measure: Callable[[Indices], Sequence[float]]) -> list[Sequence[float]]:
    """The `Gather` of a model that is not spread."""
    return [measure(None)]


class StepInfo(NamedTuple):
    """What an optimizer's step did.

    Attributes:
        applied: False if the step changed nothing: a gradient was not finite, or would have
            overflowed the momentum, or all were None.
        grad_norm: The gradients' global norm before clipping, or None if it was not needed.
    """

    applied: bool
    grad_norm: float | None


UNGUARDED_STEP = StepInfo(True, None)


class Guard(CheckedSettings):
    """What to do about a large or non-finite gradient."""

    SETTINGS: ClassVar = {
        "max_grad_norm": optional(partial(POSITIVE, finite=False)),
        "skip_nonfinite": FLAG,
    }

    def __new__(cls, *fields: object) -> Guard:
        """Optimizers that the first release pickled hold their guard as a tuple of two fields."""
        guard = super().__new__(cls)
        if len(fields) == len(cls.SETTINGS):
            cls.__init__(guard, dict(zip(cls.SETTINGS, fields, strict=True)))
        return guard

    @property
    def needs_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skip_nonfinite

    def review(
        self,
        norm_of: Callable[[Indices], float],
        overflows: Callable[[float, Indices], bool],
        grad_scale: float,
        gather: Gather,
    ) -> tuple[StepInfo, float]:
        """What becomes of a step that `needs_norm`, and what its gradients are then multiplied by.

        Args:
            norm_of: Gives the norm of some tensors' gradients.
            overflows: Tells if their step would overflow, with the gradients at some scale.
            grad_scale: What the gradients are multiplied by before any clipping.
            gather: Puts the processes' answers together.
        """
        norm = grad_scale * joint_norm([part for (part,) in gather(lambda some: [norm_of(some)])])
        factor = clip_factor(norm, self.max_grad_norm or math.inf)
        applied = self.admits_norm(norm) and self.admits_update(
            factor * norm, partial(overflows, factor * grad_scale), gather
        )
        return StepInfo(applied, norm), factor * grad_scale

    def admits_norm(self, norm: float) -> bool:
        """Whether the gradients are finite. If not, the step is skipped, or else an error."""
        if not math.isfinite(norm):
            self._raise_unless_skipping(f"the gradients' norm is {norm}; it must be finite")
        return math.isfinite(norm)

    def admits_update(
        self, clipped_norm: float, overflows: Callable[[Indices], bool], gather: Gather
    ) -> bool:
        """Likewise, whether the step's results are. Only huge gradients need the slow trial."""
        if clipped_norm < MAY_OVERFLOW_FROM:
            return True
        fits = not any(found for (found,) in gather(lambda some: [overflows(some)]))
        if not fits:
            self._raise_unless_skipping(
                f"gradients of norm {clipped_norm:g} would overflow a momentum or a parameter"
            )
        return fits

    def _raise_unless_skipping(self, cause: str) -> None:
        if not self.skip_nonfinite:
            raise NonFiniteError(
                f"{cause}. Nothing was changed. Pass skip_nonfinite=True to skip such steps."
            )
