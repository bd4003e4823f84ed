"""Stepping many tensors at once: the mechanism under every optimizer class, PyTorch's included."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastopt import _checks
from fastopt._intake import Call, RepeatedInputs, is_tensor, mark_changed
from fastopt.first_order.clipping import clip_factor, fetch, joint_norm
from fastopt.first_order.rule import suits_fused_kernels
from fastopt_kernels.interface import Backend
from fastopt_kernels.interface.first_order import FIRST_ORDER, Coefficients
from fastopt_kernels.interface.norms import NORMS
from fastopt_kernels.table import Column

Key = TypeVar("Key", bound=Hashable)


class StepInfo(NamedTuple):
    """What an optimizer's step did.

    Attributes:
        applied: False if the step changed nothing: a gradient was not finite, or all were None.
        grad_norm: The gradients' global norm before clipping, or None if it was not needed.
    """

    applied: bool
    grad_norm: float | None


class _Group(NamedTuple):
    """Tensors that one kernel call can step."""

    fused: bool
    indices: list[int]
    written: list[Column]  # By role: the parameters, and then each of their moments.
    inputs: RepeatedInputs


class Tensors:
    """Parameters and their moments, checked once, and sorted into groups.

    Args:
        tensors: For each parameter, it and then its moments, by their names in errors.
        grad_names: What to call each one's gradient in errors.

    Attributes:
        params: The parameters as NumPy's or CuPy's arrays.
    """

    def __init__(self, tensors: Sequence[Mapping[str, Any]], grad_names: Sequence[str]) -> None:
        self._leader = dict([next(iter(tensors[0].items()))])
        rows = []
        with Call(**self._leader) as call:
            for tensor in tensors:
                (name, value), *moments = tensor.items()
                param = call.written(name, value)
                rows.append((param, *(call.written(*moment, param) for moment in moments)))
            footprint = call.footprint()
            call.nothing_written()
        self.params = [row[0] for row in rows]

        alike: dict[tuple[object, bool, int], list[int]] = {}
        for index, row in enumerate(rows):
            alike.setdefault((row[0].dtype, suits_fused_kernels(row), len(row)), []).append(index)
        self._groups = []
        for (_, fused, _), indices in alike.items():
            written = [Column.of(role) for role in zip(*(rows[i] for i in indices), strict=True)]
            inputs = RepeatedInputs([grad_names[i] for i in indices], written[0], footprint)
            self._groups.append(_Group(fused, indices, written, inputs))

        self._torch_tensors = [v for tensor in tensors for v in tensor.values() if is_tensor(v)]
        params = [next(iter(tensor.values())) for tensor in tensors]
        self._torch_params = {i: param for i, param in enumerate(params) if is_tensor(param)}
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
            values = list(grads)
            for index in zeros:
                values[index] = call.xp.zeros_like(self.params[index])
            yield Batch(call, self._groups, values, partial(self._mark_changed, grads))

    def _mark_changed(self, grads: Sequence[Any]) -> None:
        if self._torch_params:  # The moments are the optimizer's own, and in no autograd graph.
            mark_changed([param for i, param in self._torch_params.items() if grads[i] is not None])

    def _current_placements(self) -> object:
        if not self._torch_tensors:
            return None
        tensor, params = sys.modules["torch"].Tensor, self._torch_params.values()
        addresses = list(map(tensor.data_ptr, self._torch_tensors))
        return addresses, list(map(attrgetter("shape"), params)), list(map(tensor.stride, params))


class _Work(NamedTuple):
    """The tensors of a group that have a gradient."""

    backend: Backend
    indices: list[int]
    grads: Column
    written: list[Column]


class Batch:
    """One step's gradients, checked, beside the tensors that they will move."""

    def __init__(
        self,
        call: Call,
        groups: Sequence[_Group],
        grads: Sequence[Any],
        before_writing: Callable[[], None],
    ) -> None:
        self._before_writing = before_writing
        self._call = call
        self._work: list[_Work] = []
        for fused, indices, written, inputs in groups:
            positions = [i for i, index in enumerate(indices) if grads[index] is not None]
            if positions:
                given = [indices[i] for i in positions]
                checked = inputs.read(call, positions, [grads[index] for index in given])
                backend = call.backend if fused else "generic"
                self._work.append(
                    _Work(backend, given, checked, [c.take(positions) for c in written])
                )

    def norm(self) -> float:
        norms = [NORMS.on(work.backend).global_norm(work.grads) for work in self._work]
        return joint_norm(fetch(self._call, norms))

    def measure(self, average: int) -> tuple[float, float, float, float]:
        """`Norms.measure` over all groups, where `average` is b's place among a tensor's arrays."""
        results = [
            NORMS.on(work.backend).measure(work.grads, work.written[average]) for work in self._work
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
        for backend, indices, grads, written in self._work:
            rows: dict[Key, int] = {}
            choices = [rows.setdefault(keys[index], len(rows)) for index in indices]
            coefficients = [coefficients_for(key, written[0][0].dtype) for key in rows]
            launches.append((FIRST_ORDER.on(backend), (coefficients, choices, grads, written)))
        # Coefficients can be refused, so nothing is written until all of them are made.
        self._before_writing()
        for kernels, arguments in launches:
            kernels.step_many(*arguments, grad_scale)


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
            raise _checks.NonFiniteError(
                f"the gradients' norm is {norm}; it must be finite. Nothing was changed. "
                "Pass skip_nonfinite=True to skip such steps."
            )
        return math.isfinite(norm)
