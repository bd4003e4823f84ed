"""Whole variance studies."""

import os
import subprocess
import sys
import tempfile
import warnings

from fastopt import studies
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
