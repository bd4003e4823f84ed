"""Running moments of a stream of gradient samples."""

from itertools import pairwise

from fastopt_kernels.arrays import Array, ieee_silently, namespace, to_host


@ieee_silently
def accumulate(
    rows: Array,
    first: int,
    count: int,
    table: Array,
    changes: Array,
    target: Array,
    edges: tuple[int, ...],
) -> Array:
    xp, rows = namespace(rows), rows.astype("float64")
    new = rows[first:]
    if count == 0:
        # Averaging differences keeps a constant exact, so that its variance is exactly zero.
        table[0], table[1:] = new[0] + (new - new[0]).mean(axis=0), 0
    offsets = power = new - table[0]
    for sums in table[1:]:
        sums += power.sum(axis=0)
        power = power * offsets
    changes += (new[1:] != new[:-1] if len(new) > 1 else new != 0).sum(axis=0, dtype="float32")

    count += len(new)
    mean = table[0] + table[1] / count
    variances = xp.maximum(table[2] - table[1] * (table[1] / count), 0) / (count - 1)
    centred, error = rows - mean, mean - target
    before = xp.roll(centred, 1, axis=0)
    terms = [variances[None], mean[None] ** 2, error[None] ** 2, rows * rows, centred * centred]
    terms += [centred * before, centred * mean, centred * error]
    by_leaf = [
        xp.concatenate([term[:, start:end].sum(axis=1) for term in terms])
        for start, end in pairwise(edges)
    ]
    return to_host(xp.stack(by_leaf))
