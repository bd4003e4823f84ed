import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastopt
from tests.support.backends import only
from tests.support.layouts import (
    dtypes,
    laid_out,
    layouts,
    read_only,
    seeds,
    shapes,
    untouched_around,
)
from tests.support.optional import need


@only("generic", "cpu", "cuda-forwards", "cuda-card")
@given(st.lists(st.tuples(shapes, dtypes, layouts), max_size=4), seeds)
def test_clipping_scales_any_arrays_by_one_factor(backend, kinds, seed):
    rng = np.random.default_rng(seed)
    values = [np.asarray(rng.standard_normal(shape), dtype) for shape, dtype, _ in kinds]
    placed = [laid_out(backend, value, kind[2]) for value, kind in zip(values, kinds, strict=True)]
    views = [view for view, _ in placed]
    norm = math.sqrt(sum(np.square(value, dtype=float).sum() for value in values))

    assert fastopt.global_norm(views) == pytest.approx(norm, rel=1e-14)
    assert fastopt.clip_by_global_norm(views, 2.0) == pytest.approx(norm, rel=1e-14)
    for value, (view, buffer) in zip(values, placed, strict=True):
        expected = value * (2 / max(norm, 2))
        np.testing.assert_allclose(backend.host(view), expected, rtol=8 * np.finfo(value.dtype).eps)
        assert untouched_around(backend, view, buffer)


def test_many_arrays_that_straddle_blocks_and_threads(backend):
    rng = np.random.default_rng(0)
    sizes = [70_001, 0, 3, 16_384, 0, 50_000, 1] if backend.name == "cpu" else [700, 0, 3, 2049]
    values = [rng.standard_normal(size, "float32") for size in sizes]
    arrays = [backend.array(value) for value in values]
    joined = np.concatenate(values, dtype=float)
    with backend.expect(waits=1):
        norm = fastopt.clip_by_global_norm(arrays, 1.0)
    assert norm == pytest.approx(np.linalg.norm(joined), rel=1e-13)
    np.testing.assert_allclose(np.concatenate(list(map(backend.host, arrays))), joined / norm, 3e-7)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        ("float32", 1e19),
        ("float32", 8e37),
        ("float32", 1e-30),
        ("float64", 1e300),
        ("float64", 1e-300),
    ],
)
def test_no_square_overflows_or_vanishes(backend, dtype, scale):
    arrays = [backend.array([3 * scale], dtype), backend.array([0, 4 * scale], dtype)]
    assert fastopt.global_norm(arrays) == pytest.approx(5 * scale, rel=1e-6, abs=0)
    limit = min(scale, 1e-6)
    fastopt.clip_by_global_norm(arrays, limit)
    assert backend.host(arrays[1])[1] == pytest.approx(0.8 * limit, rel=1e-6, abs=0)


@pytest.mark.parametrize("limit", [5.0, 6.0, math.inf])
def test_arrays_within_the_limit_keep_their_bits(backend, limit):
    grad = backend.array([3.0, 4.0])
    assert fastopt.clip_by_global_norm(grad, limit) == 5
    assert backend.host(grad).tolist() == [3, 4]


@pytest.mark.parametrize("bad", [[np.inf, 1], [np.nan, 1], [np.inf, np.nan]])
def test_a_norm_that_is_not_finite_is_reported_and_nothing_is_scaled(backend, bad):
    arrays = {"good": backend.array([3.0, 4.0]), "bad": backend.array(bad), "absent": None}
    np.testing.assert_equal(fastopt.clip_by_global_norm(arrays, 1.0), sum(bad))
    assert backend.host(arrays["good"]).tolist() == [3, 4]


@pytest.mark.parametrize("limit", [0, -1.0, math.nan])
def test_the_limit_must_be_positive(limit):
    with pytest.raises(ValueError, match="max_norm must be a number above 0"):
        fastopt.clip_by_global_norm(np.ones(2), limit)


def test_an_array_is_never_clipped_twice_and_a_late_refusal_changes_nothing():
    grad = np.full(2, 10.0)
    with pytest.raises(ValueError, match=r"arrays\[1\] overlaps arrays\[0\]"):
        fastopt.clip_by_global_norm([grad, grad], 1.0)
    with pytest.raises(TypeError, match=r"arrays\[1\] has dtype int64"):
        fastopt.clip_by_global_norm([grad, np.ones(2, int)], 1.0)
    assert (grad == 10).all()


def test_an_array_beside_its_own_view_or_a_read_only_one_is_not_clipped():
    grad = np.full(2, 10.0)
    with pytest.raises(ValueError, match=r"arrays\['b'\] overlaps arrays\['a'\]"):
        fastopt.clip_by_global_norm({"a": grad, "b": grad[1:]}, 1.0)
    with pytest.raises(ValueError, match=r"arrays\[1\] is read-only"):
        fastopt.clip_by_global_norm([grad, read_only(np.ones(2))], 1.0)
    assert (grad == 10).all()


def test_the_norm_reads_lists_integers_and_generators():
    assert fastopt.global_norm(iter([[3], np.array([[4]]), None])) == 5
    assert fastopt.global_norm([]) == 0
    with pytest.raises(TypeError, match="arrays must be an array, or a sequence"):
        fastopt.global_norm(3.0)


def test_the_norm_of_a_table_is_that_of_its_values_not_its_labels():
    assert fastopt.global_norm(need("pandas").DataFrame([[3.0, 4.0]])) == 5


def test_a_tensor_is_marked_as_changed_only_if_it_was_clipped():
    grad = need("torch").tensor([3.0, 4.0])
    fastopt.clip_by_global_norm(grad, 10.0)
    assert grad._version == 0
    fastopt.clip_by_global_norm(grad, 2.5)
    assert (grad._version, grad.tolist()) == (1, [1.5, 2.0])
