"""Saving and resuming one run of the sampling loop."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastopt._state.checkpoint import Checkpoint
from fastopt._state.fields import SavedFields
from fastopt.stochastic.parallel import Draw
from fastopt.stochastic.samples import Samples
from fastopt.stochastic.space import Space
from fastopt.stochastic.walk import Walk
from fastopt_kernels.arrays import Array, to_host


class SavedWalk:
    """Ties a walk to its checkpoint.

    A function cannot be compared with the one of an earlier process, but its results can. So the
    file also holds a witness, the first sample of the latest step, to draw again on resuming.
    """

    def __init__(self, checkpoint: Checkpoint, walk: Walk, space: Space) -> None:
        self._checkpoint, self._walk, self._space = checkpoint, walk, space
        self._saved_step = 0
        self._witness: tuple[int, Array, Array] | None = None  # A step, its point and its sample.
        self._loaded_witness: tuple[int, Array, Array] | None = None

    def resume(self, settings: Mapping[str, Any], steps: int) -> None:
        """Move the walk to the saved step, if there is a file."""
        state = self._checkpoint.resume(settings)
        if state is None:
            return
        saved, space = SavedFields(state, name=f"checkpoint {self._checkpoint.path}"), self._space
        witness = saved.section("witness")
        x, sample = (
            witness.array(key, shape=(space.size,), dtype=space.dtype) for key in ("x", "sample")
        )
        self._loaded_witness = (witness.count("step", at_least=1), space.xp.asarray(x), sample)
        self._walk.load_state_dict(saved["walk"])
        self._saved_step = self._walk.step
        if self._saved_step > steps:
            raise self._checkpoint.refusal(
                f"it is at step {self._saved_step}, but steps is {steps}"
            )

    def require_same_function(self, draw: Draw) -> None:
        """Refuse a gradient function that no longer gives the saved witness."""
        if self._loaded_witness is None:
            return
        step, x, saved = self._loaded_witness
        if self._checkpoint.confirms(
            saved,
            lambda: to_host(draw(x, step).total[0]),
            saved.dtype,
            changed=f"grad has changed, and gives other samples at step {step}",
        ):
            return
        warnings.warn(
            "grad draws from something other than its rng argument, so it cannot be checked "
            "against the checkpoint, and the resumed run will differ from an unbroken one",
            RuntimeWarning,
            stacklevel=3,
        )

    def after_step(self, step: int, x: Array, samples: Samples) -> None:
        """Take note of the step just finished, which started at `x`, and save if it is time."""
        if self._checkpoint.path is not None:
            self._witness = (step, x, samples.total[0].copy())
            if self._checkpoint.due():
                self._save()

    @contextmanager
    def saving_at_exit(self) -> Iterator[None]:
        """A block whose finished steps are saved on every way out."""
        try:
            yield
        finally:
            self._save()

    def _save(self) -> None:
        """Write the file, unless it already has every step."""
        if self._witness is not None and self._walk.step != self._saved_step:
            witness = dict(zip(("step", "x", "sample"), self._witness, strict=True))
            self._checkpoint.save({"walk": self._walk.state_dict(), "witness": witness})
            self._saved_step = self._walk.step
