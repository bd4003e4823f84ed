"""Imports point one way, as docs/architecture.md says. Lazy and typing-only ones count too."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Each list runs from the top layer down. A module may import its own group and the layers below,
# but no other group of its layer. It belongs to the longest name that it falls under.
PACKAGES = [
    ["fastopt.__main__"],
    ["fastopt.cli", "fastopt.bench"],
    ["fastopt_bench"],
    ["fastopt"],
    ["fastopt_kernels"],
]
FASTOPT = [
    ["fastopt.__main__"],
    ["fastopt.cli"],
    ["fastopt.interop", "fastopt.compat", "fastopt.bench"],
    ["fastopt.studies"],
    ["fastopt.stochastic"],
    ["fastopt.kbfgs", "fastopt._minimize"],
    ["fastopt.first_order", "fastopt.quasi_newton", "fastopt.primal_dual"],
    ["fastopt"],
]
STUDIES = [
    ["fastopt.studies"],
    ["fastopt.studies.inference", "fastopt.studies.problems"],
    ["fastopt.studies.result"],
    ["fastopt.studies.report"],
    ["fastopt.studies.estimate", "fastopt.studies.batch", "fastopt.studies.arrays"],
    ["fastopt.studies.intervals"],
]
KERNELS = [
    ["fastopt_kernels.cpu", "fastopt_kernels.cuda"],
    ["fastopt_kernels.generic"],
    ["fastopt_kernels.formulas"],
]


@pytest.fixture(scope="module")
def imports():
    """For each module of the project, the project's modules that it names in an import."""
    files = {}
    for folder in (
        ROOT / "fastopt",
        ROOT / "bench/fastopt_bench",
        ROOT / "kernels/fastopt_kernels",
    ):
        for path in folder.rglob("*.py"):
            parts = path.relative_to(folder.parent).with_suffix("").parts
            files[".".join(parts).removesuffix(".__init__")] = path
    return {module: set(imported(path, files)) & set(files) for module, path in files.items()}


def imported(path, modules):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                if submodule != "fastopt.__version__":
                    yield submodule if submodule in modules else node.module


def test_there_are_no_circles(imports):
    assert "fastopt.studies.report.table" in imports["fastopt.studies.result"]
    graphlib.TopologicalSorter(imports).prepare()  # Its CycleError lists the circle.


@pytest.mark.parametrize(
    "layers",
    [PACKAGES, FASTOPT, STUDIES, KERNELS],
    ids=["packages", "fastopt", "studies", "kernels"],
)
def test_imports_point_down(imports, layers):
    depth = {group: index for index, layer in enumerate(layers) for group in layer}
    assert set(depth) <= set(imports)

    def group_of(module):
        groups = [group for group in depth if f"{module}.".startswith(f"{group}.")]
        return max(groups, key=len, default=None)

    offenders = [
        f"{module} imports {target}"
        for module, targets in imports.items()
        for target in targets
        if module != "fastopt"  # It only gathers the public names.
        and None not in (source := group_of(module), goal := group_of(target))
        and source != goal
        and depth[source] >= depth[goal]
    ]
    assert offenders == []
