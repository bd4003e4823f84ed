"""The operations in a user's own file."""

import importlib.util
import sys
import traceback
from dataclasses import replace
from pathlib import Path

from fastopt_bench.registry import Operation


def operations_in(path: Path) -> dict[str, Operation]:
    """Run the file as a module. Its operations' own contenders take their functions' names."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    sys.path.insert(0, str(path.resolve().parent))  # As for a script, which imports its neighbours.
    # Under its own name where that is free, since Numba's disk cache and pickle import it by name.
    name = path.stem if path.stem not in sys.modules else f"_benchmarked_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None  # There is one for every .py file.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ValueError(f"{path} cannot be loaded:\n{_from_the_file_on(error, path)}") from None
    found = [item for item in vars(module).values() if isinstance(item, Operation)]
    if not found:
        raise ValueError(f"{path} has no function that is decorated with fastopt.bench.operation")
    return {item.name: replace(item, family=path.stem, subject=item.name) for item in found}


def _from_the_file_on(error: Exception, path: Path) -> str:
    """The traceback, without the frames that loaded the file."""
    trace = error.__traceback__
    while trace is not None and Path(trace.tb_frame.f_code.co_filename).name != path.name:
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, trace)).rstrip()
