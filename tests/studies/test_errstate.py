"""The caller's floating-point settings apply to the caller's functions, and to nothing of ours."""

import numpy as np
import pytest

import fastopt
from fastopt import studies
from tests.support.study_helpers import assert_same_bits, point, small_samples

pytestmark = small_samples


@pytest.mark.parametrize(
    ("problem", "x"),
    [
        (studies.OneJump(), [40.0]),
        (studies.ObliqueJump(), point([9, 0], [0.01, 0.01])),
        (studies.ChangePoint(studies.coal_disasters()), point([1, 0, -0.4], [0.1, 0.1, 0.01])),
    ],
    ids=["one jump", "oblique jump", "change point"],
)
def test_the_built_in_problems_underflow_quietly(problem, x):
    def study():
        options = {"reference": problem.gradient, "objective": problem.elbo, "batched": True}
        return studies.compare(problem.batched_estimators, x, 2, replicates=2, seed=0, **options)

    with np.errstate(all="raise"):
        strict = study()
    assert_same_bits(strict, study())


@pytest.mark.parametrize("scale", [0, 1e-200, 1e-100, 1e100])
def test_inference_and_reports_are_quiet_at_any_scale(scale):
    def study():
        estimators = {"g": lambda x, rng: scale * rng.uniform(1, 2, 2), "still": lambda x, rng: x}
        return studies.measure(estimators, [0.0, 1.0], n_samples=20, reference=np.copy, seed=0)

    with np.errstate(all="raise"):
        strict = study()
        reports = [str(strict), strict._repr_html_(), strict.to_csv(), strict.to_json()]
    assert_same_bits(strict, study())
    assert all("still" in report for report in reports)


def test_an_estimator_runs_under_the_callers_settings():
    with np.errstate(all="raise"), pytest.raises(fastopt.SamplingError, match="FloatingPointError"):
        studies.measure({"g": lambda x, rng: x * 1e-300}, [1e-300], n_samples=2)
