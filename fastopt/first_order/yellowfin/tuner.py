"""YellowFin's scalar arithmetic: from measurements of the gradient to a learning rate and momentum.

Zhang and Mitliagkas, "YellowFin and the Art of Momentum Tuning" (2017). All of it is float64.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from fastopt import _checks
from fastopt._state.fields import SavedFields
from fastopt.first_order.clipping import clip_factor
from fastopt.first_order.settings import (
    DECAY,
    FLAG,
    NOT_NEGATIVE,
    POSITIVE,
    CheckedSettings,
    optional,
)
from fastopt.first_order.yellowfin.measurement import Measurement

Preset: TypeAlias = Literal["current", "classic"]

_SHARED = {"mu0": 0.0, "beta": 0.999, "window": 20, "zero_debias": True, "sparsity_debias": False}
_CLASSIC = {"log_smooth": False, "ramp": False, "adaptive_clip": False, "smooth_lr_mu": True}
_CURRENT = {"log_smooth": True, "ramp": True, "adaptive_clip": True, "smooth_lr_mu": False}
_PRESETS: dict[Preset, dict[str, Any]] = {
    "current": {"lr0": 1e-4, "eps": 1e-6, **_CURRENT, **_SHARED},
    "classic": {"lr0": 0.1, "eps": 0.0, **_CLASSIC, **_SHARED},
}

# The saved keys of a `Tuning`.
_ESTIMATES = ("h_min", "h_max", "variance", "distance")
_ACCUMULATORS = ("density", "lowest", "highest", "square", "norm", "distance")


class TunerSettings(CheckedSettings):
    SETTINGS: ClassVar = {
        "lr0": NOT_NEGATIVE,
        "mu0": DECAY,
        "beta": DECAY,
        "window": _checks.count,
        "zero_debias": FLAG,
        "log_smooth": FLAG,
        "smooth_lr_mu": FLAG,
        "ramp": FLAG,
        "adaptive_clip": FLAG,
        "clip": optional(POSITIVE),
        "sparsity_debias": FLAG,
        "eps": NOT_NEGATIVE,
    }

    @staticmethod
    def from_preset(arguments: Mapping[str, Any]) -> TunerSettings:
        """A constructor's arguments, with its preset's value for each that is None."""
        preset = _PRESETS[_checks.choice("preset", arguments["preset"], _PRESETS)]
        unset = {key: value for key, value in preset.items() if arguments[key] is None}
        return TunerSettings({**arguments, **unset})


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
        keys = ("lr", "momentum", "steps", *_ESTIMATES, "recent")
        sums = {key: getattr(self.accumulators, key) for key in _ACCUMULATORS}
        return {**{key: getattr(self, key) for key in keys}, "accumulators": sums}

    @staticmethod
    def loaded(saved: SavedFields) -> Tuning:
        steps, sums = saved.count("steps"), saved.section("accumulators")
        return Tuning(
            lr=saved.number("lr", at_least=0),
            momentum=saved.number("momentum", at_least=0, at_most=1),
            steps=steps,
            recent=tuple(_checks.number(f"{saved.name}['recent']", h) for h in saved["recent"]),
            accumulators=Accumulators(**{key: sums.number(key) for key in _ACCUMULATORS}),
            **{key: saved.number(key, at_least=0) for key in _ESTIMATES if steps},
        )


class TunedStep(NamedTuple):
    """What the tuner makes of one gradient."""

    tuning: Tuning
    grad_scale: float = 1.0  # The clipping that comes before the statistics.
    step_scale: float = 1.0  # The further clipping, for the step alone.
    average_gain: float = 0.0


def tune(settings: TunerSettings, old: Tuning, measured: Measurement) -> TunedStep:
    """Take in one finite gradient. A zero gradient says nothing about curvature, and is ignored.

    Raises:
        ValueError: The gradient is so large, or so small, that the statistics leave float64.
    """
    adaptive = settings.adaptive_clip and old.steps > 0
    typical_norm = math.sqrt(old.h_max) if adaptive else math.inf
    scale = clip_factor(measured.norm, min(settings.clip or math.inf, 10 * typical_norm))
    norm = scale * measured.norm
    if norm * norm == 0:
        return TunedStep(old, scale)
    try:
        new = _estimate(settings, old, measured, scale)
        new = _choose_lr_and_momentum(settings, new) if old.steps else new
        numbers = (new.lr, new.momentum, new.h_min, new.h_max, new.variance, new.distance)
        in_range = all(map(math.isfinite, (*numbers, *new.accumulators)))
    except (OverflowError, ZeroDivisionError):
        in_range = False
    if not in_range:
        raise _checks.NonFiniteError(
            f"the gradients' norm is {measured.norm:g}, which takes YellowFin's statistics out of "
            "float64's range. Nothing was changed. Rescale the loss, or set clip or eps."
        )
    return TunedStep(new, scale, clip_factor(norm, typical_norm), 1 - settings.beta)


def _estimate(settings: TunerSettings, old: Tuning, measured: Measurement, scale: float) -> Tuning:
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
    root_kappa = math.sqrt(kappa) + eps if settings.sparsity_debias else 1.0
    return old._replace(
        steps=steps,
        h_min=kappa * lowest,
        h_max=kappa * highest,
        variance=kappa * max(eps, mean_square - square_of_mean),
        distance=distance_sum / debias / root_kappa,
        recent=recent,
        accumulators=Accumulators._make([*sums, distance_sum]),
    )


def _choose_lr_and_momentum(settings: TunerSettings, tuning: Tuning) -> Tuning:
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
