import itertools
import shutil
import signal
import subprocess
import sys

import pytest

from fastopt import studies
from tests.support.study_helpers import (
    ROOT,
    assert_same_bits,
    figures,
    in_parts,
    normal,
    small_samples,
)

pytestmark = small_samples


def run(kind, grad=normal, x=(1.0, 2.0), **options):
    estimators = {"plain": grad, "parts": in_parts}
    options = {"seed": 3, "reference": lambda x: x} | options
    if kind == "measure":
        return studies.measure(estimators, x, **{"n_samples": 400} | options)
    defaults = {"replicates": 2, "lr": 0.1, "objective": sum, "n_variance_samples": 4}
    return studies.compare(estimators, x, 50, **defaults | options)


class Counted:
    """`normal`, but for one call that raises."""

    def __init__(self, interrupted_at=None):
        self.calls, self.interrupted_at = 0, interrupted_at

    def __call__(self, x, rng):
        self.calls += 1
        if self.calls == self.interrupted_at:
            raise KeyboardInterrupt
        return normal(x, rng)


each_kind = pytest.mark.parametrize("kind", ["measure", "compare"])


@each_kind
def test_an_interrupted_study_goes_on_to_the_same_bits(kind, tmp_path):
    path = tmp_path / "study.npz"
    with pytest.raises(KeyboardInterrupt):
        run(kind, Counted(interrupted_at=300), checkpoint=path)
    for most_calls in (300, 1):  # The rest of the study, and then only the witness.
        grad = Counted()
        assert_same_bits(run(kind, grad, checkpoint=path, seed=None), run(kind))
        assert 0 < grad.calls <= most_calls


@each_kind
def test_a_killed_study_goes_on_to_the_same_bits(kind, tmp_path):
    path = tmp_path / "study.npz"
    script = f"""
import itertools, os, signal
from tests.studies.test_checkpoints import normal, run
calls = itertools.count()
def grad(x, rng):
    if next(calls) == 300:
        os.kill(os.getpid(), signal.SIGKILL)
    return normal(x, rng)
run({kind!r}, grad, checkpoint={str(path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    grad = Counted()
    assert_same_bits(run(kind, grad, checkpoint=path), run(kind))
    assert grad.calls < 400


@each_kind
def test_a_checkpoint_of_format_1_still_opens(kind, tmp_path):
    path = shutil.copy(ROOT / "tests" / "data" / "state" / f"studies_{kind}.npz", tmp_path)
    grad = Counted()
    resumed, unbroken = figures(run(kind, grad, checkpoint=path)), figures(run(kind))
    assert 1 < grad.calls < 400
    # The file's first steps were rounded by another machine.
    for name, quantity in itertools.product(resumed, ("mean_variance", "variance", "bias")):
        assert resumed[name][quantity] == pytest.approx(unbroken[name][quantity], rel=1e-9)


@each_kind
def test_a_checkpoint_from_other_settings_is_refused_and_kept(kind, tmp_path):
    path = tmp_path / "study.npz"
    run(kind, checkpoint=path)
    before = path.read_bytes()
    changes = [
        ({"seed": 4}, "seed was 3 and is now 4"),
        ({"x": (1.0, 2.5)}, "x differs"),
        ({"n_samples": 2}, "n_samples"),
        ({"reference": "parts"}, "reference"),
        ({"grad": lambda x, rng: 2 * normal(x, rng)}, "'plain' now gives other samples"),
    ]
    if kind == "compare":
        changes += [({"lr": 0.2}, "lr"), ({"replicates": 3}, "replicates")]
        changes += [({"drive": "plain"}, "drive")]
    for change, message in changes:
        with pytest.raises(ValueError, match=f"other settings: .*{message}"):
            run(kind, checkpoint=path, **change)
    with pytest.raises(ValueError, match="of kind"):
        run("measure" if kind == "compare" else "compare", checkpoint=path)
    assert path.read_bytes() == before

    path.write_bytes(before[: len(before) // 2])
    with pytest.raises(ValueError, match="truncated"):
        run(kind, checkpoint=path)
