import copy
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


def test_a_copy_of_a_held_lock_is_free():
    lock = StepLock()
    with lock, ThreadPoolExecutor(1) as pool:
        locks = [lock, copy.deepcopy(lock), pickle.loads(pickle.dumps(lock))]
        assert [pool.submit(each.acquire, False).result() for each in locks] == [False, True, True]
