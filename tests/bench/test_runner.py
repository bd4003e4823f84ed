import math

import numpy as np
import pytest

from fastopt._backend import backend_for
from fastopt_bench import runner
from fastopt_bench.data import relative_error
from fastopt_bench.registry import Case, Contest, Limit, Operation, Report, Rival, Size, Trial
from fastopt_bench.runner import Plan, run_case
from fastopt_bench.targets import AtMost, Finite, ShareOfLimit, Speedup
from fastopt_bench.timing import Effort
from tests.bench.support import FakeClock


@pytest.fixture
def clock(monkeypatch):
    fake = FakeClock()
    monkeypatch.setattr(runner, "clock_for", lambda _: fake)
    monkeypatch.setattr(runner.gc, "collect", lambda: 0)  # It is slow, with PyTorch loaded.
    return fake


def run(contest, *targets, once=False, **plan):
    case = Case(*targets, once=once, n=Size(1000, tiny=4))
    operation = Operation("work", "family", "Caption.", lambda n: contest, [case])
    return run_case(operation, case, Plan(effort=Effort(rounds=3), **plan))


def taking(clock, seconds, **hooks):
    return lambda: Trial(lambda: clock.spend(seconds), **hooks)


def fates(result):
    return [(verdict.measured, verdict.held) for verdict in result.verdicts]


def test_speed_targets_are_judged(clock):
    contest = Contest(
        taking(clock, 0.001),
        [Rival("near", taking(clock, 0.002)), Rival("far", taking(clock, 0.008))],
        limit=Limit(taking(clock, 0.0008), bytes_moved=5_000_000),
    )
    result = run(
        contest,
        Speedup(5, over="far"),
        Speedup(5, over=["far", "near"]),
        Speedup(3, over="far", of="near"),
        ShareOfLimit(0.9),
        AtMost("seconds", 0.6, times="near"),
    )
    assert fates(result) == [
        ("8.00×", True),
        ("2.00×", False),
        ("4.00×", True),
        ("80.0%", False),
        ("0.50×", True),
    ]
    assert result.bandwidth("fastopt") == pytest.approx(5)
    assert not result.failures


def test_the_first_call_is_reported_apart(clock):
    durations = iter([7.0])
    result = run(Contest(lambda: Trial(lambda: clock.spend(next(durations, 0.001)))))
    assert result.figures["fastopt"]["first_call_seconds"] == 7
    assert result.figures["fastopt"]["seconds"] == pytest.approx(0.001)


def test_a_case_run_once_makes_one_call_and_keeps_its_figures(clock):
    def train():
        clock.spend(3.0, "train")
        return Report(figures={"loss": 80, "other": math.nan})

    targets = AtMost("loss", 75), AtMost("other", 1), Finite("loss"), Finite("other")
    result = run(Contest(lambda: Trial(train)), *targets, once=True)
    assert clock.log.count("train") == 1
    assert result.figures["fastopt"]["seconds"] == 3
    assert [held for _, held in fates(result)] == [False, False, True, False]


@pytest.mark.parametrize(("plan", "case"), [({"scale": 10}, "n=1e4"), ({"tiny": True}, "n=4")])
def test_targets_are_judged_only_at_the_usual_size(clock, plan, case):
    contest = Contest(taking(clock, 0.001), [Rival("other", taking(clock, 0.002))])
    result = run(contest, Speedup(1, over="other"), **plan)
    assert (result.case, result.usual_case) == (case, "n=1000")
    assert fates(result) == [("2.00×", None)]


def test_a_missing_rival_is_skipped_and_its_target_left_open(clock):
    absent = Rival("absent", pytest.fail, needs=["no_such_package"])
    result = run(Contest(taking(clock, 0.001), [absent]), Speedup(1, over="absent"))
    assert fates(result) == [("no_such_package is not installed", None)]
    assert list(result.figures) == ["fastopt"]
    assert not result.failures


def test_rivals_can_be_left_out(clock):
    limit = Limit(taking(clock, 0.001), 1)
    contest = Contest(taking(clock, 0.001), [Rival("other", pytest.fail)], True, limit)
    assert list(run(contest, rivals=False).figures) == ["fastopt", "limit"]


@pytest.mark.parametrize(("needs", "second"), [([], "other"), (["no_such_package"], "generic")])
def test_generic_can_be_kept_for_want_of_a_rival(clock, needs, second):
    contest = Contest(taking(clock, 0.001), [Rival("other", taking(clock, 0.001), needs)], True)
    assert list(run(contest, always_generic=False).figures) == ["fastopt", second]


def test_a_target_that_names_nobody_is_a_failure(clock):
    result = run(Contest(taking(clock, 0.001)), Speedup(1, over="trch"))
    assert "'trch'" in result.failures["a target"]


def test_a_rival_that_raises_is_reported_and_closed_while_the_rest_go_on(clock):
    closed = []
    faulty = Rival("faulty", lambda: Trial(lambda: 1 / 0, close=lambda: closed.append("faulty")))
    ours = taking(clock, 0.001, close=lambda: closed.append("ours"))
    result = run(Contest(ours, [faulty]), Speedup(1, over="faulty"))
    assert "ZeroDivisionError" in result.failures["faulty"]
    assert list(result.figures) == ["fastopt"]
    assert fates(result) == [("no faulty", None)]
    assert sorted(closed) == ["faulty", "ours"]


def test_ctrl_c_closes_the_trials_and_is_not_swallowed(clock):
    def interrupted():
        raise KeyboardInterrupt

    closed = []
    with pytest.raises(KeyboardInterrupt):
        run(Contest(lambda: Trial(interrupted, close=lambda: closed.append(True))))
    assert closed == [True]


def test_generic_runs_every_call_on_the_generic_back_end(clock):
    seen = []

    def ours():
        backends = set()
        seen.append(backends)
        return Trial(lambda: (clock.spend(0.001), backends.add(backend_for(on_device=False))))

    run(Contest(ours, generic=True))
    assert seen == [{"cpu"}, {"generic"}]


def test_the_error_is_that_of_the_first_call(clock):
    def in_place():
        x = np.array([0.0, 2.0])
        return Trial(lambda: (clock.spend(0.001), np.add(x, 2, out=x)), result=lambda: x)

    def returning():
        return Trial(lambda: clock.spend(0.001) or np.array([2.0, 5.0]))

    contest = Contest(in_place, [Rival("wrong", returning)], exact=lambda: np.array([2.0, 4.0]))
    figures = run(contest).figures
    assert (figures["fastopt"]["error"], figures["wrong"]["error"]) == (0, 0.25)


def test_memory_counts_temporaries_but_not_state_made_by_the_first_call(clock):
    state = []

    def step():
        clock.spend(0.1)
        if not state:
            state.append(np.ones(2_000_000))
        np.ones(500_000)

    extra = run(Contest(lambda: Trial(step))).figures["fastopt"]["extra_bytes"]
    assert 4e6 <= extra < 8e6


def test_each_part_of_a_result_has_its_own_scale():
    exact = [np.array([1e9]), np.array([1e-9])]
    assert relative_error([np.array([1e9]), np.array([2e-9])], exact) == pytest.approx(1)


def test_nan_is_an_infinite_error_wherever_it_comes():
    assert relative_error([1.0, math.nan], [1.0, 1.0]) == math.inf


def test_results_are_never_broadcast_against_the_exact_ones():
    with pytest.raises(ValueError, match="shape"):
        relative_error(np.ones(1), np.ones(3))
