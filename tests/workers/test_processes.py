"""Real worker processes, really killed."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings

import numpy as np
import pytest

from fastopt import SamplingError, stochastic_adam
from fastopt._workers import check_workers, open_pool
from fastopt_kernels.cores import usable_cores
from tests.support.optional import need
from tests.support.sampling import (
    Tally,
    assert_same_bits,
    finish,
    is_running,
    noisy,
    noisy_parts,
    start_script,
    wait_until,
)

X0 = np.array([1.0, -2.0, 0.5])
OPTIONS = {"lr": 0.1, "n_samples": 4, "seed": 0, "keep_samples": True}
FOR_EVER = 3600


@pytest.fixture(autouse=True)
def children():
    """Lists the live workers. None may outlive a test."""
    need("pathos")
    need("psutil")
    active_children = need("multiprocess").active_children
    yield active_children
    assert active_children() == []


def failing_at_step_3(action):
    """The error of a run in which sample 2 of step 3, and no other, does this."""
    unbroken = stochastic_adam(noisy, X0, 3, **OPTIONS)
    fatal = unbroken.samples[2, 2]

    def grad(x, rng):
        sample = noisy(x, rng)
        return action() if (sample == fatal).all() else sample

    with pytest.raises(SamplingError) as caught:
        stochastic_adam(grad, X0, 9, workers=2, **OPTIONS)
    assert caught.value.step == 3
    assert_same_bits(caught.value.partial, stochastic_adam(noisy, X0, 2, **OPTIONS))
    return caught.value


@pytest.mark.parametrize("workers", [2, 3])
def test_any_number_of_workers_gives_the_same_bits(workers):
    options = {**OPTIONS, "n_samples": 2, "n_variance_samples": 7}
    with warnings.catch_warnings(action="error"):
        run = stochastic_adam(noisy_parts, X0, 20, workers=workers, **options)
    assert_same_bits(run, stochastic_adam(noisy_parts, X0, 20, **options))


def test_the_function_goes_once_to_each_worker_and_there_is_no_idle_one(tmp_path):
    tally = Tally(tmp_path / "tally")

    def grad(x, rng, held=tally):
        return np.full(3, os.getpid()) if (x != X0).any() else x  # At X0 all must agree.

    run = stochastic_adam(grad, X0, 10, workers=8, **{**OPTIONS, "n_samples": 2})
    assert tally.pids("sent") == [os.getpid()] * 2  # One is for the copy that is tried here.
    workers = np.unique(run.samples[1:]).tolist()
    assert sorted(tally.pids("received")) == sorted([*workers, os.getpid()])
    assert len(workers) == 2


def test_one_sample_a_step_needs_no_process():
    run = stochastic_adam(lambda x, rng: [os.getpid()], [0.0], 1, workers=-1, keep_samples=True)
    assert run.samples.item() == os.getpid()
    assert 1 <= check_workers(-1) <= os.cpu_count()


def test_an_exception_that_cannot_be_pickled_arrives_as_text():
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")
            self.lock = threading.Lock()

    def misbehave():
        raise Awkward("this", "that")

    error = failing_at_step_3(misbehave)
    assert str(error) == "step 3, sample 2: grad raised Awkward: this and that"
    assert 'raise Awkward("this", "that")' in str(error.__cause__)


@pytest.mark.parametrize(
    ("action", "message", "exit_code"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "exit code -9 (SIGKILL)", -9),
        (lambda: os._exit(7), "died with exit code 7", 7),
        (lambda: sys.exit(3), "a worker raised SystemExit: 3", 3),
        (lambda: [0, np.nan, 0], "sample 2: grad returned nan", None),
        (lambda: [0], "sample 2: the result of grad has shape (1,)", None),
    ],
    ids=["killed", "exited", "sys.exit", "nan", "shape"],
)
def test_a_fault_in_a_worker_stops_the_run(action, message, exit_code):
    error = failing_at_step_3(action)
    assert message in str(error)
    assert error.exit_code == exit_code


def test_an_idle_worker_is_killed(children):
    def callback(state):
        if state.step == 2:
            victim = children()[0]
            os.kill(victim.pid, signal.SIGKILL)
            victim.join()

    with pytest.raises(SamplingError, match=r"step 3: worker process \d+ died") as caught:
        stochastic_adam(noisy, X0, 9, workers=2, callback=callback, **OPTIONS)
    assert (caught.value.exit_code, caught.value.partial.steps) == (-9, 2)


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: os._exit(1)], ids=["raises", "dies"])
def test_a_fault_does_not_wait_for_a_slow_worker(fault):
    def task(message):
        return fault() if message else time.sleep(FOR_EVER)

    with pytest.raises(SamplingError), open_pool(2, task) as pool:
        list(pool.map([0, 1]))


def test_a_function_that_cannot_be_sent_or_loaded_is_a_clear_error():
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    def holding(held):
        return lambda x, rng: held

    with pytest.raises(TypeError, match=r"cannot be sent to workers.*generator"):
        stochastic_adam(holding(i for i in "ab"), X0, 1, workers=2, **OPTIONS)
    with pytest.raises(SamplingError, match=r"could not load.*not a number"):
        stochastic_adam(holding(Unloadable()), X0, 1, workers=2, **OPTIONS)


def test_a_worker_cannot_have_workers():
    def nested():
        return stochastic_adam(noisy, X0, 1, workers=2, **OPTIONS).x

    assert "ValueError: workers asks for processes" in str(failing_at_step_3(nested))


def test_a_pool_keeps_order_bounds_its_look_ahead_and_survives_an_abandoned_map():
    taken = []

    def messages():
        for number in range(30):
            taken.append(number)
            yield number

    def task(number):
        time.sleep(0.3 if number == 0 else 0)
        return np.full(100_000, number)  # More than a pipe holds.

    with open_pool(2, task) as pool:
        for number, result in enumerate(pool.map(messages())):
            assert result[-1] == number
            assert len(taken) <= number + 6
        assert number == 29
        next(pool.map([5, 0, 7]))
        assert [result[0] for result in pool.map([1, 2, 3])] == [1, 2, 3]
        assert list(pool.map([])) == []


def test_workers_share_the_cores_and_the_parent_is_left_as_it_was(capfd):
    def task(_):
        import numba
        import scipy.linalg  # noqa: F401  It brings a second BLAS, after the limit was set.
        from threadpoolctl import threadpool_info

        print("from a worker")
        return [numba.config.NUMBA_NUM_THREADS, *(lib["num_threads"] for lib in threadpool_info())]

    def settings():
        methods = [m.get_start_method(True) for m in (multiprocessing, need("multiprocess"))]
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return methods, blocked, dict(os.environ), sys.modules["__main__"]

    before = settings()
    with open_pool(2, task) as pool:
        (counts,) = pool.map([None])
    assert len(counts) > 1
    assert max(counts) <= max(1, usable_cores() // 2)
    assert settings() == before
    assert capfd.readouterr() == ("from a worker\n", "")


HANGS_AT_STEP_3 = f"""
    import os, pathlib, signal, time, fastopt

    def grad(x, rng):
        if x[0] < -0.15:
            pathlib.Path(f"{{os.getpid()}}.pid").touch()
            time.sleep({FOR_EVER})
        return [1 + rng.random() / 100]

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with fastopt.use_backend("generic"):
            fastopt.stochastic_adam(grad, [0.0], 9, lr=0.1, n_samples=2, workers=2)
    except KeyboardInterrupt as interrupt:
        print("interrupted after", interrupt.partial.steps)
"""


@pytest.mark.parametrize("ending", ["ctrl-c", "kill"])
def test_busy_workers_end_with_their_parent(tmp_path, ending):
    process = start_script(tmp_path, HANGS_AT_STEP_3, start_new_session=True)
    try:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2 or process.poll() is not None)
    finally:
        if ending == "kill":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGINT)  # A terminal signals the whole group.
    output, errors = finish(process)
    assert (output, errors) == ("interrupted after 2\n" if ending == "ctrl-c" else "", "")
    workers = [int(file.stem) for file in tmp_path.glob("*.pid")]
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_running, workers)))
