"""What the tests of the studies share."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from fastopt import studies

ROOT = Path(__file__).resolve().parents[2]
TEXT_MESSAGES = ROOT.parent / "shared" / "reference" / "text_messages.csv"

small_samples = pytest.mark.filterwarnings("ignore::fastopt.studies.ReliabilityWarning")


def point(mu, sigma):
    return np.column_stack([mu, np.log(np.expm1(sigma))]).ravel()


NEAR_THE_FIT = point([3.2, 2.9, -0.4], [0.1, 0.1, 0.3])


def text_messages():
    """The change-point model on Davidson-Pilon's counts, which the project does not ship."""
    if not TEXT_MESSAGES.is_file():
        pytest.skip("the text-message counts are not beside this checkout")
    counts = np.loadtxt(TEXT_MESSAGES, delimiter=",", skiprows=1, usecols=1)
    return studies.ChangePoint(counts, stride=2)


def normal(x, rng):
    return x + rng.standard_normal(x.shape)


def in_parts(x, rng):
    return {"signal": x, "noise": 3 * rng.standard_normal(x.shape)}


def normal_rows(x, rng, k):
    return x + rng.standard_normal((k, *x.shape))


def held(intervals, truth):
    """The share of the intervals that hold the truth."""
    return np.mean([low <= truth <= high for _, low, high in intervals])


def figures(study):
    """Every number of a study but its times, as a tree to compare bit for bit."""
    tree = {name: dataclasses.asdict(estimate) for name, estimate in study.items()}
    for fields in tree.values():
        del fields["seconds_per_sample"], fields["variance_times_seconds"]
    return tree


def assert_same_bits(one, other):
    np.testing.assert_equal(figures(one), figures(other))
    assert (one.settings, one.warnings) == (other.settings, other.warnings)
