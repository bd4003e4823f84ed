"""The pool of one worker, which is this process."""

from collections.abc import Iterable, Iterator
from typing import Any

from fastopt._workers.errors import SamplingError, describe
from fastopt._workers.protocol import Task


class SerialPool:
    """Runs the task itself, with nothing pickled, and fails as the other pools do."""

    size = 1

    def start(self, task: Task) -> None:
        self._task = task

    def map(self, messages: Iterable[Any]) -> Iterator[Any]:
        for message in messages:
            try:
                results = [self._task(message)]
            except SamplingError:
                raise
            except Exception as error:
                raise SamplingError(f"sampling raised {describe(error)}") from error
            yield results.pop()  # A large result must not stay here while the next is made.

    def close(self) -> None:
        pass
