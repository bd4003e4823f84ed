"""One dense layer under K-BFGS: its state, its step and its curvature updates.

Names follow the paper: M is the averaged gradient, A the second moment of the inputs, and H_a and
H_g are the inverse Hessian's Kronecker factors on the side of the inputs and of the outputs.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastopt import _checks
from fastopt._state.fields import SavedFields
from fastopt.kbfgs.inverses import DenseInverse, Inverse, new_inverse, read_like
from fastopt.kbfgs.workspace import AVERAGING, Method, Workspace
from fastopt.quasi_newton.damping import double_damping
from fastopt_kernels.arrays import Array, ieee_silently, namespace

_TINY = float(np.finfo("float64").tiny)


class UpdateCounts(NamedTuple):
    """What became of one layer's curvature pairs.

    Attributes:
        steps: The steps that the layer took. Each offers one pair to H_g and one to H_a.
        output_skipped: Pairs that H_g turned down.
        input_skipped: Pairs that H_a turned down.
        powell_damped: Pairs for H_g whose s was changed by Powell's damping.
        modified_damped: Pairs for H_g whose y was changed by the modified damping.
    """

    steps: int = 0
    output_skipped: int = 0
    input_skipped: int = 0
    powell_damped: int = 0
    modified_damped: int = 0


class LayerShape(NamedTuple):
    """A layer's name for errors, its widths, and whether a bias follows its input columns."""

    name: str
    outputs: int
    inputs: int
    has_bias: bool

    @property
    def columns(self) -> int:
        return self.inputs + self.has_bias


class Means(NamedTuple):
    """A pass's float64 means over the batch. That of h ends in a 1 if the layer has a bias."""

    h: Array
    a: Array
    delta: Array


@dataclass
class LayerState:
    """All that a layer carries from one step to the next."""

    M: Array
    A: Array
    H_a: Inverse
    H_g: Inverse
    s_bar: Array
    y_bar: Array
    warm: bool
    counts: UpdateCounts


class Layer:
    """A layer's state, and the spare buffers that let a step be abandoned.

    A step builds the next M and A beside the current ones, and keeps a copy of the weights. Only
    `finish_step` changes `state`. A layer's `blocks` are its weight matrix and its bias, or one
    of the two, each as a matrix.
    """

    def __init__(self, shape: LayerShape, blocks: list[Array], method: Method) -> None:
        xp, dtype = namespace(blocks[0]), method.dtype
        self.shape, self._method = shape, method
        self.state = LayerState(
            M=xp.zeros((shape.outputs, shape.columns), dtype),
            A=xp.zeros((shape.columns, shape.columns), dtype),
            H_a=new_inverse(xp, shape.columns, method.input_memory, dtype),
            H_g=new_inverse(xp, shape.outputs, method.memory, dtype),
            s_bar=xp.zeros(shape.outputs, "float64"),
            y_bar=xp.zeros(shape.outputs, "float64"),
            warm=False,
            counts=UpdateCounts(),
        )
        self.next_M, self.next_A = xp.empty_like(self.state.M), xp.empty_like(self.state.A)
        self.backups = [xp.empty(block.shape, block.dtype) for block in blocks]

    def input_averaging(self) -> float:
        """The share of A that this step keeps."""
        if self.state.counts.steps or self._method.full_batch:
            return AVERAGING
        return 1.0 if self.state.warm else 0.0

    def finish_warm_start(self) -> None:
        self.state.A, self.next_A = self.next_A, self.state.A
        self.state.warm = True

    def descend(self, blocks: list[Array], work: Workspace, fault: Array) -> None:
        """W ← W − lr · H_g M H_a."""
        state = self.state
        if not state.counts.steps and isinstance(state.H_a, DenseInverse):
            # Before a layer's first step nothing reads H_a, so this needs no undoing.
            state.H_a.invert(self.next_A, math.sqrt(work.rates.damping))
        half, direction = (work.scratch(which, *state.M.shape) for which in (0, 1))
        state.H_g.multiply_left(self.next_M, half, work.products)
        state.H_a.multiply_right(half, direction, work.products)
        offset = 0
        for block in blocks:
            work.kernels.descend(block, direction, offset, work.lr, fault)
            offset += block.shape[1]

    def finish_step(self, before: Means, after: Means, work: Workspace) -> None:
        """Adopt the next M and A, and offer each factor its pair."""
        state = self.state
        state.M, self.next_M = self.next_M, state.M
        state.A, self.next_A = self.next_A, state.A
        output_updated, powell, modified = self._update_output_factor(before, after, work)
        input_updated = self._update_input_factor(before, work)
        events = (True, not output_updated, not input_updated, powell, modified)
        state.counts = UpdateCounts(*map(sum, zip(state.counts, events, strict=True)))

    @ieee_silently
    def _update_output_factor(
        self, before: Means, after: Means, work: Workspace
    ) -> tuple[bool, bool, bool]:
        state, dtype = self.state, self._method.dtype
        keep = 0.0 if self._method.full_batch else AVERAGING
        state.s_bar = _averaged(state.s_bar, before.a - after.a, keep)
        state.y_bar = _averaged(state.y_bar, before.delta - after.delta, keep)
        pair = double_damping(
            state.s_bar.astype(dtype),
            state.y_bar.astype(dtype),
            state.H_g.H,
            mu2=math.sqrt(work.rates.damping),
        )
        updated = state.H_g.update(pair.s, pair.y, before.delta.astype(dtype))
        return updated, bool(pair.theta_s < 1), bool(pair.theta_y < 1)

    @ieee_silently
    def _update_input_factor(self, before: Means, work: Workspace) -> bool:
        """The pair is exact, y = (A + √λ I) s, so it needs no damping."""
        state = self.state
        mean = before.h.astype(self._method.dtype)
        s = work.xp.empty_like(mean)
        state.H_a.multiply_left(mean[:, None], s[:, None], work.products)
        y = work.products.matmul(state.A, s) + math.sqrt(work.rates.damping) * s
        return state.H_a.update(s, y, mean if isinstance(state.H_a, DenseInverse) else None)

    def state_dict(self) -> dict[str, Any]:
        state = self.state
        return {
            "M": state.M.copy(),
            "A": state.A.copy(),
            "H_a": state.H_a.saved() if state.counts.steps else None,
            "H_g": state.H_g.saved(),
            "s_bar": state.s_bar.copy(),
            "y_bar": state.y_bar.copy(),
            "warm": state.warm,
            "counts": state.counts._asdict(),
        }

    def read_state(self, saved: SavedFields) -> LayerState:
        """A checked copy of a saved state, on this layer's device. Nothing is changed."""
        xp, method, shape = namespace(self.next_M), self._method, self.shape
        counts = UpdateCounts(*map(saved.section("counts").count, UpdateCounts._fields))
        H_a = new_inverse(xp, shape.columns, method.input_memory, method.dtype)
        H_g = new_inverse(xp, shape.outputs, method.memory, method.dtype)
        if counts.steps:
            H_a.load(saved, "H_a")
        H_g.load(saved, "H_g")
        return LayerState(
            M=read_like(saved, "M", self.state.M),
            A=read_like(saved, "A", self.state.A),
            H_a=H_a,
            H_g=H_g,
            s_bar=read_like(saved, "s_bar", self.state.s_bar),
            y_bar=read_like(saved, "y_bar", self.state.y_bar),
            warm=_checks.flag(f"{saved.name}['warm']", saved["warm"]),
            counts=counts,
        )


def _averaged(average: Array, value: Array, keep: float) -> Array:
    average = keep * average + (1 - keep) * value
    return namespace(average).where(abs(average) < _TINY, 0, average)
