"""The tree of tensors that an optimizer was given, as the caller holds it now."""

from __future__ import annotations

import operator
from typing import Any

from fastopt._intake.trees import Branch, Tree, as_list, is_one_array


class Structure:
    """One array, a tree of arrays, or any iterable of trees, such as a module's parameters.

    Attributes:
        tree: Where the leaves were at first.
        keys: Each leaf's key in saved state: its own in a flat dict or list, or else its name.
        values: The tensors, in the order of `keys`.
    """

    def __init__(self, name: str, tensors: Any) -> None:
        single = is_one_array(tensors)
        if not single and not hasattr(tensors, "__getitem__"):
            tensors = as_list(name, tensors)
        self._name, self._tensors = name, tensors
        self.tree = tree = Tree(name, tensors, split=not single)
        self.values = tree.leaves(name, tensors)
        places = zip(tree.paths, tree.names, strict=True)
        self.keys = [0] if single else [path[0] if len(path) == 1 else n for path, n in places]

    def refresh(self) -> list[Any]:
        """Read `values` again, since the caller may have put other arrays in a dict or list."""
        if self.tree.root is None:
            return self.values
        grown: list[Branch] = []
        try:
            values = _reread(self.tree.root, self._tensors, grown)
        except LookupError as error:
            raise ValueError(f"{self._name} has lost an entry that it had ({error!r})") from None
        if grown and any(map(operator.is_not, values, self.values)):
            raise ValueError(f"{self._name} has grown, and its entries have changed places")
        self.values = values
        return values


def _reread(branch: Branch, collection: Any, grown: list[Branch]) -> list[Any]:
    """The leaves now at a branch's keys. Lists that have got longer are added to `grown`."""
    entries = [collection[key] for key in branch.keys]
    if branch.kind is not dict and len(collection) > len(entries):
        grown.append(branch)
    if not any(branch.children):
        return entries
    leaves: list[Any] = []
    for key, child, entry in zip(branch.keys, branch.children, entries, strict=True):
        if child is not None and (entry is None or is_one_array(entry)):
            raise LookupError(key)
        leaves += [entry] if child is None else _reread(child, entry, grown)
    return leaves
