"""Which worker keeps which variables and which rows of D, and what they must tell each other."""

from dataclasses import dataclass, replace

import numpy as np

from fastopt.primal_dual.context import Subset
from fastopt.primal_dual.penalties import PenaltyStructure
from fastopt_kernels.arrays import Array


@dataclass(frozen=True)
class Halo:
    """The variables that a part's rows of D touch in other parts, and the reverse.

    Attributes:
        ghosts: The indices of the variables that it borrows, in increasing order.
        borrows: For each part that lends to it, in order, how many of those are that part's.
        lends: For each part that borrows from it, those variables' places among its own.
    """

    ghosts: Array
    borrows: dict[int, int]
    lends: dict[int, Array]


@dataclass(frozen=True)
class Part:
    """One worker's share of a problem.

    Attributes:
        columns: Its variables, which are consecutive.
        rows: Its rows of D, which make up whole blocks, so that it can project them by itself.
        blocks: Those blocks.
        structure: The penalty on those rows, over its variables and then its ghosts.
        halo: None if no block of the whole problem crosses a cut.
    """

    columns: Subset
    rows: Subset
    blocks: Subset
    structure: PenaltyStructure
    halo: Halo | None


def even_cuts(p: int, count: int) -> Array:
    """Where each of so many near-equal ranges of variables begins, and then p."""
    return np.cumsum([0] + [p // count + (k < p % count) for k in range(count)])


def split(structure: PenaltyStructure, p: int, count: int) -> list[Part]:
    """Cut the variables into near-equal ranges, and give each block to its first variable's part.

    Only the groups or edges that cross a cut then cause traffic, in whatever order they were
    listed. A part may end up with no rows, or with no variables.
    """
    from scipy.sparse import csr_array, eye_array

    cuts = even_cuts(p, count)
    sizes = np.diff(structure.starts)
    matrix = eye_array(p, format="csr") if structure.matrix is None else structure.matrix
    first_variables = matrix.indices[matrix.indptr[structure.starts[:-1]]]
    block_owners = np.searchsorted(cuts, first_variables, side="right") - 1
    row_owners = np.repeat(block_owners, sizes)

    halos = [Halo(np.empty(0, np.int64), {}, {}) for _ in range(count)]
    parts = []
    for k in range(count):
        blocks, rows = np.flatnonzero(block_owners == k), np.flatnonzero(row_owners == k)
        own, band = np.arange(cuts[k], cuts[k + 1]), matrix[rows]
        touched = band.indices.astype(np.int64)
        foreign = (touched < cuts[k]) | (touched >= cuts[k + 1])
        ghosts = np.unique(touched[foreign])
        halos[k] = replace(halos[k], ghosts=ghosts)
        for lender, borrowed in enumerate(np.split(ghosts, np.searchsorted(ghosts, cuts[1:-1]))):
            if borrowed.size:
                halos[k].borrows[lender] = borrowed.size
                halos[lender].lends[k] = borrowed - cuts[lender]
        places = np.where(foreign, own.size + np.searchsorted(ghosts, touched), touched - cuts[k])
        shape = (rows.size, own.size + ghosts.size)
        local = replace(
            structure,
            matrix=csr_array((band.data, places, band.indptr), shape=shape),
            starts=np.concatenate([[0], np.cumsum(sizes[blocks])]),
            radii=structure.radii[blocks],
        )
        subsets = Subset(p, own), Subset(structure.rows, rows), Subset(sizes.size, blocks)
        parts.append(Part(*subsets, local, halos[k]))
    if any(halo.ghosts.size for halo in halos):
        return parts
    return [replace(part, halo=None) for part in parts]


def join(pieces: list[Array], subsets: list[Subset]) -> Array:
    """A whole vector from every part's share of it."""
    whole = np.empty(subsets[0].total, pieces[0].dtype)
    for piece, subset in zip(pieces, subsets, strict=True):
        whole[subset.indices] = piece
    return whole
