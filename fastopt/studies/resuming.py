"""A study's checkpoint, which also notices when one of the user's functions has changed.

Functions cannot be compared across processes, but what they return can. So the file holds some of
their latest results, to compute again on resuming.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastopt._state.checkpoint import Checkpoint
from fastopt._state.fields import SavedFields
from fastopt._workers import Pool
from fastopt.studies.drawing import Batches, Request
from fastopt.studies.plan import Plan
from fastopt.studies.result import ReliabilityWarning
from fastopt_kernels.arrays import Array, to_host

Witness = dict[str, Any]

# A later release may go on from the file, and the baseline only affects the report.
_NEVER_BINDING = ("fastopt", "baseline")


def witness(plan: Plan, request: Request, batches: Batches, exact: Array | None) -> Witness:
    """The least request that repeats the first samples of this one, with its results."""
    start, stop = request.cuts[:2]
    return {
        "seed": request.seed,
        "x": np.array(to_host(request.x)),
        "step": request.step,
        "start": start,
        "stop": stop if plan.batched else start + 1,
        "rows": {name: np.array(to_host(each.samples.total[0])) for name, each in batches.items()},
        "exact": exact,
    }


class SavedStudy:
    """Ties a study to its checkpoint file.

    Args:
        free: The settings that may differ from the file's, as the caller checks them itself.

    Attributes:
        progress: What was saved, or None if the study starts afresh.
    """

    def __init__(
        self,
        file: Checkpoint,
        plan: Plan,
        settings: Mapping[str, Any],
        x: Array,
        *,
        free: Sequence[str],
    ) -> None:
        self._file, self._plan = file, plan
        binding = {key: settings[key] for key in settings if key not in (*_NEVER_BINDING, *free)}
        state = file.resume({"estimators": plan.names, "x": x.reshape(plan.space.shape), **binding})
        self.progress: SavedFields | None = None
        self._witnesses: list[SavedFields] = []
        if state is not None:
            saved = SavedFields(state, name=f"checkpoint {file.path}")
            self.progress = saved.section("progress")
            self._witnesses = saved.sections("witnesses", saved.count("n_witnesses"))

    def due(self) -> bool:
        return self._file.due()

    def refusal(self, difference: str) -> ValueError:
        return self._file.refusal(difference)

    def save(self, progress: Mapping[str, Any], witnesses: Sequence[Witness]) -> None:
        self._file.save(
            {"progress": progress, "witnesses": list(witnesses), "n_witnesses": len(witnesses)}
        )

    def require_same_functions(self, pool: Pool) -> None:
        """Refuse an estimator or an exact gradient that no longer gives what the witnesses hold."""
        plan, space = self._plan, self._plan.space

        def first_sample(request: Request) -> Array:
            (batches,) = pool.map([request])
            return to_host(batches[request.names[0]].samples.total[0])

        for saved in self._witnesses:
            x = space.xp.asarray(saved.array("x", shape=(space.size,), dtype=space.dtype))
            rows, cuts = saved.section("rows"), (saved.count("start"), saved.count("stop"))
            for name in rows.entries:
                request = Request((name,), saved.count("seed"), x, saved.count("step"), cuts)
                before = rows.array(name, shape=(space.size,), dtype=space.dtype)
                self.require_same(f"estimator {name!r}", before, partial(first_sample, request))
            if plan.exact is not None:
                before = saved.array("exact", shape=(space.size,))
                self.require_same("reference", before, partial(plan.exact_gradient, x))

    def require_same(self, name: str, before: Any, compute: Callable[[], Any]) -> None:
        """Refuse a function that gives another result than before, unless it never repeats one."""
        changed = f"{name} now gives other results, so it or its data have changed"
        if self._file.confirms(before, compute, self._plan.space.dtype, changed=changed):
            return
        warnings.warn(
            f"{name} does not repeat its own results, so it cannot be checked against the "
            "checkpoint, and the resumed study will differ from an unbroken one",
            ReliabilityWarning,
            stacklevel=2,
        )
