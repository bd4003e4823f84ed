"""Drawing samples from a gradient function in this process, and checking them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from fastopt import _checks
from fastopt._workers.errors import SampleTypeError, SampleValueError, SamplingError, describe
from fastopt.stochastic.samples import Samples, StatedTotal, require_same_parts
from fastopt.stochastic.settings import Settings
from fastopt.stochastic.space import Space
from fastopt.stochastic.streams import Streams
from fastopt_kernels.arrays import Array, ieee_silently


class Sampler:
    """Calls `grad` with a copy of the point and each sample's stream, and copies what it returns.

    Args:
        grad: Called as `grad(x, rng)`, or as `grad(x, rng, k)` if `batched`.
        space: That of the parameters.
        seed: The key of the streams.
        batched: Whether one call gives k samples.
        name: What to call the function in errors.

    Attributes:
        seconds: The time spent in `draw` so far.
    """

    def __init__(
        self,
        grad: Callable[..., Any],
        space: Space,
        seed: int,
        batched: bool = False,
        name: str = "grad",
    ) -> None:
        self._grad = _checks.function(name, grad)
        self._batched = _checks.flag("batched", batched)
        self._space = space
        self._streams = Streams(seed)
        self._name = name
        self._part_names: tuple[str, ...] | None = None
        self.seconds = 0.0

    def draw(self, x: Array, step: int, start: int, stop: int) -> Samples:
        """Samples `start` to `stop - 1` of a step, at the flat point `x`. They may hold NaN.

        A batch comes from one call, on the stream of its first sample.
        """
        began = perf_counter()
        draw = self._draw_batch if self._batched else self._draw_each
        samples = draw(x, step, start, stop)
        self.seconds += perf_counter() - began
        return samples

    def draw_step(self, x: Array, step: int, settings: Settings) -> Samples:
        """All the samples of a step. Those that drive it never depend on how many are measured."""
        driving, count = settings.n_samples, settings.n_draws
        if self._batched and count > driving:
            return Samples.join(
                [self.draw(x, step, 0, driving), self.draw(x, step, driving, count)]
            )
        return self.draw(x, step, 0, count)

    def _draw_each(self, x: Array, step: int, start: int, stop: int) -> Samples:
        space, grad = self._space, self._grad
        shape, dtype = space.shape, space.dtype
        fresh_x = x.reshape(shape).copy if space.is_numpy else partial(space.export, x)
        samples = self._empty(stop - start)
        shaped = samples.total.reshape((stop - start, *shape))
        usual = np.ndarray if space.device is None and self._part_names == () else None
        summed = False
        for row, rng in enumerate(self._streams.each(step, start, stop)):
            try:
                value = grad(fresh_x(), rng)
            except Exception as error:
                raise self._raised(error, step, start + row) from error
            # The usual result is stored here, since even a call costs as much as a cheap gradient.
            if type(value) is usual and value.dtype is dtype and value.shape == shape:
                shaped[row] = value
            else:
                summed = self._store(value, samples, row, step, start + row)
        return _with_total(samples) if summed else samples

    def _draw_batch(self, x: Array, step: int, start: int, stop: int) -> Samples:
        try:
            value = self._grad(self._space.export(x), self._streams.at(step, start), stop - start)
        except Exception as error:
            raise self._raised(error, step, None) from error
        samples = self._empty(stop - start)
        summed = self._store(value, samples, slice(None), step, None)
        return _with_total(samples) if summed else samples

    def _empty(self, count: int) -> Samples:
        space = self._space
        return Samples(space.xp.empty((count, space.size), space.dtype), {})

    def _store(
        self, value: Any, samples: Samples, where: int | slice, step: int, index: int | None
    ) -> bool:
        """Check a result and copy it into its rows. Say whether the total remains to be summed."""
        rows = len(samples.total) if self._batched else None
        result = f"the result of {self._name}"
        try:
            summed = isinstance(value, Mapping)
            if summed and not value:
                raise ValueError(f"{result} is an empty dict; it must have at least one part")
            total, parts = (None, value) if summed else (value, {})
            if type(value) is StatedTotal:
                total, parts = value
            if not summed:
                samples.total[where] = self._space.read(result, total, rows)
            for name in self._names_of(parts):
                if name not in samples.parts:
                    samples.parts[name] = self._empty(len(samples.total)).total
                part = self._space.read(f"part {name!r} of {result}", parts[name], rows)
                samples.parts[name][where] = part
        except (TypeError, ValueError) as error:
            refusal = SampleTypeError if isinstance(error, TypeError) else SampleValueError
            raise refusal(str(error), step=step, sample=index) from None
        return summed

    def _names_of(self, parts: Mapping[str, Any]) -> tuple[str, ...]:
        """The parts' names, in the order of the first sample, with which they must agree."""
        names = tuple(parts)
        if self._part_names is None:
            for name in names:
                if not isinstance(name, str):
                    raise TypeError(f"{self._name} named a part {name!r}; names must be strings")
            self._part_names = names
        elif names != self._part_names:
            require_same_parts(self._part_names, names)
        return self._part_names

    def _raised(self, error: Exception, step: int, index: int | None) -> SamplingError:
        message = f"{self._name} raised {describe(error)}"
        # With no frame below ours, the call itself was refused.
        if isinstance(error, TypeError) and getattr(error.__traceback__, "tb_next", None) is None:
            message += (
                " (with batched=True it is called as grad(x, rng, k))"
                if self._batched
                else " (it is called as grad(x, rng); fastopt.seed_globals adapts an f(x))"
            )
        return SamplingError(message, step=step, sample=index)


@ieee_silently
def _with_total(samples: Samples) -> Samples:
    total = samples.total
    first, *others = samples.parts.values()
    total[...] = first
    for part in others:
        total += part
    return samples
