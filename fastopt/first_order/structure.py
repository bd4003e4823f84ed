"""The three ways to pass tensors: one array, a sequence of them, or a dict of them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Set
from typing import Any

from fastopt._intake import is_array


class Structure:
    """How a collection of tensors was passed, so that a second one can be matched to it.

    Attributes:
        keys: The dict's keys, or else positions.
        values: The tensors, in the order of `keys`.
    """

    def __init__(self, name: str, tensors: Any) -> None:
        self._name = name
        self._single = _is_one_array(tensors)
        self._keyed = hasattr(tensors, "keys") and not self._single  # As `dict` decides.
        if self._keyed:
            self.values = list(tensors.values())
        else:
            self.values = [tensors] if self._single else _as_list(name, tensors)
        self.keys = list(tensors) if self._keyed else list(range(len(self.values)))
        indexable = hasattr(tensors, "__getitem__") and not self._single
        self._collection = tensors if indexable else self.values

    def refresh(self) -> list[Any]:
        """Read `values` again, since the caller may have put other arrays in the dict or list."""
        try:
            values = [self._collection[key] for key in self.keys]
        except LookupError as error:
            raise ValueError(f"{self._name} has lost an entry that it had ({error!r})") from None
        grown = not self._keyed and len(self._collection) > len(values)
        if grown and any(map(operator.is_not, values, self.values)):
            raise ValueError(f"{self._name} has grown, and its entries have changed places")
        self.values = values
        return values

    def labels(self, name: str) -> list[str]:
        """What to call each tensor of such a collection in an error."""
        return [name] if self._single else [f"{name}[{key!r}]" for key in self.keys]

    def match(self, name: str, tensors: Any) -> list[Any]:
        """The tensors of a collection that mirrors this one, in the order of `keys`."""
        if self._single:
            return [tensors]
        if self._keyed:
            if not isinstance(tensors, Mapping):
                kind = type(tensors).__name__
                raise TypeError(f"{name} must be a dict, as {self._name} is; got {kind}")
            require_keys(name, tensors, self.keys)
            return [tensors[key] for key in self.keys]
        if _is_one_array(tensors) or isinstance(tensors, Mapping):
            kind = type(tensors).__name__
            raise TypeError(f"{name} must be a sequence, as {self._name} is; got {kind}")
        values = _as_list(name, tensors)
        if len(values) != len(self.keys):
            raise ValueError(
                f"{name} has {len(values)} entries; it must have {len(self.keys)}, "
                f"as {self._name} has"
            )
        return values


def require_keys(name: str, mapping: Mapping[Any, Any], keys: list[Any]) -> None:
    """Refuse a dict that does not have one entry for each parameter."""
    missing = [key for key in keys if key not in mapping]
    if missing or len(mapping) != len(keys):
        unknown = [key for key in mapping if key not in keys]
        raise ValueError(
            f"{name} must have an entry for each parameter and no other; "
            f"missing {missing}, unknown {unknown}"
        )


def _is_one_array(tensors: object) -> bool:
    # Iterating over an array-like need not give its values: a DataFrame gives its labels.
    return is_array(tensors) or hasattr(tensors, "__array__")


def _as_list(name: str, tensors: object) -> list[Any]:
    if not isinstance(tensors, Iterable) or isinstance(tensors, (str, bytes, Set)):
        raise TypeError(
            f"{name} must be an array, or a sequence or dict of arrays; "
            f"got {type(tensors).__name__}"
        )
    return list(tensors)
