"""How many cores this process may use."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class OpenMPTeam(NamedTuple):
    """Another library's threads."""

    start: int  # The address of its `GOMP_parallel`.
    size: int
    process: int  # A forked child inherits the team without its threads, and would wait for them.


borrowed_team: ContextVar[OpenMPTeam | None] = ContextVar("fastopt_borrowed_team", default=None)
"""If set, CPU kernels run on these threads instead of our own."""

thread_share: ContextVar[int] = ContextVar("fastopt_thread_share", default=sys.maxsize)
"""The most threads that a CPU kernel may use."""


def usable_cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return min([cores, *cpu_quotas(Path("/"))])


def cpu_quotas(root: Path) -> Iterator[int]:
    """The quotas, in whole cores, of this process's control groups and of those above them."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:  # Version 2
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
                text = " ".join((mount / folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


@contextlib.contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    """Keep the kernels of a worker that shares its machine to the threads that it was given."""
    token = thread_share.set(count)
    try:
        yield
    finally:
        thread_share.reset(token)
