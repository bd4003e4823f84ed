"""The group and product kernels, and the operators on top of them, on every back end."""

import math

import numpy as np
import pytest
import scipy.sparse

from fastopt.primal_dual.context import Subset
from fastopt.primal_dual.losses import Logistic
from fastopt.primal_dual.methods.spectral import spectral_norm
from fastopt.primal_dual.operators import DenseMatrix, Latent, SparseMatrix
from fastopt_kernels.interface.groups import GROUPS, Segments
from fastopt_kernels.interface.products import PRODUCTS
from tests.primal_dual.problems import NAMES, REFERENCES, context_for, problem_of
from tests.support.threads import numba_threads


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def operator(backend, matrix):
    shares = map(Subset.whole, matrix.shape)
    if scipy.sparse.issparse(matrix):
        return SparseMatrix(context_for(backend), matrix, *shares)
    return DenseMatrix(context_for(backend), backend.array(matrix), *shares)


@pytest.mark.parametrize("sizes", [[1] * 300, [2, 1, 3] * 100, [1, 700, 40], []], ids=len)
def test_norms_and_projection(backend, sizes):
    kernels, starts = backend.kernels(GROUPS), np.cumsum([0, *sizes])
    groups, y, u = Segments(starts, backend.xp), normal(starts[-1]), normal(starts[-1])[::-1].copy()
    radii = np.sqrt(sizes) * np.resize([0.5, 2.0, 0.0], len(sizes))
    blocks = np.split(y + 0.3 * u, starts[1:])[:-1]
    norms = [np.linalg.norm(block) for block in blocks]
    expected = [v for k, block in enumerate(blocks) for v in block * min(1, radii[k] / norms[k])]

    on_device = [backend.array(array) for array in (y, u, radii, y + 0.3 * u)]
    with backend.expect(launches=2 if sizes else 0, waits=0, operations=0):
        projected = kernels.dual_step(*on_device[:2], 0.3, groups, on_device[2])
        found = kernels.group_norms(on_device[3], groups)
    np.testing.assert_allclose(backend.host(projected), expected, rtol=1e-13, atol=1e-15)
    np.testing.assert_allclose(backend.host(found), norms, rtol=1e-14)
    np.testing.assert_array_equal(backend.host(on_device[0]), y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1, 2])
def test_extreme_groups(backend, size):
    kernels, groups = backend.kernels(GROUPS), Segments(size * np.arange(5), backend.xp)
    values = np.array([1e300, 1e-300, 0.0, np.nan])
    y = backend.array(np.repeat(values, size))
    norms = backend.host(kernels.group_norms(y, groups))
    np.testing.assert_allclose(norms, values * math.sqrt(size), rtol=1e-14)
    radii = backend.array([math.sqrt(size), 1, 0, 1])
    projected = backend.host(kernels.dual_step(y, y, 0.0, groups, radii))
    np.testing.assert_allclose(projected, np.repeat([1, 1e-300, 0, np.nan], size), rtol=1e-14)


@pytest.mark.filterwarnings("error")
def test_the_logistic_loss_cannot_overflow(backend):
    z, b = backend.array([-1e4, 0.0, 1e4, 40.0]), backend.array([1.0, 1.0, 1.0, -1.0])
    slopes = backend.host(backend.kernels(PRODUCTS).loss_slope(z, b, True))
    np.testing.assert_allclose(slopes, [-1, -0.5, 0, 1])
    assert Logistic(b).value(z) == pytest.approx(1e4 + math.log(2) + 40)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("layout", ["C", "F", "sparse"])
@pytest.mark.parametrize("shape", [(103, 37), (3, 1100), (0, 4), (4, 0)], ids=str)
def test_products_are_exact_in_float64(backend, shape, layout, dtype):
    dense = np.array(normal(*shape), dtype, order="F" if layout == "F" else "C")
    dense[abs(dense) < 1] = dense[1:2] = 0
    M = operator(backend, scipy.sparse.csr_array(dense) if layout == "sparse" else dense)
    x, y, wide = normal(shape[1]), normal(shape[0]), dense.astype("float64")
    z, gradient = M.evaluate(backend.array(x), Logistic(backend.array(np.sign(y))))
    pairs = [
        (M.apply(backend.array(x)), wide @ x),
        (M.adjoint(backend.array(y)), y @ wide),
        (z, wide @ x),
        (gradient, (-np.sign(y) / (1 + np.exp(np.sign(y) * (wide @ x)))) @ wide),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(backend.host(found), expected, atol=1e-12, strict=True)
    np.testing.assert_allclose(M.column_sums(), [wide.sum(0), (wide**2).sum(0)], atol=1e-12)


def test_the_latent_operator_and_its_adjoint(backend):
    A, C = normal(5, 4), np.eye(4)[[0, 1, 1, 2, 3, 0]]
    M = Latent(operator(backend, A), operator(backend, scipy.sparse.csr_array(C)))
    v, y = normal(6), normal(5)
    np.testing.assert_allclose(backend.host(M.apply(backend.array(v))), A @ C.T @ v)
    np.testing.assert_allclose(backend.host(M.adjoint(backend.array(y))), C @ A.T @ y)


def test_rows_too_long_for_the_cache():
    A, x, b = normal(3, 140_000), normal(140_000), normal(3)
    gradient = PRODUCTS.on("cpu").dense_gradient(A, x, b, False)[1]
    np.testing.assert_allclose(gradient, (A @ x - b) @ A, atol=1e-9)


def test_generic_widens_a_large_matrix_in_bands():
    A, x, y = np.ones((2100, 2100), "float32").cumsum(0), normal(2100), np.ones(2100)
    np.testing.assert_allclose(PRODUCTS.on("generic").dense_product(A, x), A[:, 0] * x.sum())
    np.testing.assert_allclose(PRODUCTS.on("generic").dense_adjoint(A, y), 1050 * 2101)


def test_any_number_of_threads_gives_the_same_bits():
    import numba

    if numba.get_num_threads() == 1:
        pytest.skip("there is only one core")
    A, y, context = normal(403, 1400), normal(100_000), context_for()
    sparse = SparseMatrix(context, scipy.sparse.csr_array(A), Subset.whole(403), Subset.whole(1400))

    def everything():
        results = [*context.products.dense_gradient(A, A[0], y[:403], False), sparse.apply(A[0])]
        for size in (1, 8):
            groups = Segments(np.arange(0, y.size + 1, size))
            results.append(context.groups.group_norms(y, groups))
            results.append(context.groups.dual_step(y, y, 0.5, groups, np.ones(groups.count)))
        return np.concatenate(results)

    threaded = everything()
    np.testing.assert_allclose(threaded[403:1803], (A @ A[0] - y[:403]) @ A, atol=1e-9)
    with numba_threads(1):
        np.testing.assert_array_equal(everything(), threaded)


@pytest.mark.parametrize("reference", REFERENCES, ids=NAMES)
def test_norms_are_bounded_from_above_and_closely(reference):
    problem = problem_of(reference)
    assert 1 <= math.sqrt(problem.L / problem.loss.curvature) / reference.norm_A <= 1.0201
    assert 1 <= problem.d / reference.norm_D <= 1.0201


@pytest.mark.parametrize(
    "matrix",
    [
        np.eye(50),
        np.ones((1, 1)),
        np.outer(normal(9), normal(30)),
        np.diff(np.eye(500), axis=0),
        np.diag([1.1, *np.linspace(0, 1, 999)]),
        normal(300, 600),
    ],
    ids=["identity", "scalar", "rank one", "differences", "outlier", "gaussian"],
)
def test_norms_of_awkward_spectra(matrix):
    shares = map(Subset.whole, matrix.shape)
    ratio = spectral_norm(DenseMatrix(context_for(), matrix, *shares)) / np.linalg.norm(matrix, 2)
    assert 1 <= ratio <= 1.0201
