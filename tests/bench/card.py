"""The parts of CuPy that only the benchmark uses, added to the stand-in."""

from types import SimpleNamespace

from tests.support.strict_cupy.activity import activity

MILLISECONDS_A_LAUNCH = 4.0


class Event:
    """Reads a clock that only the card's work advances, and only once the host has waited."""

    def record(self):
        work = len(activity.launches) + activity.operations + activity.uploads
        self.milliseconds, self.is_done = MILLISECONDS_A_LAUNCH * work, False

    def synchronize(self):
        self.is_done = True


def get_elapsed_time(start, end):
    assert end.is_done, "CUDA refuses to time an event that has not completed"
    return end.milliseconds - start.milliseconds


POOL = SimpleNamespace(free_all_blocks=lambda: None, total_bytes=lambda: 0)
IN_CUPY = {"get_default_memory_pool": lambda: POOL, "__version__": "0"}
IN_CUPY_CUDA = {"Event": Event, "get_elapsed_time": get_elapsed_time}


def equip(cupy, monkeypatch):
    for module, additions in ((cupy, IN_CUPY), (cupy.cuda, IN_CUPY_CUDA)):
        for name, value in additions.items():
            monkeypatch.setattr(module, name, value, raising=False)
    # On a real card, PyTorch would otherwise be timed by these events.
    monkeypatch.setattr("fastopt_bench.runner._torch_sees_a_card", lambda: False)
