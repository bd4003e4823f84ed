"""The part of a cluster pool that lives on Dask's workers."""

from typing import Any

from distributed import WorkerPlugin, get_worker

from fastopt._workers.parcel import Parcel, ReceivedTask


class TaskPlugin(WorkerPlugin):  # type: ignore[misc]
    """Holds the task on each worker for as long as the pool is open."""

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel

    def setup(self, worker: Any) -> None:
        self.task = ReceivedTask(self._parcel, worker.state.nthreads)

    def teardown(self, worker: Any) -> None:
        self.task.close()


def answer(plugin_name: str, message: bytes) -> bytes:
    """What Dask runs for each message."""
    plugin: TaskPlugin = get_worker().plugins[plugin_name]
    return plugin.task.answer(message)
