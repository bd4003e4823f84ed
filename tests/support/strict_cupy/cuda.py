"""Devices and streams. They only keep track of which one is current."""

import itertools
from contextvars import ContextVar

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


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(_pointers)

    def __enter__(self):
        _streams.set((*_streams.get(), self))
        return self

    def __exit__(self, *_):
        _streams.set(_streams.get()[:-1])

    def synchronize(self):
        activity.waits += 1


class ExternalStream(Stream):
    def __init__(self, ptr, device_id=-1):
        self.ptr = ptr


def get_current_stream():
    return (Stream(null=True), *_streams.get())[-1]
