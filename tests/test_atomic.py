import copy
import faulthandler
import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastopt._atomic import StepLock, uninterrupted


def test_ctrl_c_waits_for_the_outermost_block_and_the_handler_is_put_back():
    reached = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
        reached.append("the end")
    assert reached == ["the end"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_every_held_signal_is_delivered_even_if_one_handler_raises():
    events = []
    before = signal.signal(signal.SIGUSR1, lambda *_: events.append("handled"))
    try:
        with pytest.raises(KeyboardInterrupt), uninterrupted():
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGINT)
            events.append("finished")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert events == ["finished", "handled"]


def test_another_thread_leaves_the_handlers_alone():
    def handler_inside():
        with uninterrupted():
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(handler_inside).result() is signal.default_int_handler


def test_a_handler_that_c_code_put_in_front_of_pythons_stays(tmp_path):
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        with uninterrupted():
            pass
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    assert __file__ in (tmp_path / "stacks").read_text()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_a_thread_that_it_lacks():
    lock = StepLock()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lock.acquire).result()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(not lock.acquire(blocking=False))
        )
        child.start()
        child.join()
    assert child.exitcode == 0


def test_a_copy_of_a_held_lock_is_free():
    lock = StepLock()
    with lock, ThreadPoolExecutor(1) as pool:
        locks = [lock, copy.deepcopy(lock), pickle.loads(pickle.dumps(lock))]
        assert [pool.submit(each.acquire, False).result() for each in locks] == [False, True, True]
