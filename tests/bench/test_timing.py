import itertools
from statistics import median

import pytest

from fastopt_bench import clocks
from fastopt_bench.registry import Report, Trial
from fastopt_bench.timing import GLANCE, Contender, Effort, spread, take_turns
from tests.bench.support import FakeClock


def contender(clock, seconds, name=None, **hooks):
    made = Contender(Trial(lambda: clock.spend(seconds, name), **hooks), clock)
    made.time_calls()
    clock.log.clear()
    return made


def turn_order(clock):
    return [name for name, _ in itertools.groupby(clock.log) if name != "pause"]


@pytest.mark.parametrize("seconds", [3e-6, 1e-3, 0.5])
def test_a_turn_records_the_time_of_one_call(seconds):
    timed = contender(FakeClock(), seconds)
    timed.take_turn(0.01)
    assert timed.turns == [pytest.approx(seconds)]


def test_turns_rotate_with_a_pause_before_each():
    clock = FakeClock()
    take_turns([contender(clock, 1e-3, name) for name in "abc"], Effort(rounds=3))
    assert turn_order(clock) == list("abcbcacab")
    assert clock.log.count("pause") == 9


def test_a_slow_contender_has_few_turns_spread_over_the_rounds():
    clock = FakeClock()
    quick, slow = contender(clock, 1e-3, "quick"), contender(clock, 2.0, "slow")
    take_turns([quick, slow], Effort(rounds=15, fewest_turns=3))
    assert (len(quick.turns), len(slow.turns)) == (15, 3)
    assert clock.log.count("slow") == 3
    last_slow = len(clock.log) - clock.log[::-1].index("slow")
    assert clock.log[:last_slow].count("pause") > 10


def test_a_machine_that_slows_down_leaves_the_ratio_alone():
    clock = FakeClock()

    def drifting(seconds):
        made = Contender(Trial(lambda: clock.spend(seconds * (1 + 5 * clock.now))), clock)
        made.time_calls()
        return made

    one, other = drifting(1e-3), drifting(2e-3)
    take_turns([one, other], Effort())
    assert one.turns[-1] > 2 * one.turns[0]
    assert median(other.turns) / median(one.turns) == pytest.approx(2, rel=0.1)


def test_the_cold_call_after_a_pause_is_not_counted():
    clock = FakeClock()
    timed = Contender(Trial(lambda: clock.spend(1 if clock.log[-1] == "pause" else 0.02)), clock)
    timed.cost = 0.02
    timed.take_turn(0.01)
    assert timed.turns == [pytest.approx(0.02)]


def test_reset_comes_before_every_call_and_is_not_timed():
    clock = FakeClock()
    timed = contender(clock, 1e-6, "run", reset=lambda: clock.spend(1.0, "reset"))
    timed.take_turn(0.01)
    assert timed.turns == [pytest.approx(1e-6)]
    calls = clock.log[1:]
    assert calls == ["reset", "run"] * (len(calls) // 2)
    assert len(calls) < 200


def test_a_report_replaces_the_clock():
    clock = FakeClock()

    def run():
        clock.spend(1.0)
        return Report(seconds=0.25, figures={"loss": 3}, value="answer")

    timed = Contender(Trial(run), clock)
    assert timed.time_calls() == (0.25, "answer")
    assert (timed.cost, timed.report.figures) == (1.0, {"loss": 3})


def test_a_glance_is_one_call():
    clock = FakeClock()
    take_turns([contender(clock, 1e-6, "run")], GLANCE)
    assert clock.log == ["run"]


def test_spread_ignores_an_outlier():
    assert spread([9, 10, 10, 11, 1000]) == pytest.approx(0.05)
    assert spread([1.0]) is None


@pytest.mark.parametrize(("spinning_windows", "expected"), [(0, 1), (3, 4), (10**6, 30)])
def test_the_pause_lasts_while_other_threads_spin(monkeypatch, spinning_windows, expected):
    sleeps = []

    class Time:
        sleep = sleeps.append
        perf_counter = staticmethod(lambda: round(sum(sleeps), 9))
        process_time = staticmethod(lambda: sum(sleeps[:spinning_windows]))

    monkeypatch.setattr(clocks, "time", Time)
    clocks.wait_for_idle_threads()
    assert len(sleeps) == expected
