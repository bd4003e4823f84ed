"""`--set`: an operation's cases at other sizes, dtypes or settings. A list of sizes is a sweep."""

import inspect
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args, get_origin

from fastopt_bench.registry import Case, Operation
from fastopt_bench.units import count_from

_TRUTHS = {"true": True, "false": False}


@dataclass(frozen=True)
class Overrides:
    """The values that were given for each parameter, as they were typed."""

    values: Mapping[str, Sequence[str]]

    @classmethod
    def parse(cls, assignments: Sequence[str]) -> "Overrides":
        values: dict[str, list[str]] = {}
        for assignment in assignments:
            name, _, listed = (part.strip() for part in assignment.partition("="))
            items = [item.strip() for item in listed.split(",")]
            if not (name and all(items)):
                raise ValueError(f"--set takes NAME=VALUE or NAME=A,B,C; got {assignment!r}")
            if re.search(r",0\d\d\b", listed):  # As a list, 1,048,576 would be three tiny sizes.
                raise ValueError(f"in --set a comma separates values; write {listed} without any")
            if name == "device":
                raise ValueError("choose the device with --device, not with --set")
            values.setdefault(name, []).extend(items)
        return cls(values)

    def cases(self, operation: Operation, usual: Sequence[Case]) -> list[Case]:
        """Each distinct case that the usual ones become. Only an unchanged one keeps targets.

        Raises:
            ValueError: The operation lacks one of the parameters, or cannot take a value.
        """
        parameters = inspect.signature(operation.build, eval_str=True).parameters
        if unknown := [name for name in self.values if name not in parameters]:
            has = ", ".join(name for name in parameters if name != "device") or "none"
            raise ValueError(f"{operation.name} has no parameter {unknown[0]!r}; it has {has}")

        def arguments(case: Case) -> dict[str, object]:
            return {name: p.default for name, p in parameters.items()} | case.arguments()

        targets = {repr(arguments(case)): case.targets for case in usual}
        cases: dict[str, Case] = {}
        for case in usual:
            choices = {
                name: [_value(parameters[name], arguments(case)[name], text) for text in texts]
                for name, texts in self.values.items()
            }
            swept = next((name for name, values in choices.items() if _is_sweep(values)), None)
            for values in itertools.product(*choices.values()):
                changed = Case(once=case.once)
                changed.parameters = case.parameters | dict(zip(choices, values, strict=True))
                changed.swept = swept
                changed.targets = targets.get(key := repr(arguments(changed)), ())
                cases.setdefault(key, changed)
        return list(cases.values())


def _is_sweep(values: Sequence[object]) -> bool:
    return len(set(values)) > 1 and type(values[0]) is int


def _value(parameter: inspect.Parameter, now: object, text: str) -> object:
    """The text as one of the parameter's `Literal` choices, or with the type of its value now."""
    choices: Mapping[str, object] = _TRUTHS if isinstance(now, bool) else {}
    if get_origin(parameter.annotation) is Literal:
        choices = {str(choice).lower(): choice for choice in get_args(parameter.annotation)}
    try:
        if choices:
            wanted = f"one of {', '.join(choices)}"
            return choices[text.lower()]
        if isinstance(now, int):
            wanted = "a whole number above 0, such as 12345 or 1e6"
            return count_from(text)
        wanted = "a number"
        return float(text) if isinstance(now, float) else text
    except (KeyError, ValueError):
        raise ValueError(f"--set {parameter.name} must be {wanted}; got {text!r}") from None
