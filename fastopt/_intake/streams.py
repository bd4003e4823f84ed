"""Which CUDA stream a call works on, and its order against the other library's stream."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Literal

_scope: ContextVar[DeviceScope | None] = ContextVar("fastopt_device_scope", default=None)


class DeviceScope(ExitStack[None]):
    """Until it is closed, CuPy works on this device, and on PyTorch's current stream if asked."""

    def __init__(self, cupy: Any, device: int, *, on_torch_stream: bool) -> None:
        super().__init__()
        self._cuda, self._device = cupy.cuda, device
        self._guest: str | None = "cupy" if on_torch_stream else "torch"
        try:
            self.enter_context(self._cuda.Device(device))
            self._cupy_stream = self._stream = self._cuda.get_current_stream()
            if on_torch_stream:
                self._stream = self.enter_context(self._torch_stream())
            self.callback(_scope.reset, _scope.set(self))
        except BaseException:
            self.close()
            raise

    def join(self, library: str) -> None:
        if library != self._guest:
            return
        self._guest = None
        theirs = self._cupy_stream if library == "cupy" else self._torch_stream()
        if theirs.ptr != self._stream.ptr:
            self._stream.wait_event(theirs.record())
            self.callback(lambda: theirs.wait_event(self._stream.record()))

    def _torch_stream(self) -> Any:
        pointer = sys.modules["torch"].cuda.current_stream(self._device).cuda_stream
        # Older versions of PyTorch do not speak the stream protocol themselves.
        return self._cuda.Stream.from_external(
            SimpleNamespace(__cuda_stream__=lambda: (0, pointer))
        )


def join(library: Literal["cupy", "torch"]) -> None:
    """Say that the call uses this library's array, which may belong to another stream.

    The call's work then starts after what that stream holds now, and whatever is queued there
    later starts after the call's. DLPack gives only the first half. The host waits for neither.
    """
    if (scope := _scope.get()) is not None:
        scope.join(library)
