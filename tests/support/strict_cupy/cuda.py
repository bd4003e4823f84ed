"""Devices and streams. They only keep track of which is current, and of which waits for which."""

import itertools
import threading
from collections import defaultdict
from types import SimpleNamespace

from tests.support.strict_cupy.activity import activity

_pointers = itertools.count(0x1000, 0x10)
_capturing = set()  # The pointers of streams


class _Thread(threading.local):
    """As in CuPy, `use` sets the current device or stream, and only `with` keeps a stack."""

    def __init__(self):
        self.device = 0
        self.earlier_devices = []
        self.streams = defaultdict(lambda: Stream.null)
        self.entered_streams = defaultdict(lambda: [Stream.null])


_thread = _Thread()


class Device:
    def __init__(self, device=None):
        self.id = _thread.device if device is None else int(device)

    def __enter__(self):
        _thread.earlier_devices.append(_thread.device)
        _thread.device = self.id
        return self

    def __exit__(self, *_):
        _thread.device = _thread.earlier_devices.pop()

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def synchronize(self):
        activity.waits += 1


class Event:
    def __init__(self, stream):
        self._stream = stream


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(_pointers)

    @classmethod
    def from_external(cls, obj):
        stream = cls()
        version, stream.ptr = obj.__cuda_stream__()
        assert version == 0
        return stream

    def record(self):
        return Event(self.ptr)

    def wait_event(self, event):
        activity.joins.append((event._stream, self.ptr, len(activity.launches)))

    def use(self):
        _thread.streams[_thread.device] = self
        return self

    def __enter__(self):
        _thread.entered_streams[_thread.device].append(self)
        return self.use()

    def __exit__(self, *_):
        """This forgets any stream that `use` chose before the block."""
        entered = _thread.entered_streams[_thread.device]
        entered.pop()
        entered[-1].use()

    def begin_capture(self):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        _capturing.add(self.ptr)

    def end_capture(self):
        _capturing.remove(self.ptr)

    def is_capturing(self):
        return self.ptr in _capturing

    def synchronize(self):
        activity.waits += 1


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    return _thread.streams[_thread.device if device_id == -1 else device_id]


def _upload():
    if get_current_stream().is_capturing():
        raise RuntimeError("the current stream is capturing, so H2D transfers are disallowed")
    activity.uploads += 1


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self._owner = ptr, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


runtime = SimpleNamespace(
    getDevice=lambda: _thread.device,
    getDeviceCount=lambda: 1,
    pointerGetAttributes=lambda _: SimpleNamespace(device=0),
    streamSynchronize=lambda _: Stream.null.synchronize(),
    setDevice=lambda device: setattr(_thread, "device", device),
    getDeviceProperties=lambda _: {"name": b"Emulated card", "major": 9, "minor": 0},
)
