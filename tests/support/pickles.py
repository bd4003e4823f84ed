"""Copies made as joblib makes them for its workers."""

import pickle


def with_read_only_buffers(value):
    """A pickled copy whose NumPy arrays are all read-only."""
    buffers = []
    data = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])
