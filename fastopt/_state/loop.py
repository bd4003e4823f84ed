"""The one loop that runs a long computation on workers, saves it as it goes, and resumes it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol, TypeVar

from fastopt import _checks
from fastopt._progress import progress_bar
from fastopt._state.checkpoint import Checkpoint
from fastopt._workers import Pool, open_pool
from fastopt._workers.protocol import Task

Result = TypeVar("Result", covariant=True)


class Job(Protocol[Result]):
    """A computation whose state is whole at every moment, so that it can be saved after any fault.

    Attributes:
        label: What the progress bar calls it.
        total: How many units of work it has.
        most_workers: How many it can keep busy.
    """

    label: str
    total: int
    most_workers: int

    @property
    def task(self) -> Task:
        """What each worker holds."""

    @property
    def done(self) -> int:
        """How many units are finished, with those that a checkpoint held."""

    def checking_functions(self, pool: Pool) -> AbstractContextManager[None]:
        """Surrounds the work, and refuses functions that do not suit the checkpoint or the pool."""

    def work(self, pool: Pool) -> Iterator[None]:
        """Do the rest, and yield whenever more is done."""

    def state_dict(self) -> dict[str, Any]:
        """All that is needed to go on from here."""

    def result(self, lean: bool = False) -> Result:
        """What the finished units give. If `lean`, without the records that take most memory."""


def run_job(
    job: Job[Result], checkpoint: Checkpoint, workers: Any, progress: bool | None
) -> Result:
    """Finish a job. Every way out saves it, and an exception has the result so far as `partial`."""
    if progress is not None:
        _checks.flag("progress", progress)
    saved = shown = job.done
    try:
        try:
            with (
                progress_bar(progress, total=job.total, label=job.label, done=shown) as advance_bar,
                open_pool(workers, job.task, most=job.most_workers) as pool,
                job.checking_functions(pool),
            ):
                for _ in job.work(pool):
                    done = job.done
                    if checkpoint.due():
                        checkpoint.save(job.state_dict)
                        saved = done
                    advance_bar(done - shown)
                    shown = done
        finally:
            if job.done != saved:
                checkpoint.save(job.state_dict)
        return job.result()
    except BaseException as error:
        vars(error)["partial"] = _partial(job)
        raise


def _partial(job: Job[Result]) -> Result | None:
    # There may be no result yet, or the fault may spoil it too. That must not hide the fault.
    with suppress(Exception):
        with suppress(MemoryError):
            return job.result()
        return job.result(lean=True)
    return None
