"""The part of a cluster pool that lives on Dask's workers."""

from __future__ import annotations

import threading
from typing import Any

from distributed import WorkerPlugin, get_worker

from fastopt._workers.protocol import ReceivedTask


class TaskPlugin(WorkerPlugin):  # type: ignore[misc]
    """Holds the pickled task. Each thread gets its own copy, since a task may keep state."""

    def __init__(self, parcel: bytes) -> None:
        self._parcel = parcel
        self._tasks: dict[int, ReceivedTask] = {}

    def task(self) -> ReceivedTask:
        return self._tasks.setdefault(threading.get_ident(), ReceivedTask(self._parcel))

    def teardown(self, worker: Any) -> None:
        self._tasks.clear()


def answer(plugin_name: str, message: bytes) -> bytes:
    """What Dask runs for each message."""
    plugin: TaskPlugin = get_worker().plugins[plugin_name]
    return plugin.task().answer(message)
