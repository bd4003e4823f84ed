import itertools
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import fastopt
from fastopt import studies
from tests.support.study_helpers import (
    ROOT,
    assert_same_bits,
    figures,
    in_parts,
    normal,
    normal_rows,
    small_samples,
)

pytestmark = small_samples


def run(kind, grad=normal, x=(1.0, 2.0), **options):
    estimators = {"plain": grad, "parts": in_parts}
    options = {"seed": 3, "reference": lambda x: x} | options
    if kind == "measure":
        return studies.measure(estimators, x, **{"n_samples": 400} | options)
    defaults = {"steps": 50, "replicates": 2, "lr": 0.1, "n_variance_samples": 4}
    return studies.compare(estimators, x, **defaults | {"objective": lambda x: x.sum()} | options)


class Counted:
    """`normal`, but for one call that raises."""

    def __init__(self, interrupted_at=None):
        self.calls, self.interrupted_at = 0, interrupted_at

    def __call__(self, x, rng):
        self.calls += 1
        if self.calls == self.interrupted_at:
            raise KeyboardInterrupt
        return normal(x, rng)


WITNESSES = 256 + 64  # The most samples that a resumed study draws again.
LONG = {"measure": {"n_samples": 600}, "compare": {"steps": 80}}
each_kind = pytest.mark.parametrize("kind", ["measure", "compare"])


@each_kind
def test_an_interrupted_study_goes_on_to_the_same_bits(kind, tmp_path):
    path, unbroken = tmp_path / "study.npz", Counted()
    expected = run(kind, unbroken, **LONG[kind])
    with pytest.raises(KeyboardInterrupt):
        run(kind, Counted(interrupted_at=unbroken.calls - 10), checkpoint=path, **LONG[kind])
    for most_calls in (unbroken.calls - 1, WITNESSES):  # The rest of the study, and then none.
        grad = Counted()
        assert_same_bits(run(kind, grad, checkpoint=path, seed=None, **LONG[kind]), expected)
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
    assert fastopt.load_state(path)["kind"] == f"studies.{kind}"
    assert_same_bits(run(kind, checkpoint=path), run(kind))


@pytest.mark.parametrize(("batched", "sizes"), [(False, (9, 100, 128, 150)), (True, (1100, 2500))])
def test_a_finished_study_takes_more_samples(batched, sizes, tmp_path):
    def measure(n_samples, **options):
        estimators = {"g": normal_rows if batched else grad}
        options |= {"n_samples": n_samples, "batched": batched, "reference": lambda x: x}
        return studies.measure(estimators, [1.0, 2.0], seed=0, **options)

    for n_samples in sizes:
        grad = Counted()
        extended = measure(n_samples, checkpoint=tmp_path / "study.npz")
        calls = grad.calls
        assert_same_bits(extended, measure(n_samples, batch_size=32 if batched else None))
    assert calls - (150 - 128) <= WITNESSES


def test_a_finished_study_takes_more_steps_and_keeps_its_spacing(tmp_path):
    path, grad = tmp_path / "study.npz", Counted()
    run("compare", steps=10, record_every=4, checkpoint=path)
    extended = run("compare", grad, steps=23, checkpoint=path)
    assert_same_bits(extended, run("compare", steps=23, record_every=4))
    assert grad.calls == 10 * 4 + 13 * 2 * 4


def test_a_function_that_never_repeats_itself_resumes_with_a_warning(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "study.npz"
    options = {"objective": lambda x: rng.normal(), "checkpoint": path}
    run("compare", steps=2, **options)
    with pytest.warns(studies.ReliabilityWarning, match="objective does not repeat its own"):
        assert run("compare", steps=3, **options).settings["steps"] == 3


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
        ({"grad": lambda x, rng: 2 * normal(x, rng)}, "'plain' now gives other results"),
        ({"reference": lambda x: 2 * x}, "reference now gives other results"),
    ]
    if kind == "compare":
        changes += [({"lr": 0.2}, "lr"), ({"replicates": 3}, "replicates")]
        changes += [({"drive": "plain"}, "drive"), ({"record_every": 2}, "record_every was 1")]
        changes += [({"steps": 49}, "it is at step 50, but steps is 49")]
        # These two agree with the saved functions at the start, and differ only along the way.
        changes += [({"reference": lambda x: np.array([1.0, 2.0])}, "reference now gives")]
        changes += [({"objective": lambda x: 3.0}, "objective now gives other results")]
    for change, message in changes:
        with pytest.raises(ValueError, match=f"other settings: .*{message}"):
            run(kind, checkpoint=path, **change)
    with pytest.raises(ValueError, match="of kind"):
        run("measure" if kind == "compare" else "compare", checkpoint=path)
    assert path.read_bytes() == before

    path.write_bytes(before[: len(before) // 2])
    with pytest.raises(ValueError, match="truncated"):
        run(kind, checkpoint=path)
