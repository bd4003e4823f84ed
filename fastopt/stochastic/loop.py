"""Adam on sampled gradients, with their variance measured at every step."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from fastopt import _checks
from fastopt._progress import progress_bar
from fastopt._state.checkpoint import Checkpoint
from fastopt._workers import check_workers
from fastopt._workers.errors import SamplingError
from fastopt.first_order.adam import EpsMode
from fastopt.first_order.optimizer import Schedule
from fastopt.stochastic.parallel import Draw, drawing
from fastopt.stochastic.resuming import SavedWalk
from fastopt.stochastic.run import Run, SamplingState
from fastopt.stochastic.sampler import Sampler
from fastopt.stochastic.settings import Settings
from fastopt.stochastic.space import Space
from fastopt.stochastic.walk import Walk

Callback = Callable[[SamplingState], object]


def stochastic_adam(
    grad: Callable[..., Any],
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
    progress: bool | None = None,
    callback: Callback | None = None,
    trajectory_every: int | None = 1,
    keep_samples: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Run:
    """Minimise by Adam on random gradients, and measure their variance along the way.

    With G = `n_samples` and V = `n_variance_samples`, step t = 1, 2, ... does this:

        gᵢ = grad(x, the stream of (seed, t, i))      for i = 0, ..., max(G, V) − 1
        record `gradient_stats` of the first V
        x ← `adam_step` on the mean of the first G

    The result is the same bits for any `workers`, and the path is the same for any V.

    Args:
        grad: Called as `grad(x, rng)`, with its own copy of the point and a NumPy Generator, from
            which it must draw all its randomness (or see `seed_globals`). It returns an array
            shaped like x, or a dict of named parts that add up to one.
        x0: The start, which is not changed. It sets the shape, dtype, device and kind of array.
        steps: How many steps to take.
        lr: A number, or a function of the step. It and the next four are `adam_step`'s.
        n_samples: How many samples are averaged for a step.
        n_variance_samples: How many are measured; by default, the same ones.
        seed: A whole number. By default a fresh one is chosen, and reported as `Run.seed`.
        workers: A count of processes, -1 for all cores, or a Dask `Client`. With 1, or with a count
            and one sample a step, `grad` runs in this process. Scripts need no `__main__` guard.
        batched: Call `grad(x, rng, k)` for k rows at once, in this process only.
        progress: Whether to show a progress bar. By default, only on a terminal.
        callback: Called after each step with an object that has `step`, `x`, `mean_variance` and
            `norm_variance`. It may raise `StopIteration` to end the run.
        trajectory_every: Keep the point of every such step. None keeps only the first and last.
        keep_samples: Keep every sample too, as `Run.samples`.
        checkpoint: A file that is saved as the run goes. If it exists, the run goes on from it, and
            gives the bits that it would have given unbroken. `steps` may be raised.

    Raises:
        SamplingError: `grad` raised or returned something unusable, such as NaN, or a worker died.
            Its `partial` is the `Run` so far.
        KeyboardInterrupt: It has a `partial` too.
        OSError: The checkpoint could not be written. It has a `partial` too.

    Example:
        >>> import fastopt
        >>> def grad(x, rng):
        ...     return x - rng.normal([3.0, -1.0], 0.5)
        >>> run = fastopt.stochastic_adam(grad, [0.0, 0.0], 300, lr=0.05, n_samples=16, seed=0)
        >>> run.x.round(), run.mean_variance.shape, bool(0.24 < run.mean_variance.mean() < 0.26)
        (array([ 3., -1.]), (300,), True)
    """
    steps = _checks.count("steps", steps, at_least=0)
    settings = Settings(
        lr=lr,
        betas=betas,
        eps=eps,
        eps_mode=eps_mode,
        maximize=maximize,
        n_samples=n_samples,
        n_variance_samples=n_variance_samples,
        trajectory_every=trajectory_every,
        keep_samples=keep_samples,
    )
    if callback is not None:
        _checks.function("callback", callback)
    if progress is not None:
        _checks.flag("progress", progress)
    space, x = Space.of("x0", x0)
    file = Checkpoint(checkpoint, kind="stochastic_adam")
    seed = file.seed(seed)
    sampler = Sampler(grad, space, seed, batched)
    workers = _usable_workers(workers, batched, space)

    with space.entered():
        walk = Walk(space, x, settings, seed)
        saved = SavedWalk(file, walk, space)
        start = {"x0": x.reshape(space.shape), "dtype": str(space.dtype)}
        saved.resume({**settings.as_dict(), **start, "seed": seed, "batched": batched}, steps)
        try:
            with (
                saved.saving_at_exit(),
                drawing(sampler, settings, workers) as draw,
                progress_bar(progress, total=steps, label="Adam", done=walk.step) as advance_bar,
            ):
                saved.require_same_function(draw)
                stopped = _take_steps(walk, steps, draw, saved, callback, advance_bar)
        except (SamplingError, KeyboardInterrupt, OSError) as error:
            if isinstance(error, SamplingError) and error.step is None:
                error.step = walk.step + 1
            error.partial = walk.run()  # type: ignore[union-attr]
            raise
        return walk.run(stopped=stopped)


def _take_steps(
    walk: Walk,
    steps: int,
    draw: Draw,
    saved: SavedWalk,
    callback: Callback | None,
    advance_bar: Callable[[int], object],
) -> bool:
    """Walk on to step `steps`, and say whether the callback stopped that."""
    for step in range(walk.step + 1, steps + 1):
        x = walk.x
        samples = draw(x, step)
        walk.advance(samples)
        saved.after_step(step, x, samples)
        del samples  # They may be large, and the next would be drawn beside them.
        advance_bar(1)
        if callback is not None:
            try:
                callback(walk.latest())
            except StopIteration:
                return True
    return False


def _usable_workers(workers: Any, batched: bool, space: Space) -> Any:
    checked = check_workers(workers)
    if workers != 1 and batched:
        raise ValueError(f"workers is {workers}, but a batched grad runs here only; it must be 1")
    if workers != 1 and space.device is not None:
        raise ValueError(f"workers is {workers}, but x0 is on cuda:{space.device}; it must be 1")
    return checked
