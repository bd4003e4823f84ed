"""A record of what the pretended device has been asked to do."""

from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Activity:
    launches: list = field(default_factory=list)
    joins: list = field(default_factory=list)  # (stream waited for, waiting one, launches so far)
    waits: int = 0
    uploads: int = 0
    operations: int = 0


@dataclass
class Counts:
    """What happened inside a `counting` block. It is filled in when the block ends.

    Attributes:
        launches: Launches of our own kernels.
        waits: Times that the host would have waited for the device.
        uploads: Copies from the host to the device.
        operations: CuPy operations that would have launched kernels of their own.
        streams: The streams on which our kernels were launched.
    """

    launches: int = 0
    waits: int = 0
    uploads: int = 0
    operations: int = 0
    streams: frozenset = frozenset()


activity = Activity()


@contextmanager
def counting():
    counts = Counts()
    launches = len(activity.launches)
    before = {name: getattr(activity, name) for name in ("waits", "uploads", "operations")}
    yield counts
    counts.launches = len(activity.launches) - launches
    counts.streams = frozenset(launch.stream for launch in activity.launches[launches:])
    for name, count in before.items():
        setattr(counts, name, getattr(activity, name) - count)
