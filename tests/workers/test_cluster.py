"""A real Dask cluster of several processes, on loopback."""

import asyncio
import os
import signal
import sys
import time

import numpy as np
import pytest

import fastopt
from fastopt import SamplingError, stochastic_adam
from fastopt._workers import cluster, open_pool
from tests.support.cluster import local_cluster, shared_client, worker_pids
from tests.support.optional import need
from tests.support.sampling import Tally, assert_same_bits, noisy, noisy_parts, wait_until

X0 = np.array([1.0, -2.0, 0.5])
OPTIONS = {"lr": 0.1, "n_samples": 3, "n_variance_samples": 5, "seed": 0, "keep_samples": True}


def our_plugins(client):
    names = client.run(lambda dask_worker: list(dask_worker.plugins))
    return [name for listed in names.values() for name in listed if name.startswith("fastopt")]


def killing_once(marker):
    """`noisy`, except that the first worker to pass a certain point dies in mid-sample."""

    def grad(x, rng):
        if x[1] > -1.85:
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return noisy(x, rng)
            os.kill(os.getpid(), signal.SIGKILL)
        return noisy(x, rng)

    return grad


def test_same_bits_with_the_function_sent_once_and_nothing_left_behind(tmp_path):
    client, tally = shared_client(), Tally(tmp_path / "tally")
    held = []

    def grad(x, rng, held=tally):
        return noisy_parts(x, rng)

    def callback(state):
        held.append(len(our_plugins(client)))

    run = stochastic_adam(grad, X0, 6, workers=client, callback=callback, **OPTIONS)
    assert_same_bits(run, stochastic_adam(noisy_parts, X0, 6, **OPTIONS))
    assert tally.pids("sent") == [os.getpid()] * 2  # One is for the copy that is tried here.
    assert sorted(tally.pids("received")) == sorted([*worker_pids(client).values(), os.getpid()])
    assert (set(held), our_plugins(client)) == ({2}, [])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "step 3, sample 0: grad raised ZeroDivisionError"),
        (lambda: sys.exit(4), "step 3: a worker raised SystemExit: 4"),
    ],
    ids=["raises", "sys.exit"],
)
def test_a_failing_function_stops_the_run_and_spares_the_cluster(fault, message):
    client = shared_client()
    workers = worker_pids(client)

    def grad(x, rng):
        return fault() if x[1] > -1.85 else noisy(x, rng)

    with pytest.raises(SamplingError, match=message) as caught:
        stochastic_adam(grad, X0, 9, workers=client, **OPTIONS)
    assert "in grad" in str(caught.value.__cause__)
    assert_same_bits(caught.value.partial, stochastic_adam(noisy, X0, 2, **OPTIONS))
    assert (worker_pids(client), our_plugins(client)) == (workers, [])


def test_results_come_in_order():
    def task(number):
        time.sleep(0.1 if number % 5 == 0 else 0)
        return -number

    with open_pool(shared_client(), task) as pool:
        assert pool.size == 2
        next(pool.map(range(100)))
        assert list(pool.map(range(11))) == [-number for number in range(11)]


def test_a_reply_that_is_slow_to_arrive_is_fetched_once(monkeypatch):
    client, fetched = shared_client(), []
    handlers = client.cluster.scheduler.handlers
    gather = handlers["gather"]

    async def slow_gather(keys, **options):
        fetched.extend(keys)
        await asyncio.sleep(0.2 if len(fetched) < 10 else 0)  # Or a failure would be a hang.
        return await gather(keys, **options)

    monkeypatch.setitem(handlers, "gather", slow_gather)
    monkeypatch.setattr(cluster, "_POLL_SECONDS", 0.05)
    with open_pool(client, abs) as pool:
        assert list(pool.map([-1, -2])) == [1, 2]
    assert len(fetched) == 2


def test_ctrl_c_during_a_futures_finaliser_is_not_swallowed(monkeypatch):
    client, future_type = shared_client(), need("distributed").Future
    finalise, armed = future_type.__del__, []

    def interrupted(future):
        if armed:
            os.kill(os.getpid(), armed.pop())
        finalise(future)

    def callback(state):
        if state.step == 2:
            armed.append(signal.SIGINT)

    monkeypatch.setattr(future_type, "__del__", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            stochastic_adam(noisy, X0, 50, workers=client, callback=callback, **OPTIONS)
    finally:
        armed.clear()
        signal.signal(signal.SIGINT, handler)
    partial = caught.value.partial
    assert_same_bits(partial, stochastic_adam(noisy, X0, partial.steps, **OPTIONS))
    assert our_plugins(client) == []
    wait_until(lambda: not client.cluster.scheduler.tasks)


def test_a_fault_does_not_wait_for_a_worker_that_is_too_busy_to_answer(monkeypatch):
    client, released = shared_client(), []
    handlers = client.cluster.scheduler.handlers
    unregister = handlers["unregister_worker_plugin"]

    # The scheduler waits like this for a worker whose sample holds the interpreter's lock.
    async def held_up(comm, name):
        for _ in range(500):
            await asyncio.sleep(0 if released else 0.01)
        return await unregister(comm, name)

    monkeypatch.setitem(handlers, "unregister_worker_plugin", held_up)
    monkeypatch.setattr(cluster, "_CLOSING_SECONDS", 0.05)
    with pytest.raises(SamplingError), open_pool(client, abs) as pool:
        list(pool.map(["text"]))
    assert len(our_plugins(client)) == 2
    released.append(True)
    wait_until(lambda: not our_plugins(client))


def test_a_lost_workers_samples_are_drawn_again_until_none_is_left(tmp_path, monkeypatch):
    with local_cluster(2) as client:
        run = stochastic_adam(killing_once(tmp_path / "first"), X0, 5, workers=client, **OPTIONS)
        assert len(client.nthreads()) == 1
        assert_same_bits(run, stochastic_adam(noisy, X0, 5, **OPTIONS))

        monkeypatch.setattr(cluster, "_RESTART_SECONDS", 0.5)
        with pytest.raises(SamplingError, match="step 3: the Dask cluster has had no") as caught:
            stochastic_adam(killing_once(tmp_path / "second"), X0, 5, workers=client, **OPTIONS)
        assert caught.value.partial.steps == 2
    with pytest.raises(ValueError, match="Client that is closed"):
        stochastic_adam(noisy, X0, 1, workers=client)


def test_a_restarted_worker_gets_the_function_and_its_threads_keep_apart(tmp_path, monkeypatch):
    def yields_midway(x, rng):
        first = rng.random(3)
        time.sleep(0.002)
        return first + rng.random(3)

    def from_globals(x):
        time.sleep(0.002)
        return np.random.rand(3)

    monkeypatch.setattr(cluster, "_RESTART_SECONDS", 100)  # A busy machine restarts slowly.
    with local_cluster(1, threads_per_worker=3, restart=True) as client:
        before = worker_pids(client)
        run = stochastic_adam(killing_once(tmp_path / "once"), X0, 5, workers=client, **OPTIONS)
        assert worker_pids(client) != before
        assert_same_bits(run, stochastic_adam(noisy, X0, 5, **OPTIONS))

        for grad in (yields_midway, fastopt.seed_globals(from_globals)):
            runs = [stochastic_adam(grad, X0, 4, workers=w, **OPTIONS) for w in (client, 1)]
            assert_same_bits(*runs)

        def lose_the_scheduler(state):
            if state.step == 2:
                client.cluster.close()

        with pytest.raises(SamplingError, match="step 3: the Dask cluster") as caught:
            stochastic_adam(noisy, X0, 5, workers=client, callback=lose_the_scheduler, **OPTIONS)
        assert caught.value.partial.steps == 2
