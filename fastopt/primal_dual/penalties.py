"""The non-smooth term h(Dx): a weighted sum of the norms of blocks of Dx."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastopt import _checks
from fastopt._intake import is_array, on_host
from fastopt_kernels.arrays import Array


@dataclass(frozen=True)
class PenaltyStructure:
    """A penalty laid out for p variables, on the host: h(u) = Σ radii[G]·‖u_G‖ at u = Dx.

    Attributes:
        matrix: D, as a SciPy CSR array with no empty row, or None for the identity.
        starts: The row at which each block begins, and then the number of rows.
        radii: Each block's weight, which is the radius of its ball in the dual.
        norm: ‖D‖, if it is known without iterating.
        latent: The unknown is v, with x = matrixᵀv, and the penalty is h(v).
    """

    matrix: Any
    starts: Array
    radii: Array
    norm: float | None = 1.0
    latent: bool = False

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    def at(self, lam: float) -> "PenaltyStructure":
        """This penalty multiplied by λ."""
        return replace(self, radii=lam * self.radii)

    def with_free_variable(self) -> "PenaltyStructure":
        """With one more variable, in a last block of its own that has no weight."""
        matrix = self.matrix
        if matrix is not None:
            p, ends = matrix.shape[1], np.append(matrix.indptr, matrix.nnz + 1)
            matrix = _sparse_rows(
                np.append(matrix.data, 1), np.append(matrix.indices, p), ends, p + 1
            )
        starts, radii = np.append(self.starts, self.rows + 1), np.append(self.radii, 0)
        return replace(self, matrix=matrix, starts=starts, radii=radii)


class Penalty(ABC):
    """A penalty's strength is checked whenever it is set."""

    _weights: Array | None = None  # A pickle may have none.

    def __init__(self, lam: float, weights: Iterable[float] | None) -> None:
        self.lam = lam
        if weights is not None:
            self._weights = non_negative_numbers("weights", weights)

    @property
    def lam(self) -> float:
        """The penalty's strength λ."""
        return self._lam

    @lam.setter
    def lam(self, value: float) -> None:
        self._lam = _checks.number("lam", value, at_least=0)

    @abstractmethod
    def _structure(self, p: int) -> PenaltyStructure:
        """The penalty at λ = 1 for p variables, or an error if it names one beyond them."""

    def _weights_or(self, defaults: Array, blocks: str) -> Array:
        if self._weights is None:
            return defaults
        if self._weights.size != defaults.size:
            raise ValueError(
                f"weights has {self._weights.size} entries; it must have {defaults.size}, "
                f"one for each {blocks}"
            )
        return self._weights

    def _described(self, *arguments: str) -> str:
        weights = [] if self._weights is None else [f"weights=<{self._weights.size} weights>"]
        return f"{type(self).__name__}({', '.join([repr(self.lam), *arguments, *weights])})"


class L1(Penalty):
    """The lasso: λ Σ wⱼ|xⱼ|. Its blocks are the variables.

    Args:
        lam: The strength λ, at least 0.
        weights: Each variable's w, by default 1. A weight of 0 leaves it unpenalised.

    Example:
        >>> from fastopt import primal_dual
        >>> result = primal_dual.solve([[1, 0], [0, 1]], [3, 0.5], primal_dual.L1(1.0))
        >>> round(float(result.x[0]), 3), result.zero_blocks
        (2.0, array([1]))
    """

    def __init__(self, lam: float, *, weights: Iterable[float] | None = None) -> None:
        super().__init__(lam, weights)

    def __repr__(self) -> str:
        return self._described()

    def _structure(self, p: int) -> PenaltyStructure:
        return PenaltyStructure(None, np.arange(p + 1), self._weights_or(np.ones(p), "column of A"))


class _Grouped(Penalty):
    def __init__(
        self, lam: float, groups: Iterable[Iterable[int]], *, weights: Iterable[float] | None = None
    ) -> None:
        super().__init__(lam, weights)
        listed = [_group(f"groups[{k}]", group) for k, group in enumerate(_items("groups", groups))]
        if not listed:
            raise ValueError("groups is empty; it must list at least one group")
        self._members = np.concatenate(listed)
        self._starts = np.cumsum([0, *map(len, listed)])
        self._radii()

    def __repr__(self) -> str:
        return self._described(f"<{len(self._starts) - 1} groups>")

    def _selector(self, p: int) -> Any:
        """The 0/1 matrix that lists each group's members in turn."""
        beyond = np.flatnonzero(self._members >= p)
        if beyond.size:
            group = np.searchsorted(self._starts, beyond[0], side="right") - 1
            raise _out_of_range(f"groups[{group}]", self._members[beyond[0]], p)
        m = self._members.size
        return _sparse_rows(np.ones(m), self._members, np.arange(m + 1), p)

    def _radii(self) -> Array:
        return self._weights_or(np.sqrt(np.diff(self._starts)), "group")


class GroupLasso(_Grouped):
    """The group lasso: λ Σ_G w_G‖x_G‖₂. Its blocks are the groups.

    Groups may overlap, and then a variable is zero if any of its groups is. A variable in no
    group is not penalised.

    Args:
        lam: The strength λ, at least 0.
        groups: For each group, its variables' 0-based indices.
        weights: Each group's w, by default the root of its size. 0 leaves it unpenalised.

    Example:
        >>> import numpy as np
        >>> from fastopt import primal_dual
        >>> penalty = primal_dual.GroupLasso(1.0, [[0, 1], [1, 2]])
        >>> primal_dual.solve(np.eye(3), [4, 1, 0.2], penalty).zero_blocks
        array([1])
    """

    def _structure(self, p: int) -> PenaltyStructure:
        selector = self._selector(p)
        if np.array_equal(self._members, np.arange(p)):
            return PenaltyStructure(None, self._starts, self._radii())
        most_shared = np.bincount(self._members).max()
        return PenaltyStructure(selector, self._starts, self._radii(), norm=math.sqrt(most_shared))


class LatentGroupLasso(_Grouped):
    """The latent group lasso: the least λ Σ_G w_G‖v_G‖₂ over ways to write x = Σ_G v_G.

    Each v_G is zero outside its group. A variable can be non-zero if any of its groups is, so a
    variable in no group is held at zero. The blocks are the groups.

    Args:
        lam: The strength λ, at least 0.
        groups: For each group, its variables' 0-based indices.
        weights: Each group's w, by default the root of its size. 0 leaves it unpenalised.

    Example:
        >>> import numpy as np
        >>> from fastopt import primal_dual
        >>> penalty = primal_dual.LatentGroupLasso(1.0, [[0, 1], [1, 2]])
        >>> result = primal_dual.solve(np.eye(3), [4, 3, 0.2], penalty)
        >>> result.x[:2].round(2), result.zero_blocks
        (array([2.87, 2.15]), array([1]))
    """

    def _structure(self, p: int) -> PenaltyStructure:
        return PenaltyStructure(self._selector(p), self._starts, self._radii(), latent=True)


class GraphFusedLasso(Penalty):
    """The graph-guided fused lasso: λ(Σ_(i,j) w_ij|x_i − x_j| + γ Σ_j w_j|x_j|).

    Its blocks are the edges and then, if γ > 0, the variables. An edge listed twice counts twice.

    Args:
        lam: The strength λ, at least 0.
        edges: Pairs of 0-based indices.
        l1_weight: γ, at least 0.
        weights: Each block's w, by default 1. A weight of 0 leaves it unpenalised.

    Example:
        >>> import numpy as np
        >>> from fastopt import primal_dual
        >>> chain = primal_dual.GraphFusedLasso(1.0, [(0, 1), (1, 2)])
        >>> result = primal_dual.solve(np.eye(3), [1, 2, 9], chain)
        >>> result.x.round(2), result.zero_blocks
        (array([2., 2., 8.]), array([0]))
    """

    def __init__(
        self,
        lam: float,
        edges: Iterable[Iterable[int]],
        *,
        l1_weight: float = 0.0,
        weights: Iterable[float] | None = None,
    ) -> None:
        super().__init__(lam, weights)
        self._l1_weight = _checks.number("l1_weight", l1_weight, at_least=0)
        self._edges = _edges(edges)

    @property
    def l1_weight(self) -> float:
        """The weight γ of ‖x‖₁."""
        return self._l1_weight

    def __repr__(self) -> str:
        return self._described(f"<{len(self._edges)} edges>", f"l1_weight={self.l1_weight!r}")

    def _structure(self, p: int) -> PenaltyStructure:
        beyond = np.argwhere(self._edges >= p)
        if beyond.size:
            raise _out_of_range(f"edges[{beyond[0, 0]}]", self._edges[tuple(beyond[0])], p)
        edges, singles = len(self._edges), p if self.l1_weight else 0
        matrix = _sparse_rows(
            np.concatenate([np.tile([1.0, -1.0], edges), np.full(singles, self.l1_weight)]),
            np.concatenate([self._edges.ravel(), np.arange(singles)]),
            np.concatenate([2 * np.arange(edges), 2 * edges + np.arange(singles + 1)]),
            p,
        )
        m = edges + singles
        blocks = "edge and then each column of A" if singles else "edge"
        weights = self._weights_or(np.ones(m), blocks)
        return PenaltyStructure(matrix, np.arange(m + 1), weights, norm=None)


def _sparse_rows(values: Array, columns: Array, starts: Array, p: int) -> Any:
    from scipy.sparse import csr_array

    return csr_array((values, columns, starts), shape=(len(starts) - 1, p))


def _out_of_range(name: str, index: int, p: int) -> ValueError:
    return ValueError(f"{name} has index {index}, but A has {p} columns; indices count from 0")


def _items(name: str, value: Any) -> Any:
    """Something that can be iterated more than once, and is on the host."""
    if is_array(value) and len(value.shape):
        return on_host(name, value)
    # Iterating a dict would silently take its keys, but a graph library's view of edges is fine.
    keyed = isinstance(value, Mapping) and not isinstance(value, Set)
    if not (keyed or isinstance(value, (str, bytes)) or is_array(value)):
        try:
            return list(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be a list, got {value!r}")


def _as_array(items: Any) -> Array:
    try:
        return np.asarray(items)
    except ValueError:  # They are ragged.
        return np.asarray(None)


def _indices(name: str, value: Any) -> Array:
    indices = _as_array(_items(name, value))
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a list of integer indices, got {value!r}")
    indices = indices.astype(np.int64)
    if indices.size and indices.min() < 0:
        raise ValueError(f"{name} has index {indices.min()}; indices must not be negative")
    return indices


def non_negative_numbers(name: str, value: Any) -> Array:
    """A float64 copy, on the host, of a list of finite numbers that are at least 0."""
    numbers = _as_array(_items(name, value))
    if isinstance(value, Set) or numbers.ndim != 1 or numbers.dtype.kind not in "fiub":
        raise TypeError(f"{name} must be a list of real numbers, got {value!r}")
    strays = np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))
    if strays.size:
        raise ValueError(
            f"{name}[{strays[0]}] is {numbers[strays[0]]}; {name} must be finite and at least 0"
        )
    return numbers.astype("float64")


def _group(name: str, value: Any) -> Array:
    members = _indices(name, value)
    if members.size == 0:
        raise ValueError(f"{name} is empty; a group must have at least one variable")
    ordered = np.sort(members)
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    if repeats.size:
        raise ValueError(f"{name} lists index {repeats[0]} more than once")
    return members


def _edges(value: Any) -> Array:
    items = _items("edges", value)
    edges = _as_array(items)
    if edges.shape[1:] == (2,) and edges.dtype.kind == "i" and edges.min(initial=0) >= 0:
        edges = edges.astype(np.int64)
    else:  # One at a time is slower, but names the culprit.
        pairs = [_pair(f"edges[{k}]", edge) for k, edge in enumerate(items)]
        edges = np.array(pairs, np.int64).reshape(-1, 2)
    loops = np.flatnonzero(edges[:, 0] == edges[:, 1])
    if loops.size:
        raise ValueError(f"edges[{loops[0]}] joins variable {edges[loops[0], 0]} to itself")
    return edges


def _pair(name: str, value: Any) -> Array:
    pair = _indices(name, value)
    if pair.size != 2:
        raise ValueError(f"{name} has {pair.size} indices; an edge must have 2")
    return pair
