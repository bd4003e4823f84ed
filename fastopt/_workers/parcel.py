"""A task on its way to the workers, with the modules and settings that it has in this process."""

import importlib
import io
import os
import pickle
import sys
import threading
import traceback
import uuid
from collections.abc import Collection
from contextlib import ExitStack
from importlib.machinery import ExtensionFileLoader
from queue import SimpleQueue
from typing import Any, NamedTuple

from fastopt._workers.errors import SamplingError, describe
from fastopt._workers.protocol import Reply, Task, as_sampling_error, encode
from fastopt._workers.settings import current_settings, settings_applied

_INTERPRETER = uuid.uuid4().hex
_importing = threading.Lock()


class Parcel(NamedTuple):
    """What a worker is sent once.

    Attributes:
        pickles: The task, then each of the user's modules that it reaches, and last None.
        packages: The top-level names of the user's modules that the task reaches.
        folders: Those on the path that hold them.
        sender: Tells this process from every other.
    """

    pickles: bytes
    packages: Collection[str]
    folders: list[str]
    settings: dict[int, Any]
    sender: tuple[str, int]


def pack(task: Task) -> Parcel:
    """Raises `UnsendableError` if the task holds something that cannot leave this process."""
    from fastopt._workers.pickling import pickled_with_modules

    pickles, packages = pickled_with_modules(task)
    homes = [f"{package}{suffix}" for package in packages for suffix in ("", ".py")]
    folders = [
        os.path.abspath(folder)
        for folder in sys.path
        if any(os.path.exists(os.path.join(folder, home)) for home in homes)
    ]
    return Parcel(pickles, packages, folders, current_settings(), (_INTERPRETER, os.getpid()))


class ReceivedTask:
    """A worker's copies of the task, one for each of its threads, since a task may keep state.

    They are loaded on first use, so that a failure gets a reply.
    """

    def __init__(self, parcel: Parcel, threads: int = 1) -> None:
        self._parcel = parcel
        self._unloaded = threads
        self._idle: SimpleQueue[Task] = SimpleQueue()
        self._undo = ExitStack()

    def answer(self, message: bytes) -> bytes:
        """The encoded `Reply` to an encoded message. Nothing escapes, not even `SystemExit`.

        The message `...` only loads the task.
        """
        try:
            self._load_all()
            task = self._idle.get()
            try:
                with settings_applied(self._parcel.settings, self._undo):
                    order = pickle.loads(message)
                    return encode(Reply(None if order is ... else task(order)))
            finally:
                self._idle.put(task)
        except BaseException as error:
            text = "".join(traceback.format_exception(error.__cause__ or error))
            return encode(Reply(error=as_sampling_error(error), traceback=text.rstrip()))

    def close(self) -> None:
        """Give a worker that lives on its own modules and settings back."""
        self._undo.close()

    def _load_all(self) -> None:
        with _importing:
            while self._unloaded:
                try:
                    self._idle.put(self._load())
                except Exception as error:
                    raise SamplingError(
                        f"a worker could not load the function that it was sent: {describe(error)}"
                    ) from error
                self._unloaded -= 1
            self._parcel = self._parcel._replace(pickles=b"")

    def _load(self) -> Any:
        parcel = self._parcel
        unpickler = pickle.Unpickler(io.BytesIO(parcel.pickles))
        if parcel.sender == (_INTERPRETER, os.getpid()):  # Dask's workers may be our own threads.
            return unpickler.load()
        self._undo.callback(setattr, sys, "path", sys.path)
        sys.path = [*parcel.folders, *sys.path]
        importlib.invalidate_caches()
        # A worker that has served before may have imported older code.
        self._undo.callback(_swap_modules, parcel.packages, _swap_modules(parcel.packages, {}))
        with settings_applied(parcel.settings, self._undo):
            task = unpickler.load()
            while module := unpickler.load():
                module.install()
        return task


def _swap_modules(packages: Collection[str], new: dict[str, Any]) -> dict[str, Any]:
    """Put `new` in the place of all that is loaded of these packages, and return what was there."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    # An extension module may not survive a second import, so it stays.
    old = {name: sys.modules.pop(name) for name in names if not _is_extension(sys.modules[name])}
    sys.modules.update(new)
    return old


def _is_extension(module: object) -> bool:
    return isinstance(getattr(module, "__loader__", None), ExtensionFileLoader)
