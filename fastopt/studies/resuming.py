"""A study's checkpoint, which also notices when the estimators have changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastopt._saved_fields import SavedFields
from fastopt.stochastic.checkpoint import Checkpoint
from fastopt.stochastic.pools import Pool
from fastopt.studies.drawing import Batches, Request
from fastopt.studies.plan import Plan
from fastopt_kernels.arrays import Array, to_host

Witness = dict[str, Any]


def witness(plan: Plan, request: Request, batches: Batches) -> Witness:
    """The least request that repeats the first samples of this one, with those samples.

    Functions cannot be compared across processes, but what they return can.
    """
    start, stop = request.cuts[:2]
    return {
        "seed": request.seed,
        "x": np.array(to_host(request.x)),
        "step": request.step,
        "start": start,
        "stop": stop if plan.batched else start + 1,
        "rows": {name: np.array(to_host(each.samples.total[0])) for name, each in batches.items()},
    }


class SavedStudy:
    """Ties a study to its checkpoint file.

    Attributes:
        progress: What was saved, or None if the study starts afresh.
    """

    def __init__(self, file: Checkpoint, plan: Plan, settings: Mapping[str, Any], x: Array) -> None:
        self._file, self._plan = file, plan
        # A later release may go on from this file, and the baseline only affects the report.
        binding = {key: settings[key] for key in settings if key not in ("fastopt", "baseline")}
        state = file.resume({"estimators": plan.names, "x": x.reshape(plan.space.shape), **binding})
        self.progress: SavedFields | None = None
        self._witnesses: list[SavedFields] = []
        if state is not None:
            saved = SavedFields(state, name=f"checkpoint {file.path}")
            self.progress = saved.section("progress")
            self._witnesses = saved.sections("witnesses", saved.count("n_witnesses"))

    def due(self) -> bool:
        return self._file.due()

    def save(self, progress: Mapping[str, Any], witnesses: Sequence[Witness]) -> None:
        self._file.save(
            {"progress": progress, "witnesses": list(witnesses), "n_witnesses": len(witnesses)}
        )

    def require_same_estimators(self, pool: Pool) -> None:
        """Draw the saved witnesses again, and refuse an estimator that now gives another."""
        space = self._plan.space
        for saved in self._witnesses:
            x = space.xp.asarray(saved.array("x", shape=(space.size,), dtype=space.dtype))
            rows, cuts = saved.section("rows"), (saved.count("start"), saved.count("stop"))
            request = Request(
                tuple(saved["rows"]), saved.count("seed"), x, saved.count("step"), cuts
            )
            (batches,) = pool.map([request])
            for name, batch in batches.items():
                before = rows.array(name, shape=(space.size,), dtype=space.dtype)
                # Rounding may differ, as it does between machines and between thread counts.
                tolerance = np.finfo(before.dtype).eps ** 0.5 * np.abs(before).max()
                if not np.allclose(to_host(batch.samples.total[0]), before, rtol=0, atol=tolerance):
                    raise self._file.refusal(
                        f"estimator {name!r} now gives other samples, so it or its data have "
                        "changed, or it draws from something other than its rng argument"
                    )
