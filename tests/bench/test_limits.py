import numpy as np
import pytest

from fastopt_bench import limit_loops
from fastopt_bench.limits import byte_limit
from fastopt_bench.registry import Sweep

STEP = Sweep(1000, reads=1, updates=3)


def words(sweeps):
    """The limit's arrays, as 64-bit words that differ everywhere."""
    arrays = limit_loops.allocate(sweeps, 8)
    views = [array.view(np.int64) for array in arrays]
    for seed, view in enumerate(views):
        view[:] = np.random.default_rng(seed).integers(1, 1000, view.size)
    return arrays, views, [view.copy() for view in views]


def test_an_update_counts_as_a_read_and_a_write():
    assert byte_limit(STEP, dtype="float32").bytes_moved == 7 * 4000
    assert byte_limit(Sweep(10, reads=2), Sweep(10, writes=1), dtype="float64").bytes_moved == 240


@pytest.mark.parametrize("threads", [1, 3])
def test_every_word_is_read_updated_or_written(threads):
    sweeps = [Sweep(1000, reads=1, updates=1, writes=1)]
    arrays, (read, updated, written), before = words(sweeps)
    limit_loops.Mover(sweeps, 8, arrays, abreast=3, threads=threads)()
    np.testing.assert_array_equal(read, before[0])
    np.testing.assert_array_equal(updated, before[1] + read + 1)
    np.testing.assert_array_equal(written, read + 1)


def test_arrays_that_are_only_read_are_read_in_full_even_one_at_a_time():
    sweeps = [Sweep(1000, reads=3), Sweep(16, reads=1)]
    arrays, views, _ = words(sweeps)
    checksum = limit_loops.Mover(sweeps, 8, arrays, abreast=1, threads=1)()
    assert checksum == sum((view + 1).sum() for view in [*views, views[0][:16]])


@pytest.mark.parametrize("abreast", [1, 4])
def test_each_role_keeps_to_its_own_arrays_however_they_are_grouped(abreast):
    sweeps = [Sweep(64, reads=3, updates=2, writes=2)]
    arrays, views, _ = words(sweeps)
    for view in views:
        view[:] = -100
    limit_loops.Mover(sweeps, 8, arrays, abreast, threads=1)()
    assert [np.count_nonzero(view != -100) for view in views] == [0, 0, 0, 64, 64, 64, 64]


def test_sweeps_share_aligned_arrays_that_cover_the_longest():
    arrays = limit_loops.allocate([Sweep(100, reads=1), Sweep(17, reads=1, updates=1)], 4)
    assert [array.size for array in arrays] == [448, 128]
    assert all(array.ctypes.data % limit_loops.LINE == 0 for array in arrays)


def test_the_race_tries_threads_and_widths_and_keeps_the_quickest(monkeypatch):
    class Arrangement:
        def __init__(self, sweeps, itemsize, arrays, abreast, threads):
            self.settings = abreast, threads

    seconds = {(1, 1): 4, (4, 1): 3, (6, 1): 5, (1, 2): 2, (4, 2): 1, (6, 2): 2}
    tried = set()

    def timed(mover, number, repeat):
        tried.add(mover.settings)
        cold = 100 if mover.settings[1] == 2 else 0  # A helper thread must first wake up.
        return [seconds[mover.settings] + cold] + [seconds[mover.settings]] * (repeat - 1)

    monkeypatch.setattr(limit_loops, "Mover", Arrangement)
    monkeypatch.setattr(limit_loops, "thread_count", lambda *_: 2)
    monkeypatch.setattr(limit_loops.timeit, "repeat", timed)
    assert limit_loops.fastest([Sweep(10_000, reads=6)], np.dtype("float64")).settings == (4, 2)
    assert tried == set(seconds)
