"""Drawing samples at one point in chunks, and adding each chunk to the running sums."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

from fastopt._atomic import uninterrupted
from fastopt._state.checkpoint import Checkpoint
from fastopt._state.fields import SavedFields
from fastopt._workers import Pool
from fastopt.stochastic.drawing import Drawer, Draws, Request, draw_on
from fastopt.stochastic.samples import require_same_parts
from fastopt.stochastic.witnesses import Witnesses
from fastopt.studies.batch import Batch
from fastopt.studies.inference.findings import Findings
from fastopt.studies.inference.point import findings_at_point
from fastopt.studies.inference.point_sums import PointSums
from fastopt.studies.inference.summary import summarise
from fastopt.studies.plan import ESTIMATOR_LABEL, StudyPlan
from fastopt.studies.result import Study
from fastopt.studies.study_job import StudyJob
from fastopt_kernels.arrays import Array, ieee_silently

# Samples are reduced in chunks whose size depends only on the size of x. These fix the bits.
_CHUNK_ELEMENTS = 1 << 18
_ROWS, _BATCHED_CHUNK_ROWS = (4, 64), (4, 1024)  # The fewest and the most.
_CALL_ROWS = (8, 1024)  # Those of the largest batch that is chosen by default.
_FEWEST_CALLS = 32  # Only separate calls are surely independent, and intervals need many.
_PIECES_PER_WORKER = 4


def default_batch_size(plan: StudyPlan, n_samples: int) -> int:
    return min(1 << max(1, (n_samples // _FEWEST_CALLS).bit_length() - 1), _rows(plan, _CALL_ROWS))


def _rows(plan: StudyPlan, limits: tuple[int, int]) -> int:
    """How many samples make a chunk's worth of elements."""
    fewest, most = limits
    return min(max(_CHUNK_ELEMENTS // plan.layout.size, fewest), most)


class PointJob(StudyJob):
    """A study at one point, on the streams of a `step`.

    Attributes:
        sums: By estimator. They appear with the first chunk, which shows what parts there are.
        exact: The exact gradient, if that is the reference.
        findings: By estimator, what the latest `result` was made from.
    """

    label = "Samples"

    def __init__(
        self,
        plan: StudyPlan,
        x: Array,
        n_samples: int,
        batch_size: int | None,
        seed: int,
        checkpoint: Checkpoint,
        step: int = 0,
    ) -> None:
        self.plan, self.total, self._x, self._seed, self._step = plan, n_samples, x, seed, step
        self._settings = plan.settings(seed, n_samples=n_samples, batch_size=batch_size)
        # A batched file without a `batch_size` was drawn with one call for each chunk.
        self._call_rows = batch_size or (_rows(plan, _CALL_ROWS) if plan.batched else 1)
        rows = _rows(plan, _BATCHED_CHUNK_ROWS if plan.batched else _ROWS)
        self._chunk_rows = self._call_rows * max(1, rows // self._call_rows)
        self.most_workers = -(-n_samples // self._call_rows)
        self.exact = plan.exact_gradient(x)
        self.sums: dict[str, PointSums] = {}
        self.findings: dict[str, Findings] = {}
        self._done, self._witnesses = 0, Witnesses(seed)
        # If the last chunk was short, the sums before it. A checkpoint that is given more samples
        # goes on from those, so that its chunks are those of an unbroken study.
        self._at_whole_chunk: dict[str, PointSums] | None = None
        self._is_whole = True
        drawer = Drawer(plan.estimators, plan.layout, plan.batched, ESTIMATOR_LABEL)
        super().__init__(drawer, checkpoint, self.request(0), n_driving=None)
        if saved := self.resume(self._settings, x, free=("n_samples",)):
            progress, (self._witnesses,) = saved
            self._load(progress)

    @property
    def done(self) -> int:
        return self._done

    def witnesses(self) -> list[Witnesses]:
        return [self._witnesses]

    def request(self, start: int) -> Request:
        """The chunk from this sample on. A batched one has only whole calls."""
        stop, rows = min(start + self._chunk_rows, self.total), self._call_rows
        cuts = tuple(range(start, stop + rows, rows)) if self.plan.batched else (start, stop)
        return Request(self.plan.names, self._seed, self._x, self._step, cuts)

    def work(self, pool: Pool) -> Iterator[None]:
        starts = range(self.done, self.total, self._chunk_rows)
        # Chunks are cut into pieces if workers would otherwise be idle.
        pieces = -(-_PIECES_PER_WORKER * pool.size // max(1, len(starts)))
        chunks = draw_on(pool, map(self.request, starts), pieces, self.plan.batched)
        for start in starts:
            self._add(self.request(start), next(chunks))
            yield

    def result(self, lean: bool = False) -> Study:
        plan, settings = self.plan, {**self._settings, "n_samples": self.done}
        self.findings = {}  # Any from an attempt that ran out of memory.
        self.findings = findings_at_point(
            self._whole(), self.exact, plan.reference, self._call_rows
        )
        term_size = partial(plan.term_size, self._x, self.exact)
        return summarise(self.findings, settings, plan.layout, term_size)

    def saved_progress(self) -> dict[str, Any]:
        earlier = self._at_whole_chunk
        return {
            "tallies": _states(self._whole()),
            "at_whole_chunk": None if earlier is None else _states(earlier),
        }

    def _whole(self) -> dict[str, PointSums]:
        if not (self._is_whole and self.sums):
            raise RuntimeError("the study holds no whole chunk of samples")
        return self.sums

    def _load(self, saved: SavedFields) -> None:
        def load(key: str) -> None:
            states, layout = saved.section(key), self.plan.layout
            names = self.plan.names if states.entries else ()
            self.sums = {name: PointSums.from_state(states.section(name), layout) for name in names}
            self._done = next((sums.count for sums in self.sums.values()), 0)

        load("tallies")
        if self.done > self.total:
            raise self.checkpoint.refusal(
                f"it holds {self.done} samples, but n_samples is {self.total}"
            )
        if self.done < self.total and saved["at_whole_chunk"] is not None:
            load("at_whole_chunk")

    @ieee_silently
    def _add(self, request: Request, draws: Draws) -> None:
        plan, call_rows = self.plan, self._call_rows if self.plan.batched else 0
        count = min(self._chunk_rows, self.total - request.cuts[0])
        batches = {
            name: Batch(draw.samples.first(count), draw.cost, call_rows)
            for name, draw in draws.items()
        }
        sums = self.sums or {
            name: PointSums(plan.layout, list(batch.samples.parts))
            for name, batch in batches.items()
        }
        for name, batch in batches.items():
            require_same_parts(sums[name].parts, batch.samples.parts)
        earlier, witnesses = None, self._witnesses.copy()
        if self.checkpoint.path:
            earlier = copy.deepcopy(self.sums) if count < self._chunk_rows else None
            drawn = {name: draw.samples for name, draw in draws.items()}
            witnesses.add(request, drawn, plan.batched, self.exact)
        # The sums are too large to copy, so Ctrl-C waits. Should memory run out half way, they
        # are neither reported nor saved.
        with uninterrupted():
            self._is_whole = False
            for name, batch in batches.items():
                sums[name].add(batch, self.exact, plan.reference_for(name, batches))
            self.sums, self._at_whole_chunk, self._witnesses = sums, earlier, witnesses
            self._done, self._is_whole = self._done + count, True


def _states(sums: dict[str, PointSums]) -> dict[str, Any]:
    return {name: each.state_dict() for name, each in sums.items()}
