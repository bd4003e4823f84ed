"""A strong-Wolfe line search. It sees numbers only: the value φ(t) and slope φ'(t) along a line.

A step t is acceptable if φ(t) <= φ(0) + c1 t φ'(0) and |φ'(t)| <= c2 |φ'(0)|. The search keeps a
`short` step, which meets the first condition and still descends steeply, and a `long` one, which
breaks it or ascends. An acceptable step lies between any two such. Trials are placed by the
interpolants of Moré and Thuente (1994).

Near a minimum, values stop changing long before slopes do. A value within rounding error of φ(0)
therefore counts as a decrease and the slope alone decides, after Hager and Zhang (2005).

In a box the line bends wherever a variable meets a bound, and its slope jumps there, so no step
may be flat enough. From the first bend on, a step only needs to decrease and not be too short.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

_SHRINKAGE = 0.66  # Bisect unless two trials cut the bracket to this share of its width.
_MARGIN = 1e-6  # The share of the bracket, at each end, in which no trial is placed.
_TIMID = 0.01  # A trial within this share of the bracket should not have been too short.


class Wolfe(NamedTuple):
    """What a search asks of a step.

    Attributes:
        decrease: c1.
        curvature: c2.
        max_trials: After so many, settle for the lowest trial that gave a sufficient decrease.
    """

    decrease: float = 1e-4
    curvature: float = 0.9
    max_trials: int = 20


class Chord(NamedTuple):
    """The change in value from the origin straight to a trial, by the gradient at either end."""

    by_origin: float
    by_trial: float


class TrialStep(NamedTuple):
    """The value and the slope at one step along the line, and the chord if the line has bent."""

    step: float
    value: float
    slope: float
    chord: Chord | None = None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value) and math.isfinite(self.slope)


class Failure(Enum):
    """Why a search found no step."""

    NO_DECREASE = auto()
    NON_FINITE = auto()


def strong_wolfe(
    evaluate: Callable[[float], TrialStep],
    start: TrialStep,
    step: float,
    wolfe: Wolfe,
    *,
    noise: float,
    bend: float = math.inf,
) -> TrialStep | Failure:
    """Search forwards from `start`, whose step is 0 and whose slope is negative.

    Args:
        evaluate: Gives the trial at a step. It may be infinite or NaN: the search then backs off.
        start: The origin of the line.
        step: The first step to try.
        wolfe: The conditions.
        noise: The largest difference of two values that may be mere rounding error.
        bend: The step at which the line first bends.

    Returns:
        The accepted trial, which is always the last one evaluated, or why there is none.
    """
    short = best = trial = start
    long: TrialStep | None = None
    widths, share = (math.inf, math.inf), 1.0
    for count in range(wolfe.max_trials):
        trial = evaluate(step)
        decreases = _decreases(start, trial, wolfe)
        low_enough = decreases or (trial.is_finite and abs(trial.value - start.value) <= noise)
        if low_enough and abs(trial.slope) <= -wolfe.curvature * start.slope:
            return trial
        if low_enough and trial.chord and (decreases or sum(trial.chord) < 0):
            backed_off_to_bend = step == bend and long is not None
            if backed_off_to_bend or trial.slope >= wolfe.curvature * start.slope:
                return trial
        if decreases and trial.value < best.value:
            best = trial
        previous = short
        if low_enough and trial.slope < 0:
            short = trial
        else:
            long = trial

        # Ever bolder strides find the scale of a line that is wrong by many orders of magnitude.
        boldness = 2.0 ** min(count, 50)
        if long is None:
            step = _extrapolate(previous, short, noise, reach=4 * boldness)
            continue
        width = long.step - short.step
        shrinking = width <= _SHRINKAGE * widths[0]
        # A huge value at `long` draws trials to `short`. Once that has misled, halve the exponent.
        least = math.sqrt(share) if short is trial and share < _TIMID else 0.0
        share = _interpolate(short, long, noise) if long.is_finite and shrinking else 0.5
        share = max(share, least)
        if short is start:
            share = min(share, (2 if long.is_finite else 0.25) / boldness)
        widths = (widths[1], width)
        step = short.step + share * width
        if step < bend < long.step:
            step = bend  # Stopping short of it every time, a variable would never reach its bound.
        if not short.step < step < long.step:
            break

    if best is not start:
        trial = trial if trial is best else evaluate(best.step)
        if _decreases(start, trial, wolfe):
            return trial
    return Failure.NO_DECREASE if long is None or long.is_finite else Failure.NON_FINITE


def _decreases(start: TrialStep, trial: TrialStep, wolfe: Wolfe) -> bool:
    change = trial.value - start.value
    foreseen = trial.chord.by_origin if trial.chord else trial.step * start.slope
    return trial.is_finite and change < 0 and change <= wolfe.decrease * foreseen


def _extrapolate(previous: TrialStep, short: TrialStep, noise: float, reach: float) -> float:
    """The next step while every trial has been too short: at most `reach` strides further."""
    strides = reach
    if short.slope > previous.slope:
        estimate = _secant(previous, short)
        if abs(short.value - previous.value) > noise:
            cubic = _cubic(previous, short)
            estimate = max(estimate, cubic) if cubic > 1 else math.inf
        strides = min(max(estimate - 1, 1.1), reach)
    return short.step + strides * (short.step - previous.step)


def _interpolate(short: TrialStep, long: TrialStep, noise: float) -> float:
    """Where to try next, as a share of the way from `short` to `long`."""
    rise = long.value - short.value
    if abs(rise) <= noise:
        share = _secant(short, long) if long.slope > 0 else 0.5
    else:
        share = _cubic(short, long)
        if rise > 0:
            # A steep wall draws the cubic's minimum towards it. The parabola ignores that slope.
            fall = -short.slope * (long.step - short.step)
            parabola = fall / (rise + fall) / 2
            if math.isnan(share):
                share = parabola
            elif parabola < share:
                share = (parabola + share) / 2
    return 0.5 if math.isnan(share) else min(max(share, _MARGIN), 1 - _MARGIN)


def _secant(first: TrialStep, second: TrialStep) -> float:
    """Where the slope, taken as linear, vanishes: 0 is at `first` and 1 at `second`."""
    return first.slope / (first.slope - second.slope)


def _cubic(first: TrialStep, second: TrialStep) -> float:
    """The local minimum of the cubic through two trials, on the same scale. NaN if it has none."""
    width = second.step - first.step
    terms = (first.slope * width, second.slope * width, second.value - first.value)
    largest = max(map(abs, terms)) or 1.0
    slope, end_slope, rise = (term / largest for term in terms)
    # The cubic is slope·u + square·u² + cube·u³.
    square, cube = 3 * rise - 2 * slope - end_slope, slope + end_slope - 2 * rise
    discriminant = square * square - 3 * cube * slope
    if not discriminant >= 0:
        return math.nan
    root = math.sqrt(discriminant)
    if square > 0:  # Of the two forms of the root, take the one that does not cancel.
        return -slope / (square + root)
    return (root - square) / (3 * cube) if cube > 0 else math.nan
