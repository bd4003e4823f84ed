"""An optimizer's settings, described once for its constructors, its checks and its saved state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from fastopt import _checks
from fastopt._state.fields import SavedFields

Check: TypeAlias = Callable[[str, Any], Any]

POSITIVE = partial(_checks.number, above=0)
NOT_NEGATIVE = partial(_checks.number, at_least=0)
FRACTION = partial(_checks.number, at_least=0, at_most=1)
DECAY = partial(_checks.number, at_least=0, below=1)
FLAG = _checks.flag


def one_of(*options: str) -> Check:
    return partial(_checks.choice, options=options)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


class CheckedSettings:
    """Settings as plain Python values, each an attribute.

    Args:
        given: A constructor's arguments, a parameter group or saved settings. It may hold more.
    """

    SETTINGS: ClassVar[Mapping[str, Check]]
    """Each keyword, which is also its saved key, and its check. A new one needs `ADDED_LATER`."""

    def __init__(self, given: Mapping[str, Any] | SavedFields) -> None:
        for key, check in self.SETTINGS.items():
            setattr(self, key, check(key, given[key]))
        self.reconcile()

    def reconcile(self) -> None:
        """Refuse settings that do not go together, and fill in those that depend on others."""

    def as_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.SETTINGS}

    if TYPE_CHECKING:

        def __getattr__(self, key: str) -> Any: ...
