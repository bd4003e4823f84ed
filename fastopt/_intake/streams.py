"""Which CUDA stream a call works on, and its order against other libraries' streams."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

StreamOwner: TypeAlias = Literal["cupy", "torch"] | int
"""A library, for its current stream, or else a stream's pointer."""

_scope: ContextVar[DeviceScope | None] = ContextVar("fastopt_device_scope", default=None)
_LEGACY_DEFAULT = 1  # The default stream's other name, which `__cuda_array_interface__` uses.


class DeviceScope:
    """Until it is closed, CuPy works on this device, and on PyTorch's current stream if asked."""

    def __init__(self, cupy: Any, device: int, *, on_torch_stream: bool) -> None:
        cuda = self._cuda = cupy.cuda
        self._device, self._users_device = device, cuda.runtime.getDevice()
        self.owners: set[StreamOwner] = {"torch" if on_torch_stream else "cupy"}  # Joined so far
        self._joined: dict[int, Any] = {}
        if device != self._users_device:
            cuda.runtime.setDevice(device)
        self._stream = self._cupy_stream = cuda.get_current_stream(device)
        self._token = _scope.set(self)
        try:
            if on_torch_stream and (pointer := self._torch_pointer()) != self._stream.ptr:
                self._stream = _external_stream(cuda, pointer).__enter__()
            refuse_capture(self._stream)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        try:
            for theirs in self._joined.values():
                theirs.wait_event(self._stream.record())
        finally:
            if self._stream is not self._cupy_stream:
                self._stream.__exit__(None, None, None)
                self._cupy_stream.use()  # Leaving `with` forgets a stream that `use` had chosen.
            if self._device != self._users_device:
                self._cuda.runtime.setDevice(self._users_device)
            _scope.reset(self._token)

    def join(self, owner: StreamOwner) -> None:
        if owner in self.owners:
            return
        self.owners.add(owner)
        if isinstance(owner, int):
            pointer = 0 if owner == _LEGACY_DEFAULT else owner
        else:
            pointer = self._cupy_stream.ptr if owner == "cupy" else self._torch_pointer()
        if pointer != self._stream.ptr and pointer not in self._joined:
            theirs = _external_stream(self._cuda, pointer)
            refuse_capture(theirs)
            self._stream.wait_event(theirs.record())
            self._joined[pointer] = theirs

    def _torch_pointer(self) -> int:
        pointer: int = sys.modules["torch"].cuda.current_stream(self._device).cuda_stream
        return pointer


def join(owner: StreamOwner) -> None:
    """Say that the open call, if there is one, uses an array of this stream.

    The call's work then starts after what that stream holds now, and whatever is queued there
    later starts after the call's. DLPack gives only the first half. The host waits for neither.
    A call joins each stream once, so what a callback returns needs a call of its own.
    """
    if (scope := _scope.get()) is not None:
        scope.join(owner)


def refuse_capture(stream: Any) -> None:
    if stream.is_capturing():
        raise RuntimeError(
            "fastopt cannot run during CUDA graph capture: a replay would keep this call's step "
            "count, learning rate and other host values. Call it outside the captured region."
        )


def _external_stream(cuda: Any, pointer: int) -> Any:
    # Older versions of PyTorch do not speak the stream protocol themselves.
    return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, pointer)))
