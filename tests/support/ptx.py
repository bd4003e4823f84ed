"""Compiles the kernels that a case launches for real cards, and reads what came out."""

import functools
import re
from typing import NamedTuple

from tests.support.emulator import emulated
from tests.support.strict_cupy.activity import activity, counting

ARCHITECTURES = (80, 90)

# An H100 needs about 15 KB in flight on each multiprocessor. At 64 registers, 1,024 threads run.
MOST_REGISTERS = 64
LEAST_BYTES_AT_ONCE = 16

# Loads, stores, moves and conversions are not arithmetic: a kernel may narrow a float64 scalar.
_FLOAT64_ARITHMETIC = re.compile(
    r"\b(?:add|sub|mul|fma|mad|div|rcp|sqrt|rsqrt|min|max|setp)(?:\.\w+)*\.f64\b"
)
# Loads of 64-bit integers are of addresses and indices, which other loads then wait for.
_DEVICE_ACCESS = re.compile(
    r"\b(ld(?!\.global\.u64)|st)(?:\.global)?(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)\s"
)
_BARRIER = re.compile(r"\bbar(?:rier)?\.sync")
_LABEL = re.compile(r"(?m)^(\$\w+):")
_BRANCH = re.compile(r"\bbra(?:\.uni)?\s+(\$\w+);")


class Build(NamedTuple):
    """One kernel, for one set of argument types and one architecture."""

    kernel: object
    architecture: int
    ptx: str
    registers: int
    shared_bytes: int
    stack_bytes: int
    spilled_bytes: int


def trace(case, dtype):
    """Emulate a case. Return its counts, and each launch's (kernel, code library)."""
    from fastopt_kernels.cuda.runtime import KERNELS

    first = len(activity.launches)
    with emulated(), counting() as counts:
        case.run("cuda", dtype)
    owners = {
        compiled.library: kernel
        for kernel in KERNELS
        for compiled in kernel.dispatcher.overloads.values()
    }
    return counts, [(owners[each.library], each.library) for each in activity.launches[first:]]


@functools.cache
def build(kernel, library, architecture):
    from cuda.bindings import nvjitlink

    (ptx,) = library.get_asm_strs(cc=divmod(architecture, 10))
    options = [f"-arch=sm_{architecture}", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx), kernel.name)
        nvjitlink.complete(linker)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)

    def figures(pattern):
        return [int(figure) for figure in re.findall(pattern, log.decode())]

    return Build(
        kernel,
        architecture,
        ptx,
        registers=max(figures(r"[Uu]sed (\d+) registers")),
        shared_bytes=max(figures(r"(\d+) bytes smem"), default=0),
        stack_bytes=max(figures(r"(\d+) bytes stack frame")),
        spilled_bytes=max(figures(r"(\d+) bytes spill stores")),
    )


def accesses(ptx):
    """("ld" or "st", bytes) for each access to device memory, in order."""
    return [
        (kind, int(count or 1) * int(bits) // 8)
        for kind, count, bits in _DEVICE_ACCESS.findall(ptx)
    ]


def bytes_at_once(ptx):
    """The most that an innermost loop loads with no store or barrier to hold the next load back.

    If any such loop stores, the others are taken to be minor, and are left out. Both sides of a
    branch count, so the result is an upper bound.
    """
    loops = _innermost_loops_that_load(ptx)
    most = 0
    for loop in [each for each in loops if "st" in dict(accesses(each))] or loops:
        for stretch in _BARRIER.split(loop):
            loaded = 0
            for kind, size in accesses(stretch):
                loaded = loaded + size if kind == "ld" else 0
                most = max(most, loaded)
    return most


def _innermost_loops_that_load(ptx):
    labels = {match[1]: match.start() for match in _LABEL.finditer(ptx)}
    spans = [(labels[branch[1]], branch.end()) for branch in _BRANCH.finditer(ptx)]
    loops = {(start, end) for start, end in spans if "ld" in dict(accesses(ptx[start:end]))}
    return [
        ptx[start:end]
        for start, end in loops
        if not any(start < inner_start and inner_end <= end for inner_start, inner_end in loops)
    ]


def faults(built, dtype):
    """What the compile check objects to in a build that a case of this dtype launched."""
    found = []
    if ".local" in built.ptx or built.stack_bytes:
        found.append("uses local memory")
    if built.spilled_bytes:
        found.append("spills registers")
    if dtype == "float32" and not built.kernel.widens and _FLOAT64_ARITHMETIC.search(built.ptx):
        found.append("does float64 arithmetic on float32 arrays")
    if built.kernel.is_streaming and built.registers > MOST_REGISTERS:
        found.append(f"uses over {MOST_REGISTERS} registers")
    if built.kernel.is_streaming and bytes_at_once(built.ptx) < LEAST_BYTES_AT_ONCE:
        found.append(f"loads under {LEAST_BYTES_AT_ONCE} bytes at once")
    return [f"{built.kernel.name} {fault} on sm_{built.architecture}" for fault in found]


def compile_check(case, dtype, architectures=ARCHITECTURES):
    """Every fault in the kernels that a case launches."""
    _, launches = trace(case, dtype)
    return [
        fault
        for launch in dict.fromkeys(launches)
        for architecture in architectures
        for fault in faults(build(*launch, architecture), dtype)
    ]
