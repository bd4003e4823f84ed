"""YellowFin's scalar arithmetic: from measurements of the gradient to a learning rate and momentum.

Zhang and Mitliagkas, "YellowFin and the Art of Momentum Tuning" (2017). All of it is float64.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from fastopt import _checks
from fastopt._state.fields import SavedFields
from fastopt.first_order.clipping import clip_factor

Preset: TypeAlias = Literal["current", "classic"]


class Settings(NamedTuple):
    """The defaults are the "current" preset."""

    lr0: float = 1e-4
    mu0: float = 0.0
    beta: float = 0.999
    window: int = 20
    zero_debias: bool = True
    log_smooth: bool = True
    smooth_lr_mu: bool = False
    ramp: bool = True
    adaptive_clip: bool = True
    clip: float | None = None
    sparsity_debias: bool = False
    eps: float = 1e-6

    @staticmethod
    def of(preset: Preset, arguments: Mapping[str, Any]) -> Settings:
        """A preset, changed by the options among a constructor's arguments that are not None."""
        base = _PRESETS[_checks.choice("preset", preset, _PRESETS)]
        given = {name: arguments[name] for name in base._fields if arguments[name] is not None}
        return base._replace(**given).checked()

    def checked(self) -> Settings:
        flags = [name for name, default in self._field_defaults.items() if type(default) is bool]
        return Settings(
            lr0=_checks.number("lr0", self.lr0, at_least=0),
            mu0=_checks.number("mu0", self.mu0, at_least=0, below=1),
            beta=_checks.number("beta", self.beta, at_least=0, below=1),
            window=_checks.count("window", self.window),
            clip=None if self.clip is None else _checks.number("clip", self.clip, above=0),
            eps=_checks.number("eps", self.eps, at_least=0),
            **{name: _checks.flag(name, getattr(self, name)) for name in flags},
        )


_PRESETS: dict[Preset, Settings] = {
    "current": Settings(),
    "classic": Settings(
        lr0=0.1, log_smooth=False, smooth_lr_mu=True, ramp=False, adaptive_clip=False, eps=0.0
    ),
}


class Measurement(NamedTuple):
    """One pass over the gradient g and its running average b."""

    norm: float  # ‖g‖
    product: float  # g·b
    average_square: float  # b·b
    density: float  # The share of g that is not zero.


class Accumulators(NamedTuple):
    """Exponential averages, before any debiasing."""

    density: float = 0.0
    lowest: float = 0.0
    highest: float = 0.0
    square: float = 0.0
    norm: float = 0.0
    distance: float = 0.0


class Tuning(NamedTuple):
    """All that the tuner knows after `steps` gradients that were not zero."""

    lr: float
    momentum: float
    steps: int = 0
    h_min: float = math.nan
    h_max: float = math.nan
    variance: float = math.nan
    distance: float = math.nan
    recent: tuple[float, ...] = ()  # The window of curvatures.
    accumulators: Accumulators = Accumulators()

    def state_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "accumulators": self.accumulators._asdict()}

    @staticmethod
    def loaded(saved: SavedFields) -> Tuning:
        steps, sums = saved.count("steps"), saved.section("accumulators")
        estimates = ("h_min", "h_max", "variance", "distance") if steps else ()
        return Tuning(
            lr=saved.number("lr", at_least=0),
            momentum=saved.number("momentum", at_least=0, at_most=1),
            steps=steps,
            recent=tuple(_checks.number(f"{saved.name}['recent']", h) for h in saved["recent"]),
            accumulators=Accumulators(*map(sums.number, Accumulators._fields)),
            **{name: saved.number(name, at_least=0) for name in estimates},
        )


class Verdict(NamedTuple):
    """What the tuner makes of one gradient."""

    tuning: Tuning
    grad_scale: float = 1.0  # The clipping that comes before the statistics.
    step_scale: float = 1.0  # The further clipping, for the step alone.
    average_gain: float = 0.0


def tune(settings: Settings, old: Tuning, measured: Measurement) -> Verdict:
    """Take in one finite gradient. A zero gradient says nothing about curvature, and is ignored.

    Raises:
        ValueError: The gradient is so large, or so small, that the statistics leave float64.
    """
    adaptive = settings.adaptive_clip and old.steps > 0
    typical_norm = math.sqrt(old.h_max) if adaptive else math.inf
    scale = clip_factor(measured.norm, min(settings.clip or math.inf, 10 * typical_norm))
    norm = scale * measured.norm
    if norm * norm == 0:
        return Verdict(old, scale)
    try:
        new = _estimate(settings, old, measured, scale)
        new = _choose_lr_and_momentum(settings, new) if old.steps else new
        in_range = all(map(math.isfinite, (*new[:7], *new.accumulators)))
    except (OverflowError, ZeroDivisionError):
        in_range = False
    if not in_range:
        raise _checks.NonFiniteError(
            f"the gradients' norm is {measured.norm:g}, which takes YellowFin's statistics out of "
            "float64's range. Nothing was changed. Rescale the loss, or set clip or eps."
        )
    return Verdict(new, scale, clip_factor(norm, typical_norm), 1 - settings.beta)


def _estimate(settings: Settings, old: Tuning, measured: Measurement, scale: float) -> Tuning:
    """Update the curvature range, the gradient's variance and the distance to the optimum."""
    beta, eps, steps = settings.beta, settings.eps, old.steps + 1
    gain = 1 - beta
    debias = 1 - beta**steps if settings.zero_debias else 1.0
    norm = scale * measured.norm
    recent = (*old.recent, norm**2 + eps)[-settings.window :]
    extremes = (min(recent), max(recent))
    if settings.log_smooth:
        extremes = (math.log(extremes[0] + eps), math.log(extremes[1] + eps))

    values = (measured.density, *extremes, norm**2, norm)
    sums = [beta * b + gain * value for b, value in zip(old.accumulators[:5], values, strict=True)]
    density, lowest, highest, mean_square, mean_norm = (b / debias for b in sums)
    distance_sum = beta * old.accumulators.distance + gain * mean_norm / (mean_square + eps)
    if settings.log_smooth:
        lowest, highest = math.exp(lowest), math.exp(highest)

    # ‖βb + (1 − β)g‖², expanded so that b need not be written until the step is certain.
    square_of_mean = (
        beta**2 * measured.average_square
        + 2 * beta * gain * scale * measured.product
        + (gain * norm) ** 2
    ) / debias**2
    if not math.isfinite(square_of_mean):
        raise OverflowError
    kappa = density if settings.sparsity_debias else 1.0
    return old._replace(
        steps=steps,
        h_min=kappa * lowest,
        h_max=kappa * highest,
        variance=kappa * max(eps, mean_square - square_of_mean),
        distance=distance_sum
        / debias
        / (math.sqrt(kappa) + eps if settings.sparsity_debias else 1),
        recent=recent,
        accumulators=Accumulators._make([*sums, distance_sum]),
    )


def _choose_lr_and_momentum(settings: Settings, tuning: Tuning) -> Tuning:
    lr, momentum = single_step(
        tuning.distance, tuning.variance, tuning.h_min, tuning.h_max, settings.eps
    )
    if settings.ramp:
        lr *= min(1, tuning.steps / (10 * settings.window))
    if settings.smooth_lr_mu:
        lr = settings.beta * tuning.lr + (1 - settings.beta) * lr
        momentum = settings.beta * tuning.momentum + (1 - settings.beta) * momentum
    return tuning._replace(lr=lr, momentum=momentum)


def single_step(
    distance: float, variance: float, h_min: float, h_max: float, eps: float
) -> tuple[float, float]:
    """The lr and momentum that minimise the expected squared distance after one more step."""
    h_min, h_max, variance = h_min + eps, h_max + eps, variance + eps
    pull = (distance + eps) * h_min
    root = _cubic_root(pull * pull / (2 * variance) if variance else math.inf)
    spread = math.sqrt(max(h_max / h_min, 1 + eps))
    root_momentum = max(root, (spread - 1) / (spread + 1))
    return (1 - root_momentum) ** 2 / h_min, root_momentum**2


def _cubic_root(p: float) -> float:
    """The r in [0, 1] with p r = (1 − r)³. Cardano's formula cancels when p is large."""
    if p > 1e100 or p < 1e-100:
        return 1 / max(p, 1)
    u = 2 * math.sqrt(p / 3) * math.sinh(math.asinh(1.5 * math.sqrt(3 / p)) / 3)
    return min(u**3 / p, 1.0)
