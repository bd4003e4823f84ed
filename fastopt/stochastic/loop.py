"""Adam on sampled gradients, with their variance measured at every step."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from fastopt import _checks
from fastopt._state.checkpoint import Checkpoint, open_checkpoint
from fastopt._state.fields import SavedFields
from fastopt._workers import Pool
from fastopt._workers.errors import SamplingError
from fastopt._workers.serial import SerialPool
from fastopt.first_order.adam import EpsMode
from fastopt.first_order.optimizer import Schedule
from fastopt.stochastic.drawing import Drawer, Request, draw_on
from fastopt.stochastic.job import Job
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.path import AdamPath
from fastopt.stochastic.run import Run, SamplingState
from fastopt.stochastic.sampler import Gradient
from fastopt.stochastic.settings import AdamSettings, TrajectoryEvery
from fastopt.stochastic.streams import resolve_seed
from fastopt.stochastic.witnesses import Witnesses
from fastopt_kernels.arrays import Array

Callback = Callable[[SamplingState], object]


def stochastic_adam(
    grad: Gradient,
    x0: Any,
    steps: int,
    *,
    lr: Schedule = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    eps_mode: EpsMode = "corrected",
    maximize: bool = False,
    n_samples: int = 1,
    n_variance_samples: int | None = None,
    seed: int | None = None,
    workers: Any = 1,
    batched: bool = False,
    batch_size: int | None = None,
    progress: bool | None = None,
    callback: Callback | None = None,
    trajectory_every: TrajectoryEvery = "auto",
    keep_samples: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Run:
    """Minimise by Adam on random gradients, and measure their variance along the way.

    With G = `n_samples` and V = `n_variance_samples`, step t = 1, 2, ... does this:

        gᵢ = grad(x, the stream of (seed, t, i))      for i = 0, ..., max(G, V) − 1
        record `gradient_stats` of the first V
        x ← `adam_step` on the mean of the first G

    The result is the same bits for any `workers`, and the path is the same for any V. A function
    that keeps state between calls needs `workers=1`; samples beyond the first G come from copies.

    Args:
        grad: Called as `grad(x, rng)`, with its own copy of the point and a NumPy Generator, from
            which it must draw all its randomness (or see `seed_globals`). It returns a gradient
            shaped like x, or named `Parts` that add up to one.
        x0: The start, which is not changed: an array, or a tree of dicts, lists and tuples of
            arrays. It sets the structure, dtype, device and kind of array.
        steps: How many steps to take.
        lr: A number, or a function of the step. It and the next four are `adam_step`'s.
        n_samples: How many samples are averaged for a step.
        n_variance_samples: How many are measured; by default, the same ones.
        seed: A whole number. By default a fresh one is chosen, and reported as `Run.seed`.
        workers: A count of processes, -1 for all cores, or a Dask `Client`. With 1, or with a count
            and one sample a step, `grad` runs in this process. Scripts need no `__main__` guard.
        batched: Call `grad(x, rng, k)` for k rows at once, in this process only.
        batch_size: The k of every call. By default one call gives the G rows, and one any others.
        progress: Whether to show a progress bar. By default, only on a terminal.
        callback: Called after each step with an object that has `step`, `x`, `mean_variance` and
            `norm_variance`. It may raise `StopIteration` to end the run.
        trajectory_every: Keep the point of every such step. None keeps only the first and last.
            "auto" keeps all, or every second, fourth and so on if they would exceed 128 MiB.
        keep_samples: Keep every sample too, as `Run.samples`.
        checkpoint: A file that is saved as the run goes. If it exists, the run goes on from it, and
            gives the bits that it would have given unbroken. `steps` may be raised.

    Raises:
        SamplingError: `grad` raised or returned something unusable, such as NaN, or a worker died.
            Like any exception that ends a run, it has the `Run` so far as its `partial`.

    Example:
        >>> import fastopt
        >>> def grad(x, rng):
        ...     return x - rng.normal([3.0, -1.0], 0.5)
        >>> run = fastopt.stochastic_adam(grad, [0.0, 0.0], 300, lr=0.05, n_samples=16, seed=0)
        >>> run.x.round(), run.mean_variance.shape, bool(0.24 < run.mean_variance.mean() < 0.26)
        (array([ 3., -1.]), (300,), True)
    """
    steps = _checks.count("steps", steps, at_least=0)
    layout, x = Layout.of("x0", x0)
    settings = AdamSettings(layout, locals())
    grad = _checks.function("grad", grad)
    if callback is not None:
        _checks.function("callback", callback)
    if batched and workers != 1:
        raise ValueError(f"workers is {workers}, but a batched grad runs here only; it must be 1")
    workers = layout.usable_workers(workers)
    with open_checkpoint(checkpoint, "stochastic_adam") as file, layout.entered():
        seed = resolve_seed(seed, file)
        return _AdamJob(grad, x, steps, settings, seed, callback, file).run(workers, progress)


class _AdamJob(Job[Run]):
    label = "Adam"

    def __init__(
        self,
        grad: Gradient,
        x: Array,
        steps: int,
        settings: AdamSettings,
        seed: int,
        callback: Callback | None,
        checkpoint: Checkpoint,
    ) -> None:
        layout = settings.layout
        self.total, self.most_workers = steps, settings.n_draws
        self._settings, self._callback, self._stopped = settings, callback, False
        self._path, self._witnesses = AdamPath(settings, x, seed), Witnesses(seed)
        drawer = Drawer({"grad": grad}, layout, settings.batched, label="{}")
        n_driving = settings.n_samples if settings.n_draws > settings.n_samples else None
        super().__init__(drawer, checkpoint, self._request(1), n_driving)

        start = {"x0": x.reshape(layout.shape), "dtype": str(layout.dtype), "seed": seed}
        start |= {"leaves": layout.saved_leaves, "batched": settings.batched}
        saved = checkpoint.resume(settings.as_dict() | start)
        if saved is not None:
            self._load(saved)

    @property
    def done(self) -> int:
        return self._path.step

    def check_results(self, pool: Pool) -> None:
        self.resume_check.check_samples(pool, self._witnesses)

    def work(self, pool: Pool) -> Iterator[None]:
        for step in range(self.done + 1, self.total + 1):
            try:
                self._step(pool, self._request(step))
            except SamplingError as error:
                error.step = step
                raise
            yield
            if self._callback is not None:
                try:
                    self._callback(self._path.latest(self._settings))
                except StopIteration:
                    self._stopped = True
                    return

    def result(self, lean: bool = False) -> Run:
        return self._path.run(self._settings, stopped=self._stopped, lean=lean)

    def state_dict(self) -> dict[str, Any]:
        return {
            "walk": self._path.state_dict(self._settings),
            "witness": self._witnesses.state_dict(),
            "data": self.resume_check.saved_data(),
        }

    def _load(self, saved: SavedFields) -> None:
        settings, witness = self._settings, saved.section("witness")
        self._path.load(settings, saved)
        if self.done > self.total:
            raise self.checkpoint.refusal(f"it is at step {self.done}, but steps is {self.total}")
        self.resume_check.check_data(saved)
        if "sample" in witness.entries:  # Older files hold only a step's first sample.
            rows, stop = {"grad": witness["sample"]}, settings.cuts[1] if settings.batched else 1
            entries = {"seed": self._path.seed, "start": 0, "stop": stop, "rows": rows}
            witness = SavedFields({**witness.entries, **entries}, name=witness.name)
        self._witnesses = Witnesses.from_state(witness, settings.layout)

    def _request(self, step: int) -> Request:
        return Request(("grad",), self._path.seed, self._path.x, step, self._settings.cuts)

    def _step(self, pool: Pool, request: Request) -> None:
        settings = self._settings
        if isinstance(pool, SerialPool):  # The pool and the timing would slow a cheap step.
            samples = self.drawer.samples("grad", request)
        else:
            samples = next(draw_on(pool, [request], pool.size, settings.batched))["grad"].samples
        # The first step is vouched for before it is taken, so that no saved step goes without.
        if self.checkpoint.path and request.step == 1:
            self._witnesses.add(request, {"grad": samples}, settings.batched)
        self._path.advance(settings, samples)
        if self.checkpoint.path and request.step > 1:
            self._witnesses.add(request, {"grad": samples}, settings.batched)
