"""The progress bar that loops and solvers share."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastopt import _checks


@contextmanager
def progress_bar(
    progress: bool | None, *, total: int | None, label: str, done: int = 0, unit: str = "step"
) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a bar on stderr by so many steps.

    Args:
        progress: Whether to show the bar. None shows it only on a terminal.
        total: The number of steps, if it is known.
        label: What is in progress.
        done: The steps that were taken earlier.
        unit: What a step is called.
    """
    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty()
    if not _checks.flag("progress", progress):
        yield lambda steps: None
        return
    from tqdm import tqdm

    # Plain tqdm leaves a monitor thread behind, and its lock fixes multiprocessing's start method.
    bar_type = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
    with bar_type(total=total, initial=done, desc=label, unit=unit, leave=False) as bar:
        yield bar.update
