"""Stepping many tensors at once: the mechanism under every optimizer class, PyTorch's included."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastopt import _checks
from fastopt._intake import Call, is_tensor
from fastopt.first_order.clipping import clip_factor, fetch, joint_norm
from fastopt.first_order.rule import suits_fused_kernels
from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Backend
from fastopt_kernels.interface.first_order import FIRST_ORDER, Coefficients
from fastopt_kernels.interface.norms import NORMS

Key = TypeVar("Key", bound=Hashable)


class StepInfo(NamedTuple):
    """What an optimizer's step did.

    Attributes:
        applied: False if the step changed nothing: a gradient was not finite, or all were None.
        grad_norm: The gradients' global norm before clipping, or None if it was not needed.
    """

    applied: bool
    grad_norm: float | None


class Tensors:
    """Parameters and their moments, checked once, and sorted into groups that one kernel can step.

    Args:
        tensors: For each parameter, it and then its moments, by their names in errors.
        grad_names: What to call each one's gradient in errors.

    Attributes:
        arrays: For each parameter, those arrays as NumPy's or CuPy's.
    """

    def __init__(self, tensors: Sequence[Mapping[str, Any]], grad_names: Sequence[str]) -> None:
        self.sources = [tuple(tensor.values()) for tensor in tensors]
        self.grad_names = grad_names
        self.arrays: list[tuple[Array, ...]] = []
        self._leader = dict([next(iter(tensors[0].items()))])
        with Call(**self._leader) as call:
            for tensor in tensors:
                (name, value), *moments = tensor.items()
                param = call.written(name, value)
                self.arrays.append((param, *(call.written(*moment, param) for moment in moments)))
            self.footprint = call.footprint()
            call.nothing_written()
        groups: dict[tuple[object, bool, int], list[int]] = {}
        for index, arrays in enumerate(self.arrays):
            key = (arrays[0].dtype, suits_fused_kernels(arrays), len(arrays))
            groups.setdefault(key, []).append(index)
        self.groups = [(fused, indices) for (_, fused, _), indices in groups.items()]
        self._torch_tensors = [
            value for values in self.sources for value in values if is_tensor(value)
        ]
        self._placements = self._current_placements()

    def have_moved(self) -> bool:
        """Whether a PyTorch tensor has left the memory that we view, as `.to()` makes it do."""
        return self._current_placements() != self._placements

    @contextmanager
    def reading(self, grads: Sequence[Any], zeros: Sequence[int] = ()) -> Iterator[Batch]:
        """Enter the parameters' device, and check a gradient, or None, for each.

        Those whose indices are in `zeros` get a gradient of zero instead.
        """
        with Call(**self._leader) as call:
            grads = list(grads)
            for index in zeros:
                grads[index] = call.xp.zeros_like(self.arrays[index][0])
            yield Batch(self, call, grads)

    def _current_placements(self) -> list[object]:
        return [(value.data_ptr(), value.shape, value.stride()) for value in self._torch_tensors]


class _Group(NamedTuple):
    backend: Backend
    indices: list[int]
    grads: list[Array]


class Batch:
    """One step's gradients, checked, beside the tensors that they will move."""

    def __init__(self, tensors: Tensors, call: Call, grads: Sequence[Any]) -> None:
        self._tensors = tensors
        self._call = call
        self._groups: list[_Group] = []
        read, names, arrays = call.read, tensors.grad_names, tensors.arrays
        for fused, indices in tensors.groups:
            given = [index for index in indices if grads[index] is not None]
            if given:
                checked = [read(names[index], grads[index], arrays[index][0]) for index in given]
                self._groups.append(_Group(call.backend if fused else "generic", given, checked))
        call.refuse_overlaps(tensors.footprint)

    def norm(self) -> float:
        norms = [NORMS.on(backend).global_norm(grads) for backend, _, grads in self._groups]
        return joint_norm(fetch(self._call, norms))

    def measure(self, average: int) -> tuple[float, float, float, float]:
        """`Norms.measure` over all groups, where `average` is b's place among a tensor's arrays."""
        arrays = self._tensors.arrays
        results = [
            NORMS.on(backend).measure(grads, [arrays[index][average] for index in indices])
            for backend, indices, grads in self._groups
        ]
        norms, products, squares, nonzeros = zip(*fetch(self._call, results), strict=True)
        return joint_norm(norms), sum(products), sum(squares), sum(nonzeros)

    def step(
        self,
        keys: Sequence[Key],
        coefficients_for: Callable[[Key, np.dtype[Any]], Coefficients],
        grad_scale: float = 1.0,
    ) -> None:
        """Step each tensor that has a gradient. Tensors with equal `keys` share coefficients."""
        launches = []
        for backend, indices, grads in self._groups:
            rows: dict[Key, int] = {}
            choices = [rows.setdefault(keys[index], len(rows)) for index in indices]
            coefficients = [coefficients_for(key, grads[0].dtype) for key in rows]
            written = [self._tensors.arrays[index] for index in indices]
            launches.append((FIRST_ORDER.on(backend), (coefficients, choices, grads, written)))
        # Coefficients can be refused, so nothing is written until all of them are made.
        for kernels, arguments in launches:
            kernels.step_many(*arguments, grad_scale)

    def mark_written(self, indices: Sequence[int]) -> None:
        """Tell PyTorch which parameters, with their moments, the step has changed."""
        sources = self._tensors.sources
        self._call.will_write([value for index in indices for value in sources[index]])


class Guard(NamedTuple):
    """What to do about a large or non-finite gradient. Both options share one read of it."""

    max_grad_norm: float | None = None
    skip_nonfinite: bool = False

    def checked(self) -> Guard:
        limit = self.max_grad_norm
        if limit is not None:
            limit = _checks.number("max_grad_norm", limit, above=0, finite=False)
        return Guard(limit, _checks.flag("skip_nonfinite", self.skip_nonfinite))

    def inspect(self, batch: Batch) -> tuple[StepInfo, float]:
        """Whether to step, and by what to scale the gradients."""
        if self.max_grad_norm is None and not self.skip_nonfinite:
            return StepInfo(True, None), 1.0
        norm = batch.norm()
        if not self.admits(norm):
            return StepInfo(False, norm), 1.0
        return StepInfo(True, norm), clip_factor(norm, self.max_grad_norm or math.inf)

    def admits(self, norm: float) -> bool:
        """Whether a step may go ahead. A norm that is not finite is skipped, or else an error."""
        if not (math.isfinite(norm) or self.skip_nonfinite):
            raise ValueError(
                f"the gradients' norm is {norm}; it must be finite. Nothing was changed. "
                "Pass skip_nonfinite=True to skip such steps."
            )
        return math.isfinite(norm)
