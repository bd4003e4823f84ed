"""Comparing estimators at one point."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastopt import _checks
from fastopt._state.checkpoint import Checkpoint, open_checkpoint
from fastopt._state.fields import SavedFields
from fastopt._workers import Pool
from fastopt.stochastic.drawing import Drawer, Draws, Request, draw_on
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.settings import checked_batch_size
from fastopt.stochastic.streams import resolve_seed
from fastopt.stochastic.witnesses import Witnesses
from fastopt.studies.arrays import deep_copy
from fastopt.studies.batch import Batch
from fastopt.studies.inference.summary import findings_at_point, issue_warnings, summarise
from fastopt.studies.inference.sums import PointSums
from fastopt.studies.plan import ESTIMATOR_LABEL, Estimators, Reference, StudyPlan
from fastopt.studies.result import Study
from fastopt.studies.saving import StudyJob
from fastopt_kernels.arrays import Array, ieee_silently

# Samples are reduced in chunks whose size depends only on the size of x. These fix the bits.
_CHUNK_ELEMENTS = 1 << 18
_FEWEST_ROWS, _MOST_ROWS, _MOST_BATCHED_ROWS = 8, 64, 1024
_FEWEST_CALLS = 32  # Only separate calls are surely independent, and intervals need many.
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
    batch_size: int | None = None,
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
        batched: Call each as `grad(x, rng, k)` for k rows at once. They may depend on each other.
        batch_size: The k of every call; rows beyond `n_samples` are dropped. By default it is from
            2 to 1,024, and small enough for 32 calls, or that of the checkpoint.
        progress: Whether to show a progress bar. By default, only on a terminal.
        checkpoint: A file that is saved as the study goes. If it exists, the study goes on from it,
            also to a larger `n_samples`.
        label: A name for the problem, for tables and exports.

    Warns:
        ReliabilityWarning: A few samples dominate a variance, or the bias test is inconclusive.

    Raises:
        SamplingError: An estimator raised or returned something unusable, or a worker died. Like
            any exception that ends a study, it has the study so far, or None, as its `partial`.

    Example:
        >>> from fastopt import studies
        >>> problem = studies.OneJump()
        >>> result = studies.measure(problem.batched_estimators, [0.0], n_samples=100_000,
        ...                          reference=problem.gradient, batched=True, seed=0)
        >>> variance = result["score"].mean_variance
        >>> variance.low < 76.747 < variance.high
        True
        >>> [name for name in result if result[name].bias_verdict == "biased"]
        ['reparam']
    """
    layout, x = Layout.of("x", x)
    plan = StudyPlan(
        estimators, layout, reference=reference, baseline=baseline, batched=batched, label=label
    )
    n_samples = _checks.count("n_samples", n_samples, at_least=2)
    batch_size = checked_batch_size(batch_size, batched)
    workers = layout.usable_workers(workers)
    with open_checkpoint(checkpoint, "studies.measure") as file, layout.entered():
        seed = resolve_seed(file.saved("settings", "seed") if seed is None else seed)
        if batched and batch_size is None:
            resuming = file.saved("kind") is not None
            default = min(1 << max(1, (n_samples // _FEWEST_CALLS).bit_length() - 1), _rows(plan))
            batch_size = file.saved("settings", "batch_size") if resuming else default
        job = _MeasureJob(plan, x, n_samples, batch_size, seed, file)
        return issue_warnings(job.run(workers, progress))


def _rows(plan: StudyPlan) -> int:
    """How many samples a chunk should have."""
    most = _MOST_BATCHED_ROWS if plan.batched else _MOST_ROWS
    return min(max(_CHUNK_ELEMENTS // plan.layout.size, _FEWEST_ROWS), most)


class _Totals(NamedTuple):
    """All that was drawn. It is replaced, never changed, so Ctrl-C cannot leave half a chunk.

    Attributes:
        at_whole_chunk: If the last chunk was short, the sums before it. A study that is given
            more samples goes on from those, so that its chunks are those of an unbroken one.
    """

    sums: dict[str, PointSums]
    witnesses: Witnesses
    at_whole_chunk: dict[str, PointSums] | None = None


class _MeasureJob(StudyJob):
    label = "Samples"

    def __init__(
        self,
        plan: StudyPlan,
        x: Array,
        n_samples: int,
        batch_size: int | None,
        seed: int,
        checkpoint: Checkpoint,
    ) -> None:
        self.plan, self.total, self._x, self._seed = plan, n_samples, x, seed
        self._settings = plan.settings(seed, n_samples=n_samples, batch_size=batch_size)
        # A batched file without a `batch_size` was drawn with one call for each chunk.
        self._call_rows = batch_size or (_rows(plan) if plan.batched else 1)
        self._chunk_rows = self._call_rows * max(1, _rows(plan) // self._call_rows)
        self.most_workers = -(-n_samples // self._call_rows)
        self._exact = plan.exact_gradient(x)
        self._totals = _Totals({}, Witnesses(seed))
        drawer = Drawer(plan.estimators, plan.layout, plan.batched, ESTIMATOR_LABEL)
        super().__init__(drawer, checkpoint, self._request(0), n_driving=None)
        if saved := self.resume(self._settings, x, free=("n_samples",)):
            progress, (witnesses,) = saved
            self._load(progress, witnesses)

    @property
    def done(self) -> int:
        return next((sums.count for sums in self._totals.sums.values()), 0)

    def witnesses(self) -> list[Witnesses]:
        return [self._totals.witnesses]

    def work(self, pool: Pool) -> Iterator[None]:
        starts = range(self.done, self.total, self._chunk_rows)
        # Chunks are cut into pieces if workers would otherwise be idle.
        pieces = -(-_PIECES_PER_WORKER * pool.size // max(1, len(starts)))
        chunks = draw_on(pool, map(self._request, starts), pieces, self.plan.batched)
        for start, draws in zip(starts, chunks, strict=True):
            self._totals = self._totals_after(self._request(start), draws)
            yield

    def result(self, lean: bool = False) -> Study:
        findings = {name: findings_at_point(self._totals.sums[name]) for name in self.plan.names}
        settings = {**self._settings, "n_samples": self.done}
        return summarise(findings, settings, self.plan.export, lambda: self.plan.term_size(self._x))

    def progress(self) -> dict[str, Any]:
        sums, _, earlier = self._totals
        return {
            "tallies": _states(sums),
            "at_whole_chunk": None if earlier is None else _states(earlier),
        }

    def _load(self, saved: SavedFields, witnesses: Witnesses) -> None:
        def totals(key: str) -> _Totals:
            states, size = saved.section(key), self.plan.layout.size
            names = self.plan.names if states.entries else ()
            sums = {name: PointSums.from_state(states.section(name), size) for name in names}
            return _Totals(sums, witnesses)

        self._totals = totals("tallies")
        if self.done > self.total:
            raise self.checkpoint.refusal(
                f"it holds {self.done} samples, but n_samples is {self.total}"
            )
        if self.done < self.total and saved["at_whole_chunk"] is not None:
            self._totals = totals("at_whole_chunk")

    def _request(self, start: int) -> Request:
        """The chunk from this sample on. A batched one has only whole calls."""
        stop, rows = min(start + self._chunk_rows, self.total), self._call_rows
        cuts = tuple(range(start, stop + rows, rows)) if self.plan.batched else (start, stop)
        return Request(self.plan.names, self._seed, self._x, 0, cuts)

    @ieee_silently
    def _totals_after(self, request: Request, draws: Draws) -> _Totals:
        plan, rows, before = self.plan, self._call_rows, self._totals
        count = min(self._chunk_rows, self.total - request.cuts[0])
        starts = range(0, count - rows + 1, rows) if plan.batched else None
        batches = {name: Batch.of(draw, count, starts, rows) for name, draw in draws.items()}
        sums, witnesses = deep_copy(before.sums), before.witnesses.copy()
        for name, batch in batches.items():
            if name not in sums:
                sums[name] = PointSums(plan.layout.size, list(batch.samples.parts))
            sums[name].add(batch, plan.reference_for(name, batches, self._exact))
        if self.checkpoint.path:
            drawn = {name: draw.samples for name, draw in draws.items()}
            witnesses.add(request, drawn, plan.batched, self._exact)
        return _Totals(sums, witnesses, before.sums if count < self._chunk_rows else None)


def _states(sums: dict[str, PointSums]) -> dict[str, Any]:
    return {name: each.state_dict() for name, each in sums.items()}
