"""Which cases a command line asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fastopt_bench.registry import Case, Operation
from fastopt_bench.results import CaseResult


@dataclass(frozen=True)
class Selection:
    """Operations or families by name (all, if none), and text that a case's title must hold."""

    names: Sequence[str] = ()
    text: str = ""

    def cases(
        self, operations: Mapping[str, Operation], *, device: str, long: bool
    ) -> list[tuple[Operation, Case]]:
        """The cases to run. Asking for none, or for an unknown name, is a `ValueError`."""
        known = {*operations, *(operation.family for operation in operations.values())}
        if unknown := [name for name in self.names if name not in known]:
            raise ValueError(
                f"there is no operation or family {unknown[0]!r}; "
                f"choose from {', '.join(sorted(known))}"
            )
        matches = [
            (operation, case)
            for operation in operations.values()
            for case in operation.cases
            if case.device == device and self._wants(operation.family, operation.name, case.name())
        ]
        chosen = [(operation, case) for operation, case in matches if long or not case.long]
        if not chosen:
            hint = "they need --long" if matches else "--list shows them all"
            raise ValueError(f"no {device} case is selected; {hint}")
        return chosen

    def saved(self, results: Sequence[CaseResult]) -> list[CaseResult]:
        """The saved cases to show."""
        chosen = [r for r in results if self._wants(r.family, r.operation, r.usual_case)]
        if not chosen:
            raise ValueError("no saved case is selected")
        return chosen

    def _wants(self, family: str, operation: str, case: str) -> bool:
        named = not self.names or family in self.names or operation in self.names
        return named and self.text in f"{operation} {case}"
