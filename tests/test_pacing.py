import numba
import pytest

from fastopt_kernels import pacing
from fastopt_kernels.cpu.runtime import thread_count
from fastopt_kernels.pacing import Pacer, serial


@pytest.fixture
def laps(monkeypatch):
    """Runs iterations on a made-up clock and four cores, and says which were serial."""
    clock = {"wall": 0.0, "others": 0.0}
    monkeypatch.setattr(pacing, "perf_counter", lambda: clock["wall"])
    monkeypatch.setattr(pacing, "_others_time", lambda: clock["others"])
    monkeypatch.setattr(pacing, "_cores", lambda: 4)

    def run(pacer, count, *, seconds, busy_cores):
        modes = []
        for _ in range(count):
            modes.append(serial.get())
            clock["wall"] += seconds
            clock["others"] += seconds * (busy_cores if serial.get() else 3)
            pacer.lap()
        return modes

    return run


def test_stays_serial_while_the_other_cores_are_busy(laps):
    with Pacer() as pacer:
        assert all(laps(pacer, 1, seconds=5, busy_cores=0))  # Compiling
        assert all(laps(pacer, 100, seconds=0.003, busy_cores=3))
        assert not laps(pacer, 20, seconds=0.003, busy_cores=0)[-1]


def test_takes_idle_cores_and_looks_again_later(laps):
    with Pacer() as pacer:
        assert laps(pacer, 32, seconds=0.05, busy_cores=1) == [True] * 2 + [False] * 30
        assert all(laps(pacer, 10, seconds=0.05, busy_cores=3))


def test_holds_kernels_to_one_thread_only_inside_the_block():
    with pytest.raises(KeyboardInterrupt), Pacer():
        assert thread_count(10, 1) == 1
        raise KeyboardInterrupt
    assert thread_count(10, 1) == numba.get_num_threads()
