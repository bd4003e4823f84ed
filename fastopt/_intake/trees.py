"""Trees: an array, or a dict, list or tuple of trees."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from fastopt._intake.views import is_array

_DEEPEST = 64


class Branch(NamedTuple):
    """A dict, list or tuple in a tree, without its arrays.

    Attributes:
        kind: `dict`, `list`, `tuple`, or a named tuple's class.
        keys: The dict's keys, or else positions.
        children: A branch for each key, or None where there is a leaf.
    """

    kind: Any
    keys: list[Any]
    children: list[Branch | None]

    def paths(self, prefix: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
        for key, child in zip(self.keys, self.children, strict=True):
            if child is None:
                yield (*prefix, key)
            else:
                yield from child.paths((*prefix, key))

    def build(self, leaves: Iterator[Any]) -> Any:
        values = [next(leaves) if child is None else child.build(leaves) for child in self.children]
        if self.kind is dict:
            return dict(zip(self.keys, values, strict=True))
        return self.kind(values) if self.kind in (list, tuple) else self.kind(*values)


class Tree:
    """Where a tree's leaves are, so that others can be matched to it or built like it.

    Nested lists of plain numbers are one leaf, as they are one array to NumPy. With `split`, the
    outermost list is a branch whatever it holds.

    Attributes:
        root: None if the whole tree is one leaf.
        paths: The keys that lead to each leaf, in the tree's order.
        names: Each path joined with dots, such as "encoder.0.weight".
    """

    def __init__(self, name: str, value: Any, *, split: bool = False) -> None:
        self._name = name
        self.root = self._branch(value, 0) if split or is_branch(value) else None
        self.paths = [()] if self.root is None else list(self.root.paths())
        self.names = [".".join(map(str, path)) for path in self.paths]
        if any(len(path) > 1 for path in self.paths):
            for repeated, count in Counter(self.names).most_common(1):
                if count > 1:
                    raise ValueError(f"{name} has two leaves named {repeated!r}; rename a key")

    def labels(self, name: str) -> list[str]:
        """What to call each leaf of such a tree in an error."""
        return [name + "".join(f"[{key!r}]" for key in path) for path in self.paths]

    def leaves(self, name: str, value: Any) -> list[Any]:
        """The leaves of a tree like this one. A branch that is None has None for each."""
        return [value] if self.root is None else self._match(self.root, name, self._name, value)

    def build(self, leaves: Iterable[Any]) -> Any:
        """A tree like this one, with these leaves. Every kind of mapping comes back as a dict."""
        return next(iter(leaves)) if self.root is None else self.root.build(iter(leaves))

    def _branch(self, value: Any, depth: int) -> Branch:
        if depth == _DEEPEST:
            raise ValueError(f"{self._name} holds itself, or is over {_DEEPEST} levels deep")
        kind: Any = list
        if _is_mapping(value):
            kind, keys, values = dict, list(value.keys()), list(value.values())
        else:
            values = as_list(self._name, value)
            keys = list(range(len(values)))
            if isinstance(value, tuple):
                kind = type(value) if hasattr(value, "_fields") else tuple
        children = [self._branch(v, depth + 1) if is_branch(v) else None for v in values]
        return Branch(kind, keys, children)

    def _match(self, branch: Branch, name: str, model: str, value: Any) -> list[Any]:
        if branch.kind is dict:
            if not _is_mapping(value):
                raise TypeError(f"{name} must be a dict, as {model} is; got {type(value).__name__}")
            require_keys(name, value, branch.keys)
            values = [value[key] for key in branch.keys]
        else:
            if type(value) is not list and (is_one_array(value) or _is_mapping(value)):
                found = type(value).__name__
                raise TypeError(f"{name} must be a sequence, as {model} is; got {found}")
            values = as_list(name, value)
            if len(values) != len(branch.keys):
                raise ValueError(
                    f"{name} has {len(values)} entries; it must have {len(branch.keys)}, "
                    f"as {model} has"
                )
        if not any(branch.children):
            return values
        leaves: list[Any] = []
        for key, child, entry in zip(branch.keys, branch.children, values, strict=True):
            if child is None:
                leaves.append(entry)
            elif entry is None:
                leaves += [None for _ in child.paths()]
            else:
                leaves += self._match(child, f"{name}[{key!r}]", f"{model}[{key!r}]", entry)
        return leaves


def is_branch(value: Any) -> bool:
    """Whether this is a dict, or a list or tuple that is not an array's plain numbers."""
    if isinstance(value, (list, tuple)):
        return not value or hasattr(value, "_fields") or not _holds_only_scalars(value)
    return _is_mapping(value)


def is_one_array(value: object) -> bool:
    # Iterating over an array-like need not give its values: a DataFrame gives its labels.
    return is_array(value) or hasattr(value, "__array__")


def as_list(name: str, value: object) -> list[Any]:
    if not isinstance(value, Iterable) or isinstance(value, (str, bytes, Set)):
        raise TypeError(
            f"{name} must be an array, or a sequence or dict of arrays; got {type(value).__name__}"
        )
    return list(value)


def require_keys(name: str, mapping: Mapping[Any, Any], keys: list[Any]) -> None:
    """Refuse a dict that does not have one entry for each parameter."""
    missing = [key for key in keys if key not in mapping]
    if missing or len(mapping) != len(keys):
        known = set(keys)
        unknown = [key for key in mapping if key not in known]
        raise ValueError(
            f"{name} must have an entry for each parameter and no other; "
            f"missing {missing}, unknown {unknown}"
        )


def _is_mapping(value: object) -> bool:
    return hasattr(value, "keys") and not is_one_array(value)  # As `dict` decides.


def _holds_only_scalars(values: list[Any] | tuple[Any, ...], depth: int = 0) -> bool:
    if depth == _DEEPEST:
        return False
    # One entry of each type decides for the rest, so that a long list of numbers is quick.
    for kind, entry in dict(zip(map(type, values), values, strict=True)).items():
        if issubclass(kind, (list, tuple)):
            if not all(_holds_only_scalars(v, depth + 1) for v in values if type(v) is kind):
                return False
        elif entry is None or is_array(entry) or _is_mapping(entry) or np.ndim(entry) > 0:
            return False
    return True
