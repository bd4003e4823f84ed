"""Whole variance studies."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from typing import Any, Literal

import numpy as np

from fastopt import studies
from fastopt_bench.memory import watch
from fastopt_bench.registry import Case, Contest, Report, Size, Trial, operation
from fastopt_bench.targets import AtMost


@operation(
    Case(once=True, steps=Size(1_000, tiny=3, power=0)),
    Case(AtMost("seconds", 30), once=True, long=True, steps=Size(10_000, tiny=4, power=0)),
)
def variance_study(steps: int) -> Contest:
    """One batched replicate of the change-point study: three estimators, 16 samples a step."""
    problem = studies.ChangePoint(studies.coal_disasters())

    def study(steps: int) -> Report:
        with warnings.catch_warnings(action="ignore", category=studies.ReliabilityWarning):
            result = studies.compare(
                problem.batched_estimators,
                problem.x0,
                steps,
                replicates=1,
                reference=problem.gradient,
                objective=problem.elbo,
                maximize=True,
                lr=0.001,
                n_variance_samples=16,
                batched=True,
                seed=0,
                progress=False,
            )
        return Report(figures={"boundary_elbo": problem.elbo(result["boundary"].runs[0].x)})

    def ours() -> Trial:
        study(2)  # Loads the kernels, as a case that runs once gets no warm-up.
        return Trial(lambda: study(steps))

    return Contest(ours)


@operation(Case(AtMost("seconds", 30), once=True, long=True, steps=Size(1_000, tiny=1, power=0)))
def study_command(steps: int) -> Contest:
    """`fastopt study` with its defaults, in a new process whose kernel cache is empty."""
    command = [sys.executable, "-m", "fastopt", "study", "--steps", str(steps)]

    def run() -> None:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)

    return Contest(lambda: Trial(run))


@operation(
    *(
        Case(
            AtMost("bytes_per_parameter", 100),
            AtMost("bookkeeping_share", 0.5),
            once=True,
            long=True,
            n=Size(1_000_000),
            samples=Size(samples, tiny=samples // 8, power=0),
            reference="exact",
        )
        # With 16, setting up the sums and summarising them count for much.
        for samples in (16, 64)
    ),
    *(
        Case(
            AtMost("bytes_per_parameter", most),
            once=True,
            long=True,
            n=Size(1_000_000),
            samples=Size(16, tiny=8, power=0),
            **settings,
        )
        # Batches add 32 bytes of sums for the calls' means, and a Tracker 60 for its records.
        for most, settings in [
            (100, {"reference": "estimator"}),
            (130, {"reference": "exact", "kind": "batched"}),
            (150, {"reference": "exact", "kind": "tracker"}),
        ]
    ),
)
def large_study(
    n: int,
    samples: int,
    reference: Literal["exact", "estimator"],
    kind: Literal["measure", "batched", "tracker"] = "measure",
    dtype: Literal["float32", "float64"] = "float32",
) -> Contest:
    """`measure`, or two records of a `Tracker`, of two normal estimators of n parameters.

    The bookkeeping is all the time outside the estimators, as a share of that inside them. The
    bytes are the peak, with the result, for each parameter and estimator.
    """
    x, drawing = np.zeros(n, dtype), []

    def normal(x: Any, rng: np.random.Generator, *rows: int) -> Any:
        began = time.perf_counter()
        sample = rng.standard_normal((*rows, x.size), dtype=x.dtype)
        drawing.append(time.perf_counter() - began)
        return sample

    def study(samples: int) -> None:
        with warnings.catch_warnings(action="ignore", category=studies.ReliabilityWarning):
            estimators = {"a": normal, "b": normal}
            options: dict[str, Any] = {"n_samples": samples, "seed": 0, "progress": False}
            options["reference"] = np.copy if reference == "exact" else "a"
            if kind == "tracker":
                tracker = studies.Tracker(estimators, **options)
                for step in range(2):
                    tracker.record(step, x)
                tracker.result()
            else:
                studies.measure(estimators, x, batched=kind == "batched", **options)

    def ours() -> Trial:
        study(2)  # Loads the kernels.
        with watch("cpu") as peak:
            study(min(samples, 16))

        def run() -> Report:
            drawing.clear()
            began = time.perf_counter()
            study(samples)
            share = (time.perf_counter() - began) / sum(drawing) - 1
            each = (peak.extra_bytes or 0) / (2 * n)
            return Report(figures={"bookkeeping_share": share, "bytes_per_parameter": each})

        return Trial(run)

    return Contest(ours)
