"""What every pool offers, and how results and failures travel back from a worker."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from fastopt._workers.errors import SamplingError, describe

Task = Callable[[Any], Any]

LOOK_AHEAD = 2
"""How many messages for each worker may be under way or unread, which bounds the memory used."""


class Pool(Protocol):
    """Workers that apply one task to many messages."""

    @property
    def size(self) -> int:
        """How many messages it can work on at once."""

    def start(self, task: Task) -> None:
        """Give each worker its copy of the task."""

    def map(self, messages: Iterable[Any]) -> Iterator[Any]:
        """Yield the task's results in order. Messages and results must suit plain pickle.

        Raises:
            SamplingError: The task raised, or a worker was lost for good.
        """

    def close(self) -> None:
        """Release the workers, whatever they are doing."""


class WorkerTraceback(Exception):
    """The text of an exception in a worker. The exception itself may not survive pickling."""


class Reply(NamedTuple):
    """A task's result, or its failure."""

    result: Any = None
    error: SamplingError | None = None
    traceback: str = ""

    def unwrap(self) -> Any:
        if self.error is None:
            return self.result
        raise self.error from (WorkerTraceback(f"\n{self.traceback}") if self.traceback else None)


def encode(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def as_sampling_error(error: BaseException) -> SamplingError:
    """The error itself if it is ours, or else one that quotes it."""
    if isinstance(error, SamplingError):
        return error
    exit_code = error.code if isinstance(error, SystemExit) else None
    return SamplingError(
        f"a worker raised {describe(error)}",
        exit_code=exit_code if isinstance(exit_code, int) else None,
    )
