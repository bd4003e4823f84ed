"""What the three back ends have in common: one module, and one Protocol, for each family.

A family named `f` is implemented by `generic/f.py`, `cpu/f.py` and `cuda/f.py`. Kernels check
nothing: `fastopt` has done so before it calls them.
"""

import importlib
from typing import Generic, Literal, TypeAlias, TypeVar, cast

Backend: TypeAlias = Literal["generic", "cpu", "cuda"]
Kernels = TypeVar("Kernels")


class Family(Generic[Kernels]):
    """Finds a family's module in a back end, importing it (and so Numba) on first use."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._modules: dict[Backend, Kernels] = {}

    def on(self, backend: Backend) -> Kernels:
        try:
            return self._modules[backend]
        except KeyError:
            module = importlib.import_module(f"fastopt_kernels.{backend}.{self.name}")
            return self._modules.setdefault(backend, cast(Kernels, module))
