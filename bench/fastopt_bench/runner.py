"""Holds one case's contest: set-up, first call, error, memory, turns and verdicts."""

import functools
import gc
import importlib.util
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, cast

import fastopt
from fastopt_bench import memory
from fastopt_bench.baseline import baseline
from fastopt_bench.clocks import Clock, clock_for
from fastopt_bench.data import relative_error
from fastopt_bench.registry import (
    BASELINE,
    GENERIC,
    LIMIT,
    SUBJECT,
    Case,
    Contest,
    Operation,
    Rival,
    Target,
    Trial,
)
from fastopt_bench.results import CaseResult, Verdict
from fastopt_bench.targets import AtMost, ShareOfLimit, Speedup
from fastopt_bench.timing import GLANCE, Contender, Effort, spread, take_turns

_HARNESS = Path(__file__).parent
_EXAMPLES = _HARNESS.parents[1] / "examples"


@dataclass(frozen=True)
class Plan:
    """How to run each case.

    Attributes:
        scale: Multiplies the data's size.
        tiny: Use the tiny sizes instead, and barely time them.
        rivals: If false, only fastopt, its baseline and the limit take part.
        always_generic: If false, the generic back end takes part only where no rival can.
        baseline: Another checkout, whose fastopt ours must keep up with.
    """

    scale: float = 1
    tiny: bool = False
    rivals: bool = True
    always_generic: bool = True
    effort: Effort = field(default_factory=Effort)
    baseline: Path | None = None


def run_case(operation: Operation, case: Case, plan: Plan) -> CaseResult:
    """Measure a case. Whatever raises is entered in the result's failures."""
    result = CaseResult(
        operation.family,
        operation.name,
        operation.caption,
        case.name(plan.scale, plan.tiny),
        case.name(),
        case.device,
        0 if plan.tiny else plan.scale,
        subject=operation.subject,
        swept=case.swept,
    )
    started, targets = time.perf_counter(), list(case.targets)
    with _failures_kept(result, "the case"):
        arguments = case.arguments(plan.scale, plan.tiny)
        result.size = cast(int, arguments[case.swept]) if case.swept else None
        contest = operation.build(**arguments)
        if not isinstance(contest, Contest):
            raise TypeError(f"{operation.name} must return a Contest; got {type(contest).__name__}")
        if plan.baseline:
            seconds = 0 if case.once else plan.effort.turn_seconds
            earlier = baseline(plan.baseline, operation, arguments, seconds)
            contest = replace(contest, rivals=[*contest.rivals, earlier])
            targets.append(AtMost("seconds", 1.05, times=BASELINE))
        _hold(contest, case, plan, result)
    if not plan.tiny:
        gc.collect()  # Optimizers may hold their arrays in cycles, and the next case needs room.
    result.verdicts = [_judge(target, result) for target in targets]
    result.elapsed_seconds = time.perf_counter() - started
    return result


def _hold(contest: Contest, case: Case, plan: Plan, result: CaseResult) -> None:
    result.bytes_moved = contest.limit.bytes_moved if contest.limit else None
    entrants = _entrants(contest, case, plan, result)
    exact = functools.cache(contest.exact) if contest.exact else None
    clock = clock_for(case.device)
    contenders: dict[str, Contender] = {}
    figures: dict[str, dict[str, float]] = {}
    with ExitStack() as cleanup:
        for entrant in entrants:
            with _failures_kept(result, entrant.name):
                contender = _prepare(entrant, clock, cleanup)
                answer = None if entrant.name == LIMIT else exact
                figures[entrant.name] = _first_calls(contender, case, clock, answer)
                if (
                    exact
                    and entrant.name == result.subject
                    and "error" not in figures[entrant.name]
                ):
                    raise ValueError(
                        f"{entrant.name} gave nothing to compare with `exact`; "
                        "return its answer from the Trial's `run` or `result`"
                    )
                contenders[entrant.name] = contender
        if not case.once:
            take_turns(list(contenders.values()), GLANCE if plan.tiny else plan.effort)
    for name, contender in contenders.items():
        result.figures[name] = figures[name] | _timed_figures(contender)


def _entrants(contest: Contest, case: Case, plan: Plan, result: CaseResult) -> list[Rival]:
    """Those who can take part. The others are entered in the result, with the reason."""
    everyone = [Rival(result.subject, contest.ours), *contest.rivals]
    if contest.generic:
        everyone.append(Rival(GENERIC, contest.ours))
    if contest.limit:
        everyone.append(Rival(LIMIT, contest.limit.prepare))
    names = [entrant.name for entrant in everyone]
    if len(set(names)) < len(names):
        raise ValueError(f"the contenders must have different names; they have {names}")
    for entrant in everyone:
        if not plan.rivals and entrant.name not in (result.subject, BASELINE, LIMIT):
            result.skipped[entrant.name] = "rivals were left out"
        elif reason := _unmet([*contest.needs, *entrant.needs], case.device):
            result.skipped[entrant.name] = reason
    rivals = [rival.name for rival in contest.rivals if not rival.name.startswith(result.subject)]
    if contest.generic and not plan.always_generic and set(rivals) - result.skipped.keys():
        result.skipped[GENERIC] = "a rival took its place"
    return [entrant for entrant in everyone if entrant.name not in result.skipped]


def _unmet(needs: Sequence[str], device: str) -> str | None:
    for module in needs:
        package = module.partition(".")[0]
        if package == "examples" and not _EXAMPLES.is_dir():
            return "its example is only in a checkout"
        if package != "examples" and importlib.util.find_spec(package) is None:
            return f"{module} is not installed"
    if device == "cuda" and "torch" in needs and not _torch_sees_a_card():
        return "this PyTorch sees no card"
    return None


def _torch_sees_a_card() -> bool:
    import torch

    return torch.cuda.is_available()


def _prepare(entrant: Rival, clock: Clock, cleanup: ExitStack) -> Contender:
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    if entrant.name == GENERIC:
        setting = functools.partial(fastopt.use_backend, "generic")
    with setting():
        trial = entrant.prepare()
    if not isinstance(trial, Trial):
        found = type(trial).__name__
        raise TypeError(f"{entrant.name} must do its set-up and return a Trial; got {found}")
    if trial.close is not None:
        cleanup.callback(trial.close)
    return Contender(trial, clock, setting)


def _first_calls(
    contender: Contender, case: Case, clock: Clock, exact: Callable[[], Any] | None
) -> dict[str, float]:
    """The first call gives its time and the error. The second, with state in place, the memory."""
    figures = {}
    with contender.setting():
        contender.reset()
        if case.once:
            clock.settle()
            with memory.watch(case.device, may_slow_down=False) as peak:
                seconds, value = contender.time_calls()
            contender.turns.append(seconds)
        else:
            _, value = contender.time_calls()
            figures["first_call_seconds"] = contender.cost
        if contender.trial.result is not None:
            value = contender.trial.result()
        if exact is not None and value is not None:
            figures["error"] = relative_error(value, exact())
        if not case.once:
            del value
            contender.reset()
            with memory.watch(case.device) as peak:
                contender.time_calls()
    if peak.extra_bytes is not None:
        figures["extra_bytes"] = peak.extra_bytes
    return figures


def _timed_figures(contender: Contender) -> dict[str, float]:
    figures = {"seconds": median(contender.turns), "turns": len(contender.turns)}
    if (relative_spread := spread(contender.turns)) is not None:
        figures["spread"] = relative_spread
    if contender.report is not None:
        figures |= {name: float(value) for name, value in contender.report.figures.items()}
    return figures


def _judge(target: Target, result: CaseResult) -> Verdict:
    claim, about_speed = target.describe(), isinstance(target, (Speedup, ShareOfLimit))
    figures = dict(result.figures)
    if result.subject in figures:
        figures[SUBJECT] = figures[result.subject]
    try:
        measured, held = target.judge(figures)
    except KeyError as missing:
        name = result.subject if missing.args[0] == SUBJECT else missing.args[0]
        if name not in result.skipped and not result.failures:
            result.failures["a target"] = f"{claim!r} needs {name!r}, which nobody gave"
        return Verdict(claim, result.skipped.get(name, f"no {name}"), None, about_speed)
    return Verdict(claim, measured, bool(held) if result.scale == 1 else None, about_speed)


@contextmanager
def _failures_kept(result: CaseResult, part: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:  # The size is at fault, not the line that met it.
        result.failures[part] = f"out of memory. {error}"
    except Exception as error:
        # The frames that led here say nothing of the fault.
        trace = error.__traceback__
        while trace is not None and Path(trace.tb_frame.f_code.co_filename).parent == _HARNESS:
            trace = trace.tb_next
        result.failures[part] = "".join(traceback.format_exception(type(error), error, trace))
