import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastopt._minimize.line_search import Chord, Failure, TrialStep, Wolfe, strong_wolfe

DECREASE, CURVATURE, _ = Wolfe()


def search(line, step, *, noise=0.0, max_trials=20):
    """The start, the outcome, and every trial, for a function giving (value, slope)."""
    trials = []

    def evaluate(step):
        trials.append(TrialStep(step, *line(step)))
        return trials[-1]

    start = TrialStep(0.0, *line(0.0))
    wolfe = Wolfe(max_trials=max_trials)
    return start, strong_wolfe(evaluate, start, step, wolfe, noise=noise), trials


def assert_strong_wolfe(line, step):
    start, found, trials = search(line, step)
    assert found is trials[-1]
    assert found.value <= start.value + DECREASE * found.step * start.slope
    assert abs(found.slope) <= CURVATURE * abs(start.slope)
    return trials


# The first four kinds of test function in Moré and Thuente (1994).
def hump(t):
    return -t / (t * t + 2), (t * t - 2) / (t * t + 2) ** 2


def flat_start(t):
    u = t + 0.004
    return u**5 - 2 * u**4, 5 * u**4 - 8 * u**3


def ripples(t, b=0.01, waves=39 * math.pi / 2):
    value, slope = abs(t - 1), math.copysign(1, t - 1)
    if value < b:
        value, slope = (t - 1) ** 2 / (2 * b) + b / 2, (t - 1) / b
    return value + (1 - b) / waves * math.sin(waves * t), slope + (1 - b) * math.cos(waves * t)


def flat_valley(t, b=1e-3):
    left, right = math.hypot(t, b), math.hypot(1 - t, b)
    return left + right, t / left - (1 - t) / right


def parabola(t):
    return (t - 1) ** 2, 2 * (t - 1)


@pytest.mark.parametrize("step", [1e-3, 1e-1, 1e1, 1e3])
@pytest.mark.parametrize("line", [hump, flat_start, ripples, flat_valley])
def test_published_functions(line, step):
    assert_strong_wolfe(line, step)


@given(st.floats(-15, 15), st.floats(-100, 100), st.sampled_from([2, 4, 6]))
def test_any_scale_of_step_and_value(log_minimum, log_height, power):
    minimum, height = 10**log_minimum, 10**log_height

    def line(t):
        u = t / minimum - 1
        return height * u**power, height * power * u ** (power - 1) / minimum

    start, found, _ = search(line, 1.0, noise=1e-12 * height)
    assert found.value < start.value
    assert abs(found.slope) <= CURVATURE * abs(start.slope)


def test_a_good_first_step_costs_one_trial():
    assert len(assert_strong_wolfe(parabola, 0.5)) == 1


def test_a_parabola_is_solved_by_the_second_trial():
    assert [trial.step for trial in assert_strong_wolfe(parabola, 700.0)] == pytest.approx([700, 1])


@pytest.mark.parametrize("edge", [0.5, 1.5])
@pytest.mark.parametrize("step", [2.0, 1e20])
@pytest.mark.parametrize(
    "outside", [(math.inf, 1.0), (-math.inf, 0.0), (math.nan, math.nan), (-5.0, math.nan)]
)
def test_backs_off_from_non_finite_trials(edge, step, outside):
    trials = assert_strong_wolfe(lambda t: parabola(t) if t < edge else outside, step)
    assert trials[-1].step < edge


def test_nothing_finite():
    _, outcome, _ = search(lambda t: (math.nan, math.nan) if t else (1.0, -1.0), 1.0)
    assert outcome is Failure.NON_FINITE


@pytest.mark.parametrize("noise", [0.0, 1e-8])
def test_a_slope_that_lies(noise):
    _, outcome, trials = search(lambda t: (1 + t, -1.0), 1.0, noise=noise)
    assert outcome is Failure.NO_DECREASE
    assert len(trials) <= 20


def test_the_slope_decides_where_values_are_noise():
    def line(t):
        return 1.0 + 2e-16 * (t > 0), 1e-20 * (t - 1)

    assert search(line, 5.0)[1] is Failure.NO_DECREASE
    assert search(line, 5.0, noise=1e-15)[1].step == pytest.approx(1)


def test_without_curvature_it_settles_for_the_lowest_trial_and_evaluates_it_last():
    _, found, trials = search(lambda t: (-t, -1.0) if t < 1 else (math.inf, 0.0), 0.9, max_trials=3)
    assert [trial.value for trial in trials] == [-0.9, math.inf, math.inf, -0.9]
    assert found is trials[-1]


def test_backing_off_from_beyond_a_bend_stops_on_it():
    def evaluate(t):
        if t < 1e-3:
            return TrialStep(t, -t, -1.0)
        return TrialStep(t, 1e3 * (t - 1e-3) ** 2 + t - 2e-3, 2e3 * (t - 1e-3) + 1, Chord(-1e-3, t))

    found = strong_wolfe(evaluate, evaluate(0.0), 1.0, Wolfe(), noise=0.0, bend=1e-3)
    assert found.step == 1e-3
