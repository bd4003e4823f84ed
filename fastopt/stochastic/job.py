"""What every job that draws samples has: its functions, and the checks on them."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import methodcaller
from time import monotonic
from typing import Any

import numpy as np

from fastopt._state.checkpoint import Checkpoint
from fastopt._state.fields import SavedFields
from fastopt._workers import Pool
from fastopt._workers.serial import SerialPool
from fastopt.stochastic.drawing import Drawer, Request, draw_on
from fastopt.stochastic.samples import alike
from fastopt.stochastic.statefulness import in_step, unfit_for_workers
from fastopt.stochastic.witnesses import Digest, Witness, Witnesses, data_digests
from fastopt_kernels.arrays import Array, to_host

# Once so many of a slow function's samples agree with the checkpoint, the time decides.
_FEWEST_CHECKED, _CHECKING_SECONDS = 64, 5.0


class SamplingJob(ABC):
    """The part of a `Job` that `stochastic_adam` and the studies share.

    Args:
        task: Holds the functions.
        first: The job's first request, on which they are tried.
        n_driving: If other samples than those that drive a path could alter it, how many drive.

    Attributes:
        has_copies: Whether some function keeps state, and so is measured on copies.
    """

    total: int
    most_workers: int
    warning: type[Warning] = RuntimeWarning

    def __init__(
        self, task: Drawer, checkpoint: Checkpoint, first: Request, n_driving: int | None
    ) -> None:
        self.task, self.checkpoint = task, checkpoint
        self._first, self._n_driving = first, n_driving
        self.has_copies = False
        self._data = _digests(task) if checkpoint.path else {}

    @property
    @abstractmethod
    def done(self) -> int: ...

    @abstractmethod
    def check_results(self, pool: Pool) -> None:
        """Refuse functions that no longer give what the checkpoint holds."""

    @contextmanager
    def checking_functions(self, pool: Pool) -> Iterator[None]:
        on_workers = self.done < self.total and not isinstance(pool, SerialPool)
        if on_workers:
            self._refuse_state(pool)
            if self._data:  # Buffers that they write are no data.
                self._keep_unchanged(*pool.map([_digests]))
        elif self.done < self.total and self._n_driving is not None:
            self.has_copies = self.task.isolate(self._first, self._n_driving)
        self.check_results(pool)
        yield
        if on_workers:
            self._refuse_state(pool)

    def check_data(self, saved: SavedFields) -> None:
        """Refuse a function in which an array of `saved_data` has given way to another like it."""
        for name, digests in saved["data"].items():
            now = self._data.get(name, [])
            for digest in (Digest(*fields) for fields in digests):
                if digest.shape in [each.shape for each in now] and not digest.is_among(now):
                    raise self.checkpoint.refusal(
                        f"{self.task.labels[name]} holds an array of shape {digest.shape} whose "
                        "data have changed"
                    )

    def saved_data(self) -> dict[str, list[tuple[Any, ...]]]:
        """The digests of those arrays that the functions have held unchanged all along."""
        if any(self._data.values()):
            self._keep_unchanged(_digests(self.task))
        return {
            name: [(each.shape, each.projection, each.tolerance) for each in digests]
            for name, digests in self._data.items()
        }

    def check_samples(self, pool: Pool, witnesses: Witnesses) -> None:
        """Draw the witnesses' samples again, newest first."""
        for name in witnesses.latest[-1].sums if witnesses.latest else ():
            checked, deadline = 0, monotonic() + _CHECKING_SECONDS
            for witness in reversed(witnesses.latest):
                draw = partial(self._draw_again, pool, name, witnesses.seed, witness)
                if not self.check(self.task.labels[name], witness.sums[name], draw):
                    break
                checked += witness.summed
                if checked >= _FEWEST_CHECKED and monotonic() > deadline:
                    break

    def check(self, label: str, saved: Any, compute: Callable[[], Any]) -> bool:
        """Refuse a function whose results no longer add up to what was saved.

        Returns False, with a warning, if it never repeats a result and so cannot be judged.
        """
        dtype = self.task.layout.dtype
        now = np.reshape(compute(), (-1, np.size(saved)))
        if alike(now, saved, dtype, summed=True):
            return True
        if alike(np.reshape(compute(), now.shape), now, dtype):
            raise self.checkpoint.refusal(
                f"{label} now gives other results, so it or its data have changed"
            )
        warnings.warn(
            f"{label} does not repeat its own results, so it cannot be checked against the "
            "checkpoint, and the resumed run will differ from an unbroken one",
            self.warning,
            stacklevel=2,
        )
        return False

    def _draw_again(self, pool: Pool, name: str, seed: int, witness: Witness) -> Array:
        x, cuts = self.task.layout.xp.asarray(witness.x), (witness.start, witness.stop)
        request = Request((name,), seed, x, witness.step, cuts, path="witness")
        (draws,) = draw_on(pool, [request], pool.size, self.task.batched)
        return to_host(draws[name].samples.total[: witness.summed])

    def _refuse_state(self, pool: Pool) -> None:
        workers = min(pool.size, self.most_workers)
        probes = list(pool.map([methodcaller("probe", self._first)] * workers))
        for name, label in self.task.labels.items():
            if in_step([probe[name] for probe in probes]):
                raise unfit_for_workers(label)

    def _keep_unchanged(self, now: dict[str, list[Digest]]) -> None:
        self._data = {
            name: [digest for digest in digests if digest.is_among(now[name])]
            for name, digests in self._data.items()
        }


def _digests(drawer: Drawer) -> dict[str, list[Digest]]:
    size = drawer.layout.size
    return {name: data_digests(function, size) for name, function in drawer.functions.items()}
