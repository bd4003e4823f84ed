"""Studies on real processes and on a real Dask cluster."""

import copy
import os
import signal
import sys

import pytest

import fastopt
from fastopt import studies
from tests.support.cluster import local_cluster
from tests.support.study_helpers import assert_same_bits, in_parts, normal, small_samples

pytestmark = small_samples

TOY = studies.ObliqueJump()


def at_point(estimators=TOY.estimators, **options):
    options = {"n_samples": 150, "reference": TOY.gradient, "seed": 1} | options
    return studies.measure({**estimators}, TOY.x0, **options)


def along_paths(estimators=TOY.batched_estimators, **options):
    defaults = {"replicates": 2, "reference": TOY.gradient, "batched": True, "seed": 1}
    defaults |= {"objective": lambda x: TOY.elbo(x), "lr": lambda step: 0.1 / step}
    return studies.compare(estimators, TOY.x0, 10, **defaults | options)


STUDIES = {
    "samples": lambda **options: at_point({**TOY.estimators, "parts": in_parts}, **options),
    "batches": lambda **options: at_point(
        TOY.batched_estimators, n_samples=2500, batched=True, **options
    ),
    "paths": along_paths,
    "one path": lambda **options: along_paths(
        TOY.estimators, batched=False, replicates=1, drive="boundary", **options
    ),
}


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_processes_give_the_serial_bits(study):
    assert_same_bits(study(workers=2), study())


def test_a_cluster_gives_the_serial_bits_even_if_a_worker_is_killed(tmp_path):
    killed, parent, reparam = tmp_path / "killed", os.getpid(), TOY.batched_estimators["reparam"]

    def deadly(x, rng, k):
        if os.getpid() != parent and (x != TOY.x0).any():
            try:
                killed.touch(exist_ok=False)
            except FileExistsError:
                pass
            else:
                os.kill(os.getpid(), signal.SIGKILL)
        return reparam(x, rng, k)

    estimators = {**TOY.batched_estimators, "reparam": deadly}
    with local_cluster(n_workers=2) as client:
        for study in STUDIES.values():
            assert_same_bits(study(workers=client), study())
        assert_same_bits(along_paths(estimators, workers=client), along_paths())
        assert killed.exists()
        assert len(client.nthreads()) == 1


def test_a_dead_process_is_an_error():
    with pytest.raises(fastopt.SamplingError) as caught:
        at_point({"g": normal, "deadly": lambda x, rng: os._exit(7)}, workers=2)
    assert (caught.value.exit_code, caught.value.partial) == (7, None)


def worker_ids():
    from multiprocess import active_children

    return {child.pid for child in active_children()}


def test_a_tracker_keeps_its_processes_and_sends_them_each_records_estimators(monkeypatch):
    scale = [1.0]

    def grad(x, rng):
        return scale[0] * normal(x, rng) + float(os.environ.get("STUDY_SHIFT", 0))

    options = {"estimators": {"g": grad}, "n_samples": 20}
    serial, tracker = (studies.Tracker(**options, seed=0, workers=count) for count in (1, 2))

    def record(step):
        scale[0] += 1
        assert_same_bits(tracker.record(step, [1.0]), serial.record(step, [1.0]))
        return worker_ids()

    first = record(1)
    assert len(first) == 2
    copy.deepcopy(tracker).close()
    assert record(2) == first
    os.kill(min(first), signal.SIGKILL)
    second = record(3)
    assert len(second) == 2
    assert second.isdisjoint(first)
    monkeypatch.setenv("STUDY_SHIFT", "5")
    assert record(4).isdisjoint(second)
    tracker = None
    assert not worker_ids()


def test_a_trackers_processes_end_with_a_fault_or_its_block(tmp_path, monkeypatch):
    (tmp_path / "imported_once.py").write_text(
        "import builtins\n"
        "assert not hasattr(builtins, 'registered')\n"
        "builtins.registered = True\n"
        "def grad(x, rng):\n"
        "    return rng.normal(x) * (1 / float(x[0]))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    grad = __import__("imported_once").grad
    del sys.modules["builtins"].registered
    with studies.Tracker({"g": grad}, n_samples=20, workers=2) as tracker:
        tracker.record(1, [1.0])
        with pytest.raises(fastopt.SamplingError, match="ZeroDivisionError"):
            tracker.record(2, [0.0])  # The workers could not import it again, and were replaced.
        assert not worker_ids()
        tracker.record(2, [2.0])
    assert not worker_ids()
    assert tracker.result().settings["records"] == 2
    del sys.modules["imported_once"]
