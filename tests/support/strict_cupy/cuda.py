"""Devices and streams. They only keep track of which is current, and of which waits for which."""

import itertools
from contextvars import ContextVar
from types import SimpleNamespace

from tests.support.strict_cupy.activity import activity

_pointers = itertools.count(0x1000, 0x10)
_devices = ContextVar("devices", default=(0,))
_streams = ContextVar("streams", default=())


class Device:
    def __init__(self, device=None):
        self.id = _devices.get()[-1] if device is None else int(device)

    def __enter__(self):
        _devices.set((*_devices.get(), self.id))
        return self

    def __exit__(self, *_):
        _devices.set(_devices.get()[:-1])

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

    def __enter__(self):
        _streams.set((*_streams.get(), self))
        return self

    def __exit__(self, *_):
        _streams.set(_streams.get()[:-1])

    def synchronize(self):
        activity.waits += 1


def get_current_stream():
    return (Stream(null=True), *_streams.get())[-1]


runtime = SimpleNamespace(
    getDevice=lambda: Device().id,
    getDeviceProperties=lambda _: {"name": b"Emulated card", "major": 9, "minor": 0},
)
