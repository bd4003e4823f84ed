"""Compiles the kernels that a case launches for real cards, and reads what came out."""

import functools
import re
from typing import NamedTuple

from tests.support.emulator import emulated
from tests.support.strict_cupy.activity import activity, counting

ARCHITECTURES = (80, 90)

# Loads, stores, moves and conversions are not arithmetic: a kernel may narrow a float64 scalar.
_FLOAT64_ARITHMETIC = re.compile(
    r"\b(?:add|sub|mul|fma|mad|div|rcp|sqrt|rsqrt|min|max|setp)(?:\.\w+)*\.f64\b"
)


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


def faults(built, dtype):
    """What the compile check objects to in a build that a case of this dtype launched."""
    found = []
    if ".local" in built.ptx or built.stack_bytes:
        found.append("uses local memory")
    if built.spilled_bytes:
        found.append("spills registers")
    if dtype == "float32" and not built.kernel.widens and _FLOAT64_ARITHMETIC.search(built.ptx):
        found.append("does float64 arithmetic on float32 arrays")
    return [f"{built.kernel.name} {fault} on sm_{built.architecture}" for fault in found]


def compile_check(case, dtype):
    """Every fault in the kernels that a case launches, on every architecture."""
    _, launches = trace(case, dtype)
    return [
        fault
        for launch in dict.fromkeys(launches)
        for architecture in ARCHITECTURES
        for fault in faults(build(*launch, architecture), dtype)
    ]
