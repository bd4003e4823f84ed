"""A kernel's NVVM IR, retargeted to the CPU and run under scheduler.c."""

import ctypes
import functools
import itertools
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import llvmlite.binding as llvm

from tests.support.optional import unavailable

_SHARED_ARRAY = re.compile(r'(?m)^(@"_cudapy_smem[^"]*") = .*?global (\[.*?\])')
_BARRIER_CALL = re.compile(r'call void @"llvm\.nvvm\.barrier0"\(\)')
_one_grid_at_a_time = threading.Lock()


class DivergentBarrier(RuntimeError):
    """The threads of a block did not all reach the same barrier, which may hang a card."""


class Program:
    def __init__(self, sources, entry_name):
        self._scheduler = _scheduler()
        barriers = itertools.count()
        sources = [_for_host(source, barriers) for source in sources]
        module = llvm.parse_assembly(sources[0])
        for source in sources[1:]:
            module.link_in(llvm.parse_assembly(source))
        parameters = [str(each.type) for each in module.get_function(entry_name).arguments]
        shared_arrays = dict(_SHARED_ARRAY.findall("\n".join(sources)))
        for name in shared_arrays:
            module.get_global_variable(name.strip('@"')).linkage = "external"
        module.link_in(llvm.parse_assembly(_entry_point(entry_name, parameters)))
        module.link_in(llvm.parse_assembly(_poisoner(shared_arrays)))
        module.triple = llvm.get_process_triple()
        module.verify()
        _refuse_unresolved_calls(module)
        self._engine = _engine_that_fuses(module)
        self._engine.finalize_object()
        self._entry_points = [
            ctypes.c_void_p(self._engine.get_function_address(name))
            for name in ("emulator_entry", "emulator_poison")
        ]

    def run(self, parameters, blocks, threads, backwards):
        """Run a grid. As the driver does, it takes the address of a pointer to each parameter."""
        pointers = ctypes.c_void_p(parameters)
        with _one_grid_at_a_time:
            converged = self._scheduler.emulator_launch(
                *self._entry_points, pointers, blocks, threads, ctypes.c_bool(backwards)
            )
        if not converged:
            raise DivergentBarrier("the threads of a block did not all reach the same barrier")


@functools.cache
def _cpu_features():
    """x86 must be asked for its fused multiply-add. Other processors always have one."""
    return "+fma" if llvm.get_host_cpu_features().get("fma") else ""


def _engine_that_fuses(module):
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(opt=1, features=_cpu_features())
    # Numba passes each value through memory, where a product could not meet its sum.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return llvm.create_mcjit_compiler(module, machine)


@functools.cache
def _scheduler():
    compiler = shutil.which("cc") or shutil.which("gcc")
    if compiler is None:
        unavailable("the CUDA emulator needs a C compiler")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("scheduler.c"), Path(folder, "scheduler.so")
        # A fortified longjmp refuses to change stacks.
        flags = ["-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE"]
        subprocess.run([compiler, *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL)
    library.emulator_launch.restype = ctypes.c_bool
    return library


def _for_host(source, barriers):
    """Replace what only a GPU has. Each barrier gets a number, so that mismatches show."""
    source = re.sub(r"(?m)^(target |!).*$|, !\w[\w.]* !\d+", "", source)  # Target and metadata
    source = re.sub(r" ?addrspace\(\d\)", "", source).replace("addrspacecast", "bitcast")
    source = re.sub(r"llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.(\w)", r"emulator_\1_\2", source)
    source = _BARRIER_CALL.sub(
        lambda _: f"call void @emulator_barrier(i32 {next(barriers)})", source
    )
    source = source.replace('@"llvm.nvvm.barrier0"()', "@emulator_barrier(i32)")
    source = re.sub(r'@"__nv_(isnan|isinf|signbit)d"', r'@"__\1"', source)
    source = re.sub(r'@"__nv_(?:isfinited|finite)"', '@"finite"', source)
    source = re.sub(r"= (fadd|fsub|fmul) ", r"= \1 contract ", source)
    source = source.replace('@"__nv_', '@"')  # The rest of libdevice has libm's names.
    if unsupported := set(re.findall(r"llvm\.nvvm[\w.]+| asm |atomicrmw fadd", source)):
        raise NotImplementedError(f"the emulator lacks {sorted(unsupported)}")
    return source


def _entry_point(name, parameters):
    """A function that calls the kernel with the values behind an array of pointers."""
    loads = [
        f"%slot{i} = getelementptr ptr, ptr %arguments, i64 {i}\n"
        f"%pointer{i} = load ptr, ptr %slot{i}\n"
        f"%value{i} = load {kind}, ptr %pointer{i}\n"
        for i, kind in enumerate(parameters)
    ]
    values = ", ".join(f"{kind} %value{i}" for i, kind in enumerate(parameters))
    return (
        f'declare void @"{name}"({", ".join(parameters)})\n'
        f"define void @emulator_entry(ptr %arguments) {{\n{''.join(loads)}"
        f'call void @"{name}"({values})\nret void\n}}'
    )


def _poisoner(shared_arrays):
    """A function that fills shared memory with NaN, since a new block finds rubbish there."""
    declarations = [f"{name} = external global {kind}\n" for name, kind in shared_arrays.items()]
    fills = [
        f"call ptr @memset(ptr {name}, i32 255, "
        f"i64 ptrtoint (ptr getelementptr ({kind}, ptr null, i32 1) to i64))\n"
        for name, kind in shared_arrays.items()
    ]
    return (
        f"{''.join(declarations)}declare ptr @memset(ptr, i32, i64)\n"
        f"define void @emulator_poison() {{\n{''.join(fills)}ret void\n}}"
    )


def _refuse_unresolved_calls(module):
    """Calling a function that this process lacks would crash it."""
    process = ctypes.CDLL(None)
    for function in module.functions:
        is_external = function.is_declaration and not function.name.startswith("llvm.")
        if is_external and not hasattr(process, function.name):
            raise NotImplementedError(f"the emulator lacks {function.name}")
