"""Kernels with one planted fault each, and a sound one, to prove that the checks can fail."""

import numpy as np

from fastopt_kernels.cuda.batches import Place, load_batch, spread_place
from fastopt_kernels.cuda.runtime import BLOCK, cuda, kernel, launch, streaming, thread_index
from fastopt_kernels.selfcheck import SelfCheck

SIZE = BLOCK - 56  # Some threads have no element.


@kernel
def sound(values, results):
    shared = cuda.shared.array(BLOCK, values.dtype)
    i = thread_index()
    if i < SIZE:
        shared[i] = values[i]
    cuda.syncthreads()
    if i < SIZE:
        results[i] = shared[max(i - 1, 0)]


@kernel
def missing_barrier(values, results):
    shared = cuda.shared.array(BLOCK, values.dtype)
    i = thread_index()
    if i < SIZE:
        shared[i] = values[i]
        results[i] = shared[max(i - 1, 0)]


@kernel
def divergent_barrier(values, results):
    shared = cuda.shared.array(BLOCK, values.dtype)
    i = thread_index()
    if i < SIZE:
        shared[i] = values[i]
        cuda.syncthreads()
        results[i] = shared[max(i - 1, 0)]


@kernel
def mismatched_barriers(values, results):
    if thread_index() < SIZE:
        cuda.syncthreads()
        results[thread_index()] = values[max(thread_index() - 1, 0)]
    else:
        cuda.syncthreads()


@kernel
def unwritten_shared_memory(values, results):
    shared = cuda.shared.array(BLOCK, values.dtype)
    i = thread_index()
    if i < SIZE:
        results[i] = values[max(i - 1, 0)] + shared[i]


@kernel
def unwritten_result(values, results):
    i = thread_index()
    if i < SIZE - 1:
        results[i] = values[max(i - 1, 0)]


@kernel
def read_past_the_end(values, results):
    i = thread_index()
    value = values[max(i - 1, 0)]
    if i < SIZE:
        results[i] = value


@kernel
def read_before_the_start(values, results):
    i = thread_index()
    if i < SIZE:
        value = values[i - 1]
        results[i] = value if i else values[0]


@kernel
def address_past_the_end(address, results):
    load_batch((address,), spread_place(0, SIZE + 1), results[0])


@kernel
def address_misaligned(address, results):
    load_batch((address,), Place(1, SIZE, True), results[0])


@kernel
def float64_leak(values, results):
    i = thread_index()
    if i < SIZE:
        results[i] = values[max(i - 1, 0)] * 0.1 * 10


@kernel
def local_array(values, results):
    scratch = cuda.local.array(SIZE, values.dtype)
    i = thread_index()
    for j in range(values.size):
        scratch[j] = values[j]
    if i < SIZE:
        results[i] = scratch[max(i - 1, 0)]


@streaming
@kernel
def one_load_at_a_time(values, results):
    for i in range(thread_index(), results.size, BLOCK):
        results[i] = values[max(i - 1, 0)]


@kernel
def float_atomic(values, results):
    if thread_index() < SIZE:
        cuda.atomic.add(results, 0, values[thread_index()])


def _case(function):
    """Each kernel should shift its input along by one place."""

    def shift(_, make):
        values = make.normal(SIZE)
        if make.xp is np:
            return np.concatenate([values[:1], values[:-1]])
        results = make.xp.empty_like(values)
        source = (
            values.data.ptr if function in (address_past_the_end, address_misaligned) else values
        )
        launch(function, 1, source, results)
        return results

    return SelfCheck("norms", function.name.partition(".")[2], shift, "2n")  # Any family would do.


_CASES = [_case(value) for value in list(globals().values()) if isinstance(value, type(sound))]
BY_NAME = {case.operation: case for case in _CASES}
