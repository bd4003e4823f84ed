import shutil
import signal

import numpy as np
import pytest

import fastopt
from fastopt import SamplingError, stochastic_adam
from tests.support.backends import only
from tests.support.cluster import shared_client
from tests.support.sampling import (
    ROOT,
    assert_same_bits,
    finish,
    noisy,
    noisy_parts,
    start_script,
    wait_until,
)

X0 = np.array([1.0, -2.0, 0.5])
OPTIONS = {"lr": 0.1, "n_samples": 2, "n_variance_samples": 3, "seed": 0, "trajectory_every": 2}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


def run(steps, grad=noisy_parts, x0=X0, **options):
    return stochastic_adam(grad, x0, steps, **{**OPTIONS, **options})


def test_a_run_locks_its_file_and_once_killed_resumes_to_the_same_bits(tmp_path, path):
    source = f"""
        import sys, time, fastopt
        from tests.support.sampling import noisy_parts

        fastopt.stochastic_adam(
            noisy_parts, {X0.tolist()}, 10**9, **{OPTIONS | {"seed": None}},
            checkpoint=sys.argv[1], callback=lambda state: time.sleep(0.005),
        )
    """

    def saved_step():
        return fastopt.load_state(path)["state"]["walk"]["step"] if path.exists() else 0

    process = start_script(tmp_path, source, path)
    try:
        wait_until(lambda: saved_step() > 1 or process.poll() is not None)
        with pytest.raises(ValueError, match="in use by another run"):
            run(1, seed=None, checkpoint=path)
    finally:
        process.kill()
    _, errors = finish(process)
    assert process.returncode == -signal.SIGKILL, errors

    done, seen = saved_step(), []
    resumed = run(done + 5, seed=None, checkpoint=path, callback=lambda s: seen.append(s.step))
    assert seen == list(range(done + 1, done + 6))
    assert_same_bits(resumed, run(done + 5, seed=resumed.seed))


@pytest.mark.parametrize(
    "options",
    [
        {"keep_samples": True},
        {"trajectory_every": None, "n_samples": 1, "n_variance_samples": 1},
        {"x0": np.ones((2, 2), "float32"), "lr": lambda step: 1 / step},
        {"grad": lambda x, rng, k: x + rng.random((k, 3)), "batched": True},
    ],
    ids=["samples", "least", "schedule", "batched"],
)
def test_a_run_can_be_extended_and_a_finished_one_is_read_back(path, options):
    for steps in (3, 3, 4, 9):
        assert_same_bits(run(steps, checkpoint=path, **options), run(steps, **options))
    assert {file.name for file in path.parent.iterdir()} <= {path.name, f".{path.name}.lock"}


@only("cuda-generic", "cuda-card")
def test_a_run_on_a_device_resumes_there(backend, path):
    def grad(x, rng):
        return x + backend.array(rng.random(3))

    options = {"grad": grad, "x0": backend.array(X0), "keep_samples": True}
    run(3, checkpoint=path, **options)
    resumed, unbroken = run(5, checkpoint=path, **options), run(5, **options)
    for name in ("x", "trajectory", "samples"):
        np.testing.assert_array_equal(
            *(backend.host(getattr(r, name)) for r in (resumed, unbroken))
        )


@pytest.mark.parametrize("ending", [KeyboardInterrupt, SamplingError, SystemExit, StopIteration])
def test_every_way_out_saves_the_finished_steps(path, ending):
    def callback(state):
        if state.step == 5:
            raise ending("enough")

    if ending is StopIteration:
        run(9, checkpoint=path, callback=callback)
    else:
        with pytest.raises(ending):
            run(9, checkpoint=path, callback=callback)
    seen = []
    assert_same_bits(run(9, checkpoint=path, callback=lambda s: seen.append(s.step)), run(9))
    assert seen == [6, 7, 8, 9]


def test_a_file_that_cannot_be_written_does_not_cost_the_finished_steps(tmp_path):
    folder = tmp_path / "results"
    folder.mkdir()

    def callback(state):
        if state.step == 3:
            shutil.rmtree(folder)

    with pytest.raises(OSError, match="cannot save") as caught:
        run(4, checkpoint=folder / "run.npz", callback=callback)
    assert_same_bits(caught.value.partial, run(4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.2}, "lr was 0.1 and is now 0.2"),
        ({"betas": (0.5, 0.999)}, "betas was"),
        ({"eps": 1e-7}, "eps was"),
        ({"eps_mode": "uncorrected"}, "eps_mode was"),
        ({"maximize": True}, "maximize was"),
        ({"n_samples": 1}, "n_samples was"),
        ({"n_variance_samples": 4}, "n_variance_samples was"),
        ({"seed": 1}, "seed was"),
        ({"batched": True}, "batched was"),
        ({"trajectory_every": 1}, "trajectory_every was"),
        ({"keep_samples": True}, "keep_samples was"),
        ({"x0": X0 + 1}, "x0 differs"),
        ({"x0": X0[:, None]}, "x0 differs"),
        ({"x0": X0.astype("float32")}, "dtype was"),
        ({"steps": 3}, "it is at step 4, but steps is 3"),
        ({"grad": noisy}, "grad now gives other results"),
    ],
)
def test_other_settings_are_refused_and_the_file_is_kept(path, change, message):
    run(4, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"made with other settings: {message}"):
        run(**{"steps": 4, **change}, checkpoint=path)
    assert path.read_bytes() == before


def test_another_schedule_is_refused(path):
    run(4, lr=lambda step: 0.1, checkpoint=path)
    with pytest.raises(ValueError, match=r"took step 3 with lr 0\.1, but lr now gives 0\.2"):
        run(9, lr=lambda step: 0.1 if step < 3 else 0.2, checkpoint=path)


def test_a_function_with_randomness_of_its_own_resumes_with_a_warning(path):
    captured = np.random.default_rng(0)
    run(3, lambda x, rng: noisy(x, captured), checkpoint=path)
    with pytest.warns(RuntimeWarning, match="grad does not repeat its own results"):
        assert run(5, lambda x, rng: noisy(x, captured), checkpoint=path).steps == 5


def test_a_damaged_or_foreign_file_is_refused_and_kept(path):
    def refused(message):
        before = path.read_bytes()
        with pytest.raises(ValueError, match=message):
            run(9, checkpoint=path)
        assert path.read_bytes() == before

    run(4, checkpoint=path)
    whole, state = path.read_bytes(), fastopt.load_state(path)
    path.write_bytes(whole[: len(whole) // 2])
    refused("truncated")
    fastopt.save_state(path, {"kind": "Adam"})
    refused("is of kind 'Adam'")
    state["state"]["walk"]["adam"] = np.zeros((3, 2))
    fastopt.save_state(path, state)
    refused(r"has shape \(3, 2\)")


def test_a_format_1_file_still_resumes(path):
    shutil.copy(ROOT / "tests/data/state/stochastic_adam.npz", path)
    seen = []
    resumed = run(6, checkpoint=path, callback=lambda state: seen.append(state.step))
    assert seen == [4, 5, 6]
    np.testing.assert_allclose(resumed.trajectory, run(6).trajectory, rtol=1e-12)
    np.testing.assert_allclose(resumed.parts["jump"], run(6).parts["jump"], rtol=1e-12)


def minibatches(targets):
    return lambda x, rng: x - targets[rng.integers(len(targets))]


@pytest.mark.parametrize("n_samples", [1, 32])
def test_data_with_a_tenth_of_the_rows_changed_are_refused(tmp_path, n_samples):
    targets = np.random.default_rng(0).normal(size=1000).tolist()  # No array gives them away.
    corrected = [target + (row < 100) for row, target in enumerate(targets)]
    for seed in range(10):
        options = {"n_samples": n_samples, "seed": seed, "checkpoint": tmp_path / f"{seed}.npz"}
        stochastic_adam(minibatches(targets), [0.0], 200, **options)
        with pytest.raises(ValueError, match="grad now gives other results"):
            stochastic_adam(minibatches(corrected), [0.0], 200, **options)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_one_changed_row_of_an_array_is_refused_but_rounding_is_not(path, dtype):
    x0 = X0.astype("float32")
    targets = (10 * np.random.default_rng(0).normal(size=200_000)).astype(dtype)
    run(3, minibatches(targets), x0, checkpoint=path)
    rounded = targets if dtype == "int8" else np.nextafter(targets, np.inf, dtype=dtype)
    run(4, minibatches(rounded), x0, checkpoint=path)
    rounded[150_000] += 20
    with pytest.raises(ValueError, match=r"grad holds an array of shape \(200000,\) whose data"):
        run(5, minibatches(rounded), x0, checkpoint=path)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_buffer_that_a_function_writes_is_not_taken_for_data(path, on_cluster):
    def with_buffer(buffer):
        return lambda x, rng: x + rng.standard_normal(out=buffer)[:3]

    workers = shared_client() if on_cluster else 1
    run(3, with_buffer(np.zeros(50)), checkpoint=path, workers=workers)
    resumed = run(5, with_buffer(np.ones(50)), checkpoint=path)
    assert_same_bits(resumed, run(5, with_buffer(np.empty(50))))


def test_a_change_in_a_small_component_is_refused(path):
    def aiming_at(target):
        return lambda x, rng: np.array([1e4 * (x[0] + rng.normal()), x[1] - target], "float32")

    run(30, aiming_at(1.0), np.zeros(2, "float32"), checkpoint=path)
    with pytest.raises(ValueError, match="grad now gives other results"):
        run(30, aiming_at(2.0), np.zeros(2, "float32"), checkpoint=path)


def test_a_second_run_in_this_process_cannot_share_the_file(path):
    def callback(state):
        with pytest.raises(ValueError, match="in use by another run"):
            run(9, lr=0.2, checkpoint=path)

    assert_same_bits(run(2, checkpoint=path, callback=callback), run(2, checkpoint=path))
