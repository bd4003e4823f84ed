"""The checked settings of the sampling loop."""

from collections.abc import Mapping
from typing import Any, Literal

from fastopt import _checks
from fastopt.first_order.adam import plain_adam
from fastopt.first_order.optimizer import Schedule
from fastopt.stochastic.layout import Layout

TrajectoryEvery = int | Literal["auto"] | None

_TRAJECTORY_BYTES = 1 << 27  # What "auto" may keep.


class AdamSettings:
    """What, beside the function, the start and the seed, decides a run's result.

    Args:
        given: The keywords of `stochastic_adam`, by name.

    Attributes:
        rule: Adam's hyper-parameters.
        n_variance_samples: Never None.
        n_draws: How many samples each step needs in all.
        cuts: Where a step's calls begin and end, if they are batched; otherwise only its two ends.
    """

    def __init__(self, layout: Layout, given: Mapping[str, Any]) -> None:
        self.layout = layout
        lr, measured, every = given["lr"], given["n_variance_samples"], given["trajectory_every"]
        self.lr: Schedule = lr if callable(lr) else _checks.number("lr", lr, at_least=0)
        self.rule = plain_adam(given["betas"], given["eps"], given["eps_mode"], given["maximize"])
        self.n_samples = _checks.count("n_samples", given["n_samples"])
        self.n_variance_samples = _checks.count(
            "n_variance_samples", self.n_samples if measured is None else measured
        )
        self.n_draws = max(self.n_samples, self.n_variance_samples)
        self.batched = _checks.flag("batched", given["batched"])
        self.batch_size = checked_batch_size(given["batch_size"], self.batched)
        self.cuts = self._cuts()
        self.keep_samples = _checks.flag("keep_samples", given["keep_samples"])
        self._most_points: int | None = None
        if isinstance(every, str):
            _checks.choice("trajectory_every", every, ("auto",))
            self._most_points = max(1, _TRAJECTORY_BYTES // (layout.size * layout.dtype.itemsize))
            every = 1
        self._every = None if every is None else _checks.count("trajectory_every", every)

    def kept_steps(self, step: int) -> range:
        """The steps so far whose points are kept. "auto" doubles their spacing until they fit."""
        if self._every is None:
            return range(1)
        if self._most_points is None:
            return range(0, step + 1, self._every)
        return range(0, step + 1, 1 << (step // self._most_points).bit_length())

    def lr_at(self, step: int) -> float:
        if callable(self.lr):
            return _checks.number(f"lr({step})", self.lr(step), at_least=0)
        return self.lr

    def as_dict(self) -> dict[str, Any]:
        """Plain values, by keyword, for a checkpoint or a report."""
        return {
            "lr": "a function of the step" if callable(self.lr) else self.lr,
            "betas": self.rule.betas,
            "eps": self.rule.eps,
            "eps_mode": self.rule.eps_mode,
            "maximize": self.rule.maximize,
            "n_samples": self.n_samples,
            "n_variance_samples": self.n_variance_samples,
            "trajectory_every": self._every,
            "keep_samples": self.keep_samples,
            "batch_size": self.batch_size,
        }

    def _cuts(self) -> tuple[int, ...]:
        driving, count, rows = self.n_samples, self.n_draws, self.batch_size
        if rows is not None:
            if driving % rows or count % rows:
                raise ValueError(
                    f"batch_size is {rows}; it must divide the {driving} samples that drive a step "
                    f"and the {count} that are drawn for it"
                )
            return tuple(range(0, count + 1, rows))
        # The driving rows get a call of their own, so the path does not depend on the others.
        return (0, driving, count) if self.batched and count > driving else (0, count)


def checked_batch_size(batch_size: int | None, batched: bool) -> int | None:
    if batch_size is not None and not batched:
        raise ValueError(f"batch_size is {batch_size!r}, but batched is False; it must be True")
    return None if batch_size is None else _checks.count("batch_size", batch_size)
