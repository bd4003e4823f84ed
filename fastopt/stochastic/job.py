"""The one loop that draws samples on workers, saves itself as it goes, and resumes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from operator import methodcaller
from typing import Any, Generic, TypeVar

import numpy as np

from fastopt import _checks
from fastopt._progress import progress_bar
from fastopt._state.checkpoint import Checkpoint
from fastopt._workers import KeptProcesses, Pool, open_pool
from fastopt._workers.errors import UnfitFunctionError
from fastopt._workers.serial import SerialPool
from fastopt.stochastic.drawing import Drawer, Request
from fastopt.stochastic.resuming import ResumeCheck
from fastopt.stochastic.samples import alike
from fastopt.stochastic.statefulness import in_step, unfit_for_workers
from fastopt_kernels.arrays import Array

Result = TypeVar("Result")


class Job(ABC, Generic[Result]):
    """A run or a study. Its state is whole at every moment, so it can be saved after any fault.

    Args:
        drawer: Holds the functions. Each worker gets a copy.
        first: The job's first request, on which they are tried.
        n_driving: If other samples than those that drive a path could alter it, how many drive.

    Attributes:
        label: What the progress bar calls it.
        total: How many units of work it has.
        most_workers: How many it can keep busy.
    """

    label: str
    total: int
    most_workers: int
    warning: type[Warning] = RuntimeWarning

    def __init__(
        self, drawer: Drawer, checkpoint: Checkpoint, first: Request, n_driving: int | None
    ) -> None:
        self.drawer, self.checkpoint = drawer, checkpoint
        self._first, self._n_driving = first, n_driving
        self.resume_check = ResumeCheck(drawer, checkpoint, self.warning)

    @property
    @abstractmethod
    def done(self) -> int:
        """How many units are finished, with those that a checkpoint held."""

    @abstractmethod
    def check_results(self, pool: Pool) -> None:
        """Refuse functions that no longer give what the checkpoint holds."""

    @abstractmethod
    def work(self, pool: Pool) -> Iterator[None]:
        """Do the rest, and yield whenever more is done."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that is needed to go on from here."""

    @abstractmethod
    def result(self, lean: bool = False) -> Result:
        """What the finished units give. If `lean`, without the records that take most memory."""

    def run(self, workers: Any, progress: bool | None, kept: KeptProcesses | None = None) -> Result:
        """Finish. Every way out saves the job, and an exception has the result so far."""
        if progress is not None:
            _checks.flag("progress", progress)
        saved = shown = self.done
        try:
            try:
                with (
                    progress_bar(progress, total=self.total, label=self.label, done=shown) as bar,
                    open_pool(workers, self.drawer, self.most_workers, kept) as pool,
                ):
                    for _ in self._checked_work(pool):
                        done = self.done
                        if self.checkpoint.due():
                            self.checkpoint.save(self.state_dict)
                            saved = done
                        bar(done - shown)
                        shown = done
            finally:
                if self.done != saved:
                    self.checkpoint.save(self.state_dict)
            return self.result()
        except BaseException as error:
            vars(error)["partial"] = self._partial()
            raise

    def _checked_work(self, pool: Pool) -> Iterator[None]:
        before: dict[str, list[Array]] = {}
        if self.done < self.total and not isinstance(pool, SerialPool):
            before = self._probe_workers(pool)
            self._require_same_as_here(before)
            self.resume_check.forget_buffers(pool)
        elif self.done < self.total and self._n_driving is not None:
            self.drawer.isolate(self._first, self._n_driving)
        self.check_results(pool)
        yield from self.work(pool)
        # State that seldom changes may only show now.
        for name, after in self._probe_workers(pool).items() if before else ():
            if before[name] and not _agree(before[name][0], after):
                raise unfit_for_workers(self.drawer.labels[name])

    def _probe_workers(self, pool: Pool) -> dict[str, list[Array]]:
        """Refuse state. Returns `Probe.firsts` from each worker where a function repeats itself."""
        workers = min(pool.size, self.most_workers)
        replies = list(pool.map([methodcaller("probe", self._first)] * workers))
        steady = {}
        for name, label in self.drawer.labels.items():
            probes = [reply[name] for reply in replies]
            if in_step(probes):
                raise unfit_for_workers(label)
            steady[name] = [probe.firsts for probe in probes if not probe.varied]
        return steady

    def _require_same_as_here(self, on_workers: dict[str, list[Array]]) -> None:
        for name, there in on_workers.items():
            here = self.drawer.detector(name, self._first).firsts_here() if there else None
            if here is not None and not _agree(here, there):
                raise UnfitFunctionError(
                    f"{self.drawer.labels[name]} gives other samples on a worker than here. It may "
                    "use something that workers make afresh, such as a cache, a connection or an "
                    "installed package's variable. Let the function set that, or use workers=1"
                )

    def _partial(self) -> Result | None:
        # There may be no result yet, or the fault may spoil it too. That must not hide the fault.
        with suppress(Exception):
            with suppress(MemoryError):
                return self.result()
            return self.result(lean=True)
        return None


def _agree(expected: Array, found: list[Array]) -> bool:
    # Workers have fewer threads and so round differently, perhaps in float32 whatever x is.
    return all(alike(samples, expected, np.float32) for samples in found)
