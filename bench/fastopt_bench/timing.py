"""Timing in turns, so that a machine's slow spells fall on every contender alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import median, quantiles
from typing import Any

from fastopt_bench.clocks import Clock
from fastopt_bench.registry import Report, Trial


@dataclass(frozen=True)
class Effort:
    """How long to measure.

    Attributes:
        rounds: The most turns that a contender takes.
        fewest_turns: The turns that even the slowest takes.
        turn_seconds: A turn is filled with calls for about this long.
        budget_seconds: A contender that would take longer in all sits some rounds out.
    """

    rounds: int = 15
    fewest_turns: int = 3
    turn_seconds: float = 0.01
    budget_seconds: float = 0.8

    def times(self, factor: int) -> Effort:
        """The same turns, but more of them."""
        return Effort(
            self.rounds * factor,
            self.fewest_turns * factor,
            self.turn_seconds,
            self.budget_seconds * factor,
        )


BRIEF = Effort(rounds=7, budget_seconds=0.3)
"""For a survey of many cases, in which no target is judged."""

GLANCE = Effort(rounds=1, fewest_turns=1, turn_seconds=0)
"""Enough to see that everything runs."""

# A longer call is not measurably slowed by cold caches and sleeping threads.
_WARMED_BELOW = 0.03


class Contender:
    """A trial, and the times that it has made so far.

    Attributes:
        turns: The seconds a call, in each turn.
        report: The last `Report` that the trial returned, if any.
        cost: The wall-clock seconds of the latest call, from which the next turn is planned.
        setting: Makes the context in which the trial must run.
    """

    def __init__(
        self,
        trial: Trial,
        clock: Clock,
        setting: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.trial = trial
        self.setting = setting
        self.turns: list[float] = []
        self.report: Report | None = None
        self.cost = math.inf
        self._clock = clock

    def reset(self) -> None:
        if self.trial.reset is not None:
            self.trial.reset()

    def time_calls(self, calls: int = 1) -> tuple[float, Any]:
        """The seconds a call, by the clock or by the trial's own report, and the last result."""
        run = self.trial.run
        self._clock.start()
        for _ in range(calls - 1):
            run()
        outcome = run()
        self.cost = self._clock.stop() / calls
        if not isinstance(outcome, Report):
            return self.cost, outcome
        self.report = outcome
        return self.cost if outcome.seconds is None else outcome.seconds, outcome.value

    def take_turn(self, seconds: float) -> None:
        """Pause, warm up, call for about this long, and keep the median. For 0, just call once."""
        with self.setting():
            if seconds:
                self._clock.settle()
                if self.cost < _WARMED_BELOW:
                    self._samples(seconds / 4)
            self.turns.append(median(self._samples(seconds)))

    def turn_cost(self, seconds: float) -> float:
        """Roughly how long a turn of this nominal length will take."""
        return max(self.cost, seconds) * (2 if self.cost < _WARMED_BELOW else 1)

    def _samples(self, seconds: float) -> list[float]:
        samples: list[float] = []
        spent = 0.0
        while not samples or spent < seconds:
            calls = self._batch_size() if seconds else 1
            self.reset()
            samples.append(self.time_calls(calls)[0])
            # A reset is not timed, so a quick call must not be allowed thousands of them.
            spent += max(self.cost * calls, self._clock.shortest_sample)
        return samples

    def _batch_size(self) -> int:
        if self.trial.reset is not None or self.report is not None:
            return 1
        return max(1, math.ceil(self._clock.shortest_sample / max(self.cost, 1e-7)))


def take_turns(contenders: Sequence[Contender], effort: Effort) -> None:
    """Run the rounds. The order rotates, and a slow contender's turns are spread over them all."""
    for round_ in range(effort.rounds):
        for place in range(len(contenders)):
            contender = contenders[(place + round_) % len(contenders)]
            due = _quota(contender, effort) * (round_ + 0.5) / effort.rounds
            if len(contender.turns) < due:
                contender.take_turn(effort.turn_seconds)


def spread(times: Sequence[float]) -> float | None:
    """Half the interquartile range, as a share of the median."""
    if len(times) < 2:
        return None
    low, middle, high = quantiles(times, n=4, method="inclusive")
    return (high - low) / 2 / middle if middle else None


def _quota(contender: Contender, effort: Effort) -> int:
    affordable = effort.budget_seconds / max(contender.turn_cost(effort.turn_seconds), 1e-7)
    return min(effort.rounds, max(effort.fewest_turns, int(affordable)))
