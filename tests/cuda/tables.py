"""The generated tables of docs/cuda-kernels.md. `python -m tests.cuda.tables` rewrites them."""

import re
from collections import defaultdict
from importlib import metadata
from pathlib import Path

from fastopt_kernels import selfcheck
from tests.support import ptx

PAGE = Path(__file__).parents[2] / "docs" / "cuda-kernels.md"


def operations_table():
    rows = []
    for case in selfcheck.all_cases():
        counts, launches = ptx.trace(case, "float32")
        family = f"{case.family}."
        kernels = dict.fromkeys(kernel.name.removeprefix(family) for kernel, _ in launches)
        figures = counts.launches, counts.operations, counts.waits
        rows.append([f"`{case.name}`", *figures, case.moves, ", ".join(kernels)])
    return _table(["Operation", "Launches", "CuPy", "Waits", "Elements moved", "Kernels"], rows)


def kernels_table():
    builds = defaultdict(lambda: defaultdict(list))
    for case in selfcheck.all_cases():
        for dtype in selfcheck.DTYPES:
            for kernel, library in ptx.trace(case, dtype)[1]:
                builds[kernel.name][dtype].append(ptx.build(kernel, library, 90))
    rows = []
    for name, by_dtype in sorted(builds.items()):
        every = [each for dtype in selfcheck.DTYPES for each in by_dtype[dtype]]
        registers = [
            _span(each.registers for each in by_dtype[dtype]) for dtype in selfcheck.DTYPES
        ]
        shared, spilled = (each.shared_bytes for each in every), (e.spilled_bytes for e in every)
        at_once = _span(ptx.bytes_at_once(each.ptx) for each in every if each.kernel.is_streaming)
        rows.append([f"`{name}`", *registers, max(shared), max(spilled), at_once])
    headings = [
        "Kernel",
        "Registers, float32",
        "Registers, float64",
        "Shared bytes",
        "Spilled bytes",
        "Bytes at once",
    ]
    versions = [f"{name} {metadata.version(name)}" for name in ("numba-cuda", "nvidia-nvjitlink")]
    return f"Compiled for sm_90 by {' and '.join(versions)}.\n\n{_table(headings, rows)}"


def _span(figures):
    figures = sorted(set(figures))
    return "–".join(map(str, figures[:1] + figures[1:][-1:]))


def _table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def with_table(page, name, table):
    """The page, with the text between a generated table's markers replaced."""
    between = rf"(?s)(?<=<!-- generated: {name} -->\n).*?(?=<!-- end -->)"
    page, found = re.subn(between, lambda _: f"{table}\n", page, count=1)
    assert found == 1, f"the page has no place for the table of {name}"
    return page


if __name__ == "__main__":
    page = with_table(PAGE.read_text("utf-8"), "operations", operations_table())
    PAGE.write_text(with_table(page, "kernels", kernels_table()), "utf-8")
