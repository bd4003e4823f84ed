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
    Case(
        AtMost("bytes_per_parameter", 100),
        once=True,
        long=True,
        n=Size(1_000_000),
        samples=Size(16, tiny=8, power=0),
        reference="estimator",
    ),
)
def large_study(
    n: int,
    samples: int,
    reference: Literal["exact", "estimator"],
    dtype: Literal["float32", "float64"] = "float32",
) -> Contest:
    """`measure` of two normal estimators of n parameters, with a reference.

    The bookkeeping is all the time outside the estimators, as a share of that inside them. The
    bytes are the peak, with the result, for each parameter and estimator.
    """
    x, drawing = np.zeros(n, dtype), []

    def normal(x: Any, rng: np.random.Generator) -> Any:
        began = time.perf_counter()
        sample = rng.standard_normal(x.size, dtype=x.dtype)
        drawing.append(time.perf_counter() - began)
        return sample

    def study(samples: int) -> None:
        with warnings.catch_warnings(action="ignore", category=studies.ReliabilityWarning):
            options: dict[str, Any] = {"seed": 0, "progress": False}
            options["reference"] = np.copy if reference == "exact" else "a"
            studies.measure({"a": normal, "b": normal}, x, n_samples=samples, **options)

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
