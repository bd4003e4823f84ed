"""Comparing estimators at one point."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from fastopt import _checks
from fastopt._progress import progress_bar
from fastopt._state.checkpoint import Checkpoint
from fastopt._state.fields import SavedFields
from fastopt._workers import Pool, open_pool
from fastopt._workers.errors import SamplingError
from fastopt.stochastic.parallel import RepeatWatch
from fastopt.stochastic.space import Space
from fastopt.studies.drawing import Batches, Drawer, Request, join, watch_for_repeats
from fastopt.studies.inference.summary import findings_at_point, issue_warnings, summarise
from fastopt.studies.inference.sums import PointSums
from fastopt.studies.plan import Estimators, Plan, Reference
from fastopt.studies.result import Study
from fastopt.studies.resuming import SavedStudy, Witness, witness
from fastopt_kernels.arrays import Array, ieee_silently

# Samples are reduced in chunks whose size depends only on the size of x. These fix the bits.
_CHUNK_ELEMENTS = 1 << 18
_FEWEST_ROWS, _MOST_ROWS, _MOST_BATCHED_ROWS = 8, 64, 1024
_PIECES_PER_WORKER = 4


def measure(
    estimators: Estimators,
    x: Any,
    *,
    n_samples: int,
    reference: Reference = None,
    baseline: str | None = None,
    seed: int | None = None,
    workers: Any = 1,
    batched: bool = False,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    label: str | None = None,
) -> Study:
    """Measure gradient estimators at one point: their variances, bias and cost.

    Sample i of every estimator gets the same random stream, which makes ratios and differences far
    more precise than the variances themselves. Samples are reduced as they come, so memory does not
    grow with `n_samples`. All but the times are the same bits for any `workers`.

    Args:
        estimators: Functions by name. Each is called as `stochastic_adam` calls its `grad`, and
            may return a dict of named parts.
        x: The point.
        n_samples: How many samples to draw from each; at least 2.
        reference: What to test for bias against: a function of x that gives the exact gradient, or
            the name of an estimator that is known to be unbiased.
        baseline: The estimator that variances are divided by; by default, the first.
        seed: A whole number. By default a fresh one is chosen, and reported as `Study.seed`.
        workers: A count of processes, -1 for all cores, or a Dask `Client`.
        batched: Call each as `grad(x, rng, k)` for k rows at once.
        progress: Whether to show a progress bar. By default, only on a terminal.
        checkpoint: A file that is saved as the study goes. If it exists, the study goes on from it,
            also to a larger `n_samples`.
        label: A name for the problem, for tables and exports.

    Warns:
        ReliabilityWarning: A few samples dominate a variance or a finding of bias.

    Raises:
        SamplingError: An estimator raised or returned something unusable, or a worker died. Its
            `partial`, like a `KeyboardInterrupt`'s, is the study so far, or None.

    Example:
        >>> from fastopt import studies
        >>> problem = studies.OneJump()
        >>> result = studies.measure(problem.batched_estimators, [0.0], n_samples=100_000,
        ...                          reference=problem.gradient, batched=True, seed=0)
        >>> variance = result["score"].mean_variance
        >>> variance.low < 76.747 < variance.high
        True
        >>> [name for name in result if result[name].bias_p_value < 0.01]
        ['reparam']
    """
    space, x = Space.of("x", x)
    plan = Plan(
        estimators, space, reference=reference, baseline=baseline, batched=batched, label=label
    )
    n_samples = _checks.count("n_samples", n_samples, at_least=2)
    workers = plan.usable_workers(workers)
    if progress is not None:
        _checks.flag("progress", progress)
    file = Checkpoint(checkpoint, kind="studies.measure")
    seed = file.seed(seed)
    settings = plan.settings(seed, n_samples=n_samples)
    saved = SavedStudy(file, plan, settings, x, free=("n_samples",))

    with space.entered():
        exact = plan.exact_gradient(x)
        totals = _Totals.load(saved, plan, n_samples)
        everything = Request(plan.names, seed, x, 0, (totals.drawn, n_samples))
        tasks = -(-n_samples // _chunk_rows(plan)) if batched else n_samples
        try:
            with (
                open_pool(workers, Drawer(plan), most=tasks) as pool,
                progress_bar(progress, total=n_samples, label="Samples", done=totals.drawn) as bar,
            ):
                saved.require_same_functions(pool)
                for request, batches in _chunks(plan, pool, everything):
                    totals = totals.after(plan, request, batches, exact)
                    if saved.due():
                        totals.save(saved)
                    bar(request.cuts[-1] - request.cuts[0])
        except (SamplingError, KeyboardInterrupt) as error:
            partial = totals.study(plan, settings) if totals.drawn else None
            error.partial = partial  # type: ignore[union-attr]
            raise
        finally:
            totals.save(saved)
        return issue_warnings(totals.study(plan, settings))


def _chunk_rows(plan: Plan) -> int:
    most = _MOST_BATCHED_ROWS if plan.batched else _MOST_ROWS
    return min(max(_CHUNK_ELEMENTS // plan.space.size, _FEWEST_ROWS), most)


def _chunks(plan: Plan, pool: Pool, everything: Request) -> Iterator[tuple[Request, Batches]]:
    """Draw a request chunk by chunk. Chunks are cut into pieces if workers would else be idle."""
    (first, end), rows = everything.cuts, _chunk_rows(plan)
    share = rows if plan.batched else -(-(end - first) // (_PIECES_PER_WORKER * pool.size))

    def pieces_from(start: int) -> list[Request]:
        stop = min(start + rows, end)
        spans = [(low, min(low + share, stop)) for low in range(start, stop, share)]
        return [everything._replace(cuts=span) for span in spans]

    starts, watch = range(first, end, rows), RepeatWatch()
    answers = pool.map(piece for start in starts for piece in pieces_from(start))
    earlier: list[Batches] = []
    for start in starts:
        pieces = list(islice(answers, len(pieces_from(start))))
        if pool.size > 1:
            watch_for_repeats(watch, [*earlier, *pieces])
            earlier = pieces[-1:]
        yield everything._replace(cuts=(start, min(start + rows, end))), join(pieces)


class _Totals(NamedTuple):
    """All that was drawn. It is replaced, never changed, so Ctrl-C cannot leave half a chunk.

    Attributes:
        at_whole_chunk: If the last chunk was short, the tallies before it. A study that is given
            more samples goes on from those, so that its chunks are those of an unbroken one.
    """

    tallies: dict[str, PointSums]
    witness: Witness | None = None
    at_whole_chunk: dict[str, PointSums] | None = None

    @property
    def drawn(self) -> int:
        return next((tally.count for tally in self.tallies.values()), 0)

    @classmethod
    def load(cls, saved: SavedStudy, plan: Plan, n_samples: int) -> _Totals:
        def read(states: SavedFields) -> _Totals:
            names, size = plan.names if states.entries else (), plan.space.size
            return cls({name: PointSums.from_state(states.section(name), size) for name in names})

        if saved.progress is None:
            return cls({})
        totals = read(saved.progress.section("tallies"))
        if totals.drawn > n_samples:
            raise saved.refusal(f"it holds {totals.drawn} samples, but n_samples is {n_samples}")
        if totals.drawn < n_samples and saved.progress["at_whole_chunk"] is not None:
            return read(saved.progress.section("at_whole_chunk"))
        return totals

    def save(self, saved: SavedStudy) -> None:
        def states(tallies: dict[str, PointSums]) -> dict[str, Any]:
            return {name: tally.state_dict() for name, tally in tallies.items()}

        if self.witness is not None:
            earlier = None if self.at_whole_chunk is None else states(self.at_whole_chunk)
            saved.save({"tallies": states(self.tallies), "at_whole_chunk": earlier}, [self.witness])

    @ieee_silently
    def after(self, plan: Plan, request: Request, batches: Batches, exact: Array | None) -> _Totals:
        tallies = copy.deepcopy(self.tallies)
        on_host = {name: batch.on_host() for name, batch in batches.items()}
        reference = exact if plan.reference is None else on_host[plan.reference].samples.total
        for name, batch in on_host.items():
            if name not in tallies:
                tallies[name] = PointSums(plan.space.size, list(batch.samples.parts))
            tallies[name].add(batch, None if name == plan.reference else reference)
        earlier = self.tallies if request.cuts[-1] % _chunk_rows(plan) else None
        return _Totals(tallies, witness(plan, request, batches, exact), earlier)

    def study(self, plan: Plan, settings: Mapping[str, Any]) -> Study:
        findings = {name: findings_at_point(sums) for name, sums in self.tallies.items()}
        return summarise(findings, {**settings, "n_samples": self.drawn}, plan.export)
