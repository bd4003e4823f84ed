"""Drawing samples from a gradient function in this process, and checking them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from fastopt._workers.errors import SampleTypeError, SampleValueError, SamplingError, describe
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.samples import Parts, Samples, StatedTotal, require_same_parts
from fastopt.stochastic.streams import Streams
from fastopt_kernels.arrays import Array, ieee_silently

Gradient = Callable[..., Any]


class Sampler:
    """Calls a function with a copy of the point and each sample's stream, and copies results.

    Args:
        layout: That of the parameters.
        seed: The key of the streams.
        batched: Whether the call is `grad(x, rng, k)` for k samples, and not `grad(x, rng)`.
        name: What to call the function in errors.
    """

    def __init__(self, layout: Layout, seed: int, batched: bool, name: str) -> None:
        self._batched = batched
        self._layout = layout
        self._streams = Streams(seed)
        self._name = name
        self._part_names: tuple[str, ...] | None = None

    def draw(self, x: Array, step: int, start: int, stop: int, grad: Gradient) -> Samples:
        """Samples `start` to `stop - 1` of a step, at the flat point `x`. They may hold NaN.

        A batch comes from one call, on the stream of its first sample.
        """
        if self._batched:
            return self._draw_batch(x, step, start, stop, grad)
        layout, stream_at = self._layout, self._streams.at
        shape, dtype = layout.shape, layout.dtype
        fresh_x = x.reshape(shape).copy if layout.is_numpy else partial(layout.export, x)
        samples = self._empty(stop - start)
        shaped = samples.total.reshape((stop - start, *shape))
        usual = np.ndarray if layout.is_numpy and self._part_names == () else None
        summed = False
        for row in range(stop - start):
            try:
                value = grad(fresh_x(), stream_at(step, start + row))
            except Exception as error:
                raise self._raised(error, step, start + row) from error
            # The usual result is stored here, since even a call costs as much as a cheap gradient.
            if type(value) is usual and value.dtype is dtype and value.shape == shape:
                shaped[row] = value
            else:
                summed = self._store(value, samples, row, step, start + row)
        return _with_total(samples) if summed else samples

    def _draw_batch(self, x: Array, step: int, start: int, stop: int, grad: Gradient) -> Samples:
        try:
            value = grad(self._layout.export(x), self._streams.at(step, start), stop - start)
        except Exception as error:
            raise self._raised(error, step, None) from error
        layout, count = self._layout, stop - start
        usual = layout.is_numpy and self._part_names == () and type(value) is np.ndarray
        if usual and value.dtype is layout.dtype and value.shape == (count, *layout.shape):
            return Samples(value.copy().reshape(count, layout.size), {})
        samples = self._empty(count)
        summed = self._store(value, samples, slice(None), step, None)
        return _with_total(samples) if summed else samples

    def _empty(self, count: int) -> Samples:
        layout = self._layout
        return Samples(layout.xp.empty((count, layout.size), layout.dtype), {})

    def _store(
        self, value: Any, samples: Samples, where: int | slice, step: int, index: int | None
    ) -> bool:
        """Check a result and copy it into its rows. Say whether the total remains to be summed."""
        result = f"the result of {self._name}"
        try:
            summed = isinstance(value, Parts if self._layout.is_tree else Mapping)
            if summed and not value:
                raise ValueError(f"{result} is an empty dict; it must have at least one part")
            total, parts = (None, value) if summed else (value, {})
            if type(value) is StatedTotal:
                total, parts = value
            if not summed:
                self._layout.fill(samples.total[where], result, total)
            for name in self._names_of(parts):
                if name not in samples.parts:
                    samples.parts[name] = self._empty(len(samples.total)).total
                label = f"part {name!r} of {result}"
                self._layout.fill(samples.parts[name][where], label, parts[name])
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
