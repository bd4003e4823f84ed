"""Checks of the data and of the start, and the choice of an operator to hold A."""

import sys
from typing import Any, NamedTuple

import numpy as np

from fastopt import _checks
from fastopt._intake import Call
from fastopt._workers import is_client
from fastopt._workers.actors import is_dask_array
from fastopt.primal_dual.context import Context, Subset
from fastopt.primal_dual.losses import LOSSES, Loss, Quadratic
from fastopt.primal_dual.newton.columns import LocalColumns
from fastopt.primal_dual.operators import DenseMatrix, Design, SparseMatrix, WithIntercept
from fastopt.primal_dual.penalties import Penalty, PenaltyStructure
from fastopt.primal_dual.results import Result, State
from fastopt.primal_dual.runs import Start
from fastopt_kernels import arrays
from fastopt_kernels.arrays import Array, namespace, to_host

_SAFE_SCALES = (1e-120, 1e120)  # Their squares, and products of two, fit in a float64.


class CheckedProblem(NamedTuple):
    """A checked problem. Its penalty is laid out for λ = 1, and `workers` is a Client or None."""

    A: Any
    loss: Loss
    structure: PenaltyStructure
    intercept: bool
    workers: Any


def read_inputs(
    call: Call, A: Any, b: Any, penalty: Penalty, loss: str, intercept: bool, workers: Any
) -> CheckedProblem:
    if not isinstance(penalty, Penalty):
        raise TypeError(
            "penalty must be made by L1, GroupLasso, LatentGroupLasso or GraphFusedLasso; "
            f"got {penalty!r}"
        )
    loss_type = LOSSES[_checks.choice("loss", loss, LOSSES)]
    intercept = _checks.flag("intercept", intercept)
    _check_client(workers, A)
    A = read_matrix(call, A)
    n, p = A.shape
    if not (n > 0 and p > 0):
        raise ValueError(f"A has shape {A.shape}; it must have a known, non-zero size")
    objective = loss_type(loss_type.targets(read_vector(call, "b", b, n)))
    return CheckedProblem(A, objective, penalty._structure(p), intercept, workers)


def _check_client(workers: Any, A: object) -> None:
    if workers is None:
        if is_dask_array(A):
            raise ValueError("A is a Dask array; pass its Client as workers, or compute A first")
    elif not is_client(workers):
        raise TypeError(f"workers must be a Dask Client or None, got {workers!r}")
    elif not workers.nthreads():
        raise ValueError("workers is a Client with no workers; call its wait_for_workers first")


def is_sparse(A: object) -> bool:
    """Whether this is SciPy's or CuPy's sparse matrix. Asking imports neither."""
    module = sys.modules.get("scipy.sparse")
    return (module is not None and module.issparse(A)) or _is_device_sparse(A)


def _is_device_sparse(A: object) -> bool:
    module = sys.modules.get(f"{arrays.DEVICE_MODULE}x.scipy.sparse")
    return module is not None and module.issparse(A)


def _is_data_frame(A: object) -> bool:
    module = sys.modules.get("pandas")
    return module is not None and isinstance(A, module.DataFrame)


def _from_data_frame(frame: Any) -> Array:
    """NumPy would read booleans beside numbers, or nullable columns, as objects."""
    for name, dtype in frame.dtypes.items():
        if dtype.kind not in "fiub":
            raise TypeError(f"A's column {name!r} has dtype {dtype}; it must hold real numbers")
    return frame.to_numpy("float32" if (frame.dtypes == "float32").all() else "float64")


def array_beside(A: Any) -> object:
    """An array on A's device, from which a `Call` takes its own."""
    if _is_device_sparse(A):
        return A.data
    return np.empty(0) if is_sparse(A) or is_dask_array(A) else A


def read_matrix(call: Call, A: Any) -> Any:
    """A in float32 or float64: an array in C or Fortran order, a SciPy CSR array, or Dask's."""
    if _is_data_frame(A):
        A = _from_data_frame(A)
    if is_sparse(A) or is_dask_array(A):
        if A.dtype.kind not in "fiub":
            raise TypeError(f"A has dtype {A.dtype}; it must hold real numbers")
    else:
        A = call.read("A", A, any_layout=True)
        if not (A.flags.c_contiguous or A.flags.f_contiguous):
            A = call.xp.ascontiguousarray(A)
    if len(A.shape) != 2:
        raise ValueError(f"A has shape {A.shape}; it must be a matrix")
    if not is_sparse(A):
        return A
    from scipy.sparse import csr_array

    matrix = csr_array(A.get() if _is_device_sparse(A) else A, dtype=working_dtype(A))
    try:
        matrix.check_format(full_check=True)  # The kernels trust the indices.
    except ValueError as error:
        raise ValueError(f"A is not a valid sparse matrix: {error}") from error
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def working_dtype(A: Any) -> np.dtype[Any]:
    return np.dtype("float32" if A.dtype == np.float32 else "float64")


def design_for(context: Context, A: Any, columns: Subset, intercept: bool = False) -> Design:
    """The operator for these columns of the design, once they are known to be finite.

    With an intercept, the whole problem's last column is one of ones, which A lacks.
    """
    n, p = A.shape
    own = Subset(columns.total - intercept, columns.indices[:p])
    design = _matrix(context, A, own)
    # The solver's own pass over A is the fastest. Sums can overflow, so it only raises suspicion.
    row_sums, _ = design.evaluate(context.xp.ones(p), Quadratic(context.xp.zeros(n)))
    if not np.isfinite(float(row_sums.sum())):
        _require_finite(A, own)
    return design if p == columns.indices.size else WithIntercept(design, columns)


def columns_for(context: Context, A: Any, columns: Subset) -> LocalColumns:
    """The same for the default method."""
    local = LocalColumns(_matrix(context, A, columns))
    if not np.isfinite(local.moments.spreads2).all():
        _require_finite(A, columns)
    return local


def _matrix(context: Context, A: Any, columns: Subset) -> DenseMatrix | SparseMatrix:
    kind = SparseMatrix if is_sparse(A) else DenseMatrix
    return kind(context, A, Subset.whole(A.shape[0]), columns)


def _require_finite(A: Any, columns: Subset) -> None:
    values = A.data if is_sparse(A) else A
    finite = to_host(namespace(values).isfinite(values))
    if not finite.all():
        first = int(finite.argmin())
        if is_sparse(A):
            row, column = np.searchsorted(A.indptr, first, side="right") - 1, A.indices[first]
        else:
            row, column = divmod(first, A.shape[1])
        raise ValueError(
            f"A[{row}, {columns.indices[column]}] is {float(A[row, column])}; A must be finite"
        )


def require_safe_scales(norm: float, fun_at_zero: float, *derived: float) -> None:
    low, high = _SAFE_SCALES
    if not all(low < scale < high for scale in (fun_at_zero, *derived)):
        raise ValueError(
            f"A and b are too large or too small to work with: ‖A‖ is about {norm:.3g}, and "
            f"the loss at 0 is {fun_at_zero:.3g}; rescale them"
        )


def require_safe_strength(radius: float) -> None:
    if not radius < _SAFE_SCALES[1]:
        raise ValueError("lam is too large to work with; a far smaller one has the same effect")


def read_vector(call: Call, name: str, value: Any, size: int) -> Array:
    """A finite float64 copy, on the host, of a vector on the call's device."""
    if is_dask_array(value):
        value = to_host(value.compute())
    vector = np.array(to_host(call.read(name, value, dtype="float64", shape=(size,))))
    strays = np.flatnonzero(~np.isfinite(vector))
    if strays.size:
        raise ValueError(f"{name}[{strays[0]}] is {vector[strays[0]]}; {name} must be finite")
    return vector


def read_start(
    call: Call, structure: PenaltyStructure, p: int, x0: Any, warm_start: object
) -> Start:
    if warm_start is None:
        return Start() if x0 is None else Start(_unknown(structure, read_vector(call, "x0", x0, p)))
    if x0 is not None:
        raise ValueError("x0 and warm_start were both given; pass only one")
    if not isinstance(warm_start, (Result, State)):
        raise TypeError(
            f"warm_start must be a result or a state from solve(), got {type(warm_start).__name__}"
            "; pass an array as x0"
        )
    x = read_vector(call, "warm_start.x", warm_start.x, p)
    dual = read_vector(call, "warm_start.dual", warm_start.dual, structure.rows)
    intercept = _checks.number("warm_start.intercept", warm_start.intercept)
    if structure.latent and warm_start.latent is not None:
        latent = read_vector(call, "warm_start.latent", warm_start.latent, structure.rows)
        return Start(latent, dual, intercept)
    return Start(_unknown(structure, x), dual, intercept)


def _unknown(structure: PenaltyStructure, x: Array) -> Array:
    """x itself, or latent vectors among which each variable is split evenly."""
    if not structure.latent:
        return x
    members = structure.matrix.indices
    return x[members] / np.bincount(members)[members]
