"""The kernels' threads. Each test has a process of its own, mostly with more threads than cores."""

import sys

import pytest

from fastopt_kernels.cores import usable_cores
from tests.support.optional import need
from tests.support.scripts import run_script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or forks")

WORK = """
import hashlib, os, signal, warnings, numpy as np, fastopt
warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking.

def work():
    arrays = np.random.default_rng(0).random((4, 600_003))
    optimizer = fastopt.YellowFin([arrays[0, :70_000], arrays[0, 70_000:]], preset="classic")
    for grad in arrays[1:]:
        optimizer.step([grad[:70_000], grad[70_000:]])
    fastopt.adam_step(*arrays, step=1)
    results = [arrays, fastopt.global_norm(arrays), *fastopt.gradient_stats(arrays)]
    return hashlib.sha256(b"".join(np.asarray(result).tobytes() for result in results)).digest()

def in_a_fork(check):
    if (child := os.fork()) == 0:
        signal.alarm(200)
        os._exit(not check())
    return os.waitpid(child, 0)[1] == 0

def threads():
    return len(os.listdir("/proc/self/task"))
"""

# A kernel that counts how often each item is visited, and can be slow or fail on one of them.
COUNTING = """
import numba, numpy as np, time
from fastopt_kernels.cpu.atomics import fetch_add
from fastopt_kernels.cpu.threads import parallel_for, parallel_for_backwards, thread_count

@numba.njit
def visit(visits, delay, first, end):
    for i in range(first, end):
        scratch = np.empty(2**60 if visits[i] < 0 else 1, np.uint8)
        for _ in range(delay * (i % 3)):
            fetch_add(visits[i:].ctypes.data, 0)
        fetch_add(visits[i:].ctypes.data, scratch.size + scratch.ctypes.data % 2)

@numba.njit(nogil=True)
def there_and_back(visits, delay, threads):
    parallel_for(threads, visits.size, visit, (visits, delay))
    whole = (visits == 1).all()
    parallel_for_backwards(threads, visits.size, visit, (visits, delay))
    return whole and (visits == 2).all()
"""


@on_linux
def test_the_same_bits_from_any_thread_count_any_thread_and_a_fork():
    script = """
        import numba
        from concurrent.futures import ThreadPoolExecutor
        expected = work()
        for count in (1, 2, 5):
            numba.set_num_threads(count)
            assert work() == expected
        with ThreadPoolExecutor(3) as pool:
            others = [pool.submit(work) for _ in range(6)]
            assert in_a_fork(lambda: work() == expected and threads() == 5)
            assert {work(), *(other.result() for other in others)} == {expected}
    """
    warm = "import numba; numba.set_num_threads(5)"
    run_script(WORK, warm, script, NUMBA_NUM_THREADS="5")


def test_every_item_is_visited_once_before_a_loop_returns_whatever_the_timing():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        assert thread_count(100, 1) == 7

        def stress(seed):
            rng = np.random.default_rng(seed)
            for _ in range(2500):
                visits = np.zeros(rng.choice([0, 1, 2, 7, 113, 500]), np.int64)
                delay = rng.choice([0, 20, 20_000 // (1 + visits.size)])
                assert there_and_back(visits, delay, rng.integers(1, 8))
                if rng.random() < 0.1:
                    time.sleep(rng.uniform(0, 2e-4))  # About when helpers fall asleep.

        stress(0)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(stress, (1, 2, 3)))

        for threads in (1, 7):
            for failing in (0, 499):
                visits = np.zeros(500, np.int64)
                visits[failing] = -1
                try:
                    there_and_back(visits, 200, threads)
                except MemoryError:
                    print(there_and_back(np.zeros(500, np.int64), 0, threads))
    """
    assert run_script(COUNTING, script, NUMBA_NUM_THREADS="7").split() == ["True"] * 4


@on_linux
def test_helpers_start_as_numba_allows_do_some_of_the_work_and_then_sleep():
    script = """
        import numba, threading, time
        from pathlib import Path

        def helper_time(helpers):
            stats = [Path(f"/proc/self/task/{task}/schedstat") for task in helpers]
            return sum(int(path.read_text().split()[0]) for path in stats) / 1e9

        numba.set_num_threads(1)
        work()
        others = set(os.listdir("/proc/self/task"))
        for count in (1, 2, 3):
            numba.set_num_threads(count)
            work()
            print(threads() - len(others))
        helpers = set(os.listdir("/proc/self/task")) - others
        time.sleep(0.2)
        asleep = helper_time(helpers)
        time.sleep(0.2)
        print(helper_time(helpers) == asleep, len(threading.enumerate()))
        work()
        time.sleep(0.2)
        print(helper_time(helpers) > asleep)
    """
    assert run_script(WORK, script, NUMBA_NUM_THREADS="3").split() == [*"012", "True", "1", "True"]


@on_linux
@pytest.mark.skipif(usable_cores() < 2, reason="it moves a thread between cores")
def test_a_helper_that_has_no_core_is_moved_to_its_callers_and_keeps_its_affinity():
    script = """
        import os, subprocess, sys, threading, time, numba, numpy as np
        from pathlib import Path
        from fastopt_kernels.cpu import placement
        from fastopt_kernels.cpu.atomics import load

        here, there = cores = sorted(os.sched_getaffinity(0))[:2]
        memory = np.zeros(placement.PLACE_BYTES // 8, np.int64)
        place, done = memory.ctypes.data, np.zeros(1, np.int64)

        @numba.njit("void(int64, int64)", nogil=True)
        def work(place, done):
            placement.take_place(place)
            while not load(done): pass

        def core_of(thread):
            return int(Path(f"/proc/self/task/{thread}/stat").read_text().split()[38])

        os.sched_setaffinity(0, [there])
        helper = threading.Thread(target=work, args=(place, done.ctypes.data), daemon=True)
        helper.start()
        while not memory[0]: time.sleep(0.01)
        thread = helper.native_id
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        spin = f"import os\\nwhile os.getppid() == {os.getpid()}: pass"
        spinner, moves = subprocess.Popen([sys.executable, "-c", spin]), 0
        os.sched_setaffinity(0, [here])
        for _ in range(20):
            os.sched_setaffinity(thread, [there])
            placement.offer_core(place)
            assert core_of(thread) == there  # It is not moved where it may not run.
            os.sched_setaffinity(thread, cores)
            placement.offer_core(place)
            moves += core_of(thread) == here
            assert os.sched_getaffinity(thread) == set(cores)
        spinner.kill()
        done[0] = 1
        print(moves > 10)
    """
    assert run_script(script) == "True"


def test_a_program_can_start_the_helpers_as_it_exits_or_exit_while_they_work():
    at_exit = """
        import atexit, numba
        fastopt.global_norm([[1.0]])
        atexit.register(lambda: print(fastopt.global_norm(np.ones(10**6))))
    """
    assert run_script(WORK, at_exit, NUMBA_NUM_THREADS="3") == "1000.0"
    while_busy = """
        import threading
        ones = np.ones(10**6)
        def forever():
            while fastopt.global_norm(ones): pass
        print(fastopt.global_norm(ones))
        threading.Thread(target=forever, daemon=True).start()
        fastopt.global_norm(ones)
    """
    assert run_script(WORK, while_busy, NUMBA_NUM_THREADS="3") == "1000.0"


@on_linux
def test_no_global_setting_changes_and_pytorchs_are_followed():
    need("torch")
    script = """
        import multiprocessing, numba, torch
        torch.set_num_threads(2)
        torch.ones(10**6).exp()
        assert in_a_fork(work)
        before = np.geterr()
        work()
        assert np.geterr() == before
        print(torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True))

        subnormal = np.full(10**7, 1e-310)
        for flush in (True, False):
            flushes = torch.set_flush_denormal(flush) and flush
            x = np.zeros_like(subnormal)
            fastopt.sgd_step(x, subnormal, lr=1.0)
            assert np.count_nonzero(x.view("int64") << 1) == (0 if flushes else x.size)
    """
    assert run_script(WORK, script, NUMBA_NUM_THREADS="3").split() == ["2", "None"]


@on_linux
def test_pytorchs_threads_are_borrowed_in_the_block_but_not_in_a_fork():
    need("torch")
    script = """
        import threading, torch
        from fastopt._torch_threads import on_torch_threads
        from fastopt_kernels.cpu.threads import _thread_id

        @numba.njit
        def sign(ids, first, end):
            for i in range(first, end):
                for _ in range(5_000):
                    fetch_add(ids[i:].ctypes.data, 0)
                ids[i] = _thread_id()

        @numba.njit(nogil=True)
        def signed(threads):
            ids = np.zeros(400, np.int64)
            parallel_for(threads, ids.size, sign, (ids,))
            return ids

        def others():
            return set(signed(thread_count(9, 1))) - {threading.get_ident()}

        helpers = others()
        for count in (2, 5):  # Fewer and more than the kernel asks for.
            torch.set_num_threads(count)
            with on_torch_threads():
                assert there_and_back(np.zeros(999, np.int64), 9, thread_count(9, 1))
                borrowed = others()
                assert borrowed and len(borrowed) < min(count, 3) and not borrowed & helpers
                assert in_a_fork(lambda: signed(thread_count(9, 1)).all())
        assert not others() & borrowed
    """
    run_script(WORK, COUNTING, script, NUMBA_NUM_THREADS="3")
