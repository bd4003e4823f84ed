"""A tree as x gives the figures of its leaves laid end to end, and each leaf's too."""

import csv
import io
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastopt
from fastopt import studies
from tests.support.backends import only
from tests.support.optional import need
from tests.support.study_helpers import assert_same_bits, small_samples

pytestmark = small_samples

SCALES = np.repeat([1.0, 10.0, 0.1], [6, 2, 1])
NAMES = ["encoder.0", "encoder.1", "scale"]


def as_tree(flat):
    lead = flat.shape[:-1]
    return {"encoder": (flat[..., :6].reshape(*lead, 2, 3), flat[..., 6:8]), "scale": flat[..., 8]}


def as_flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in (*tree["encoder"], tree["scale"])])


def flat_grad(x, rng, *k):
    return x + SCALES * rng.standard_normal((*k, 9))


def tree_grad(x, rng, *k):
    return as_tree(flat_grad(as_flat(x), rng, *k))


FLAT = np.arange(1.0, 10)
TREE = as_tree(FLAT)


@pytest.mark.parametrize("batched", [False, True])
def test_adam_takes_the_flat_steps(batched):
    options = {"n_samples": 3, "seed": 0, "batched": batched, "keep_samples": True}
    tree = fastopt.stochastic_adam(tree_grad, TREE, 4, **options)
    flat = fastopt.stochastic_adam(flat_grad, FLAT, 4, **options)
    np.testing.assert_equal(tree.x, as_tree(flat.x))
    np.testing.assert_equal(tree.trajectory, as_tree(flat.trajectory))
    np.testing.assert_equal(tree.samples, as_tree(flat.samples))
    assert_array_equal(tree.mean_variance, flat.mean_variance)


def study(kind, grad=tree_grad, x=TREE, **options):
    options = {"reference": lambda x: x, "seed": 0} | options
    if kind == "measure":
        return studies.measure({"g": grad}, x, **{"n_samples": 400} | options)
    return studies.compare({"g": grad}, x, **{"steps": 8, "replicates": 4} | options)


each_kind = pytest.mark.parametrize("kind", ["measure", "compare"])


@each_kind
def test_each_leaf_is_reported(kind):
    tree, flat = study(kind)["g"], study(kind, flat_grad, FLAT)["g"]
    assert_allclose(tree.mean_variance, flat.mean_variance)
    assert_allclose(tree.relative_bias, flat.relative_bias)
    assert_allclose(as_flat(tree.bias), flat.bias)
    assert flat.leaves == {}
    assert [(name, leaf.size) for name, leaf in tree.leaves.items()] == list(
        zip(NAMES, [6, 2, 1], strict=True)
    )
    variances = [*tree.variance["encoder"], tree.variance["scale"]]
    for leaf, variance, truth in zip(tree.leaves.values(), variances, [1, 100, 0.01], strict=True):
        value, low, high = leaf.mean_variance
        assert value == pytest.approx(variance.mean())
        assert 0.6 * truth < low < truth < high < 1.6 * truth


@each_kind
def test_a_checkpoint_resumes_only_with_the_same_leaves(kind, tmp_path):
    shorter, path = {"n_samples": 100} if kind == "measure" else {"steps": 3}, tmp_path / "s.npz"
    study(kind, checkpoint=path, **shorter)
    assert_same_bits(study(kind, checkpoint=path), study(kind))
    with pytest.raises(ValueError, match="leaves was"):
        study(kind, lambda x, rng: x, {"all": FLAT}, checkpoint=path)


def test_a_dict_is_the_gradient_and_parts_are_named_so():
    def in_parts(x, rng):
        return studies.Parts(pull=x, noise=as_tree(SCALES * rng.standard_normal(9)))

    found = study("measure", in_parts)["g"]
    assert found.parts["pull"].mean_variance == (0, 0, 0)
    assert_allclose(found.parts["noise"].mean_variance, found.mean_variance)
    plain = study("measure", lambda x, rng: studies.Parts(a=x, b=x), FLAT)["g"]
    assert_array_equal(plain.mean, 2 * FLAT)


@pytest.mark.parametrize(
    ("grad", "message"),
    [
        (lambda x, rng: {"a": x, "b": x}, r"missing \['encoder', 'scale'\]"),
        (lambda x, rng: x | {"scale": [1.0]}, r"\['scale'\] has shape \(1,\)"),
        (lambda x, rng: as_flat(x), "must be a dict"),
        (lambda x, rng: as_tree(np.where(FLAT == 8, np.nan, 0)), "index 1 of 'encoder.1'"),
    ],
)
def test_a_wrong_gradient_names_its_leaf(grad, message):
    with pytest.raises(fastopt.SamplingError, match=message):
        study("measure", grad)


def test_an_empty_leaf_has_no_variance():
    x = [np.ones(0), np.ones(2)]
    result = study("measure", lambda x, rng: [x[0], rng.normal(x[1])], x)
    assert np.isnan(result["g"].leaves["0"].mean_variance).all()
    assert_allclose(result["g"].leaves["1"].mean_variance, result["g"].mean_variance)
    assert "n/a" in str(result)


def test_the_reports_show_the_leaves():
    result = study("measure")
    leaves = result["g"].leaves
    assert all(name in str(result) and name in result._repr_html_() for name in NAMES)
    rows = json.loads(result.to_json(table="leaves"))
    assert {row["leaf"]: row["high"] for row in rows} == {
        name: leaf.mean_variance.high for name, leaf in leaves.items()
    }
    rows = list(csv.DictReader(io.StringIO(result.to_csv(table="components"))))
    assert [(row["leaf"], row["component"]) for row in rows[5:9]] == [
        ("encoder.0", "5"),
        ("encoder.1", "0"),
        ("encoder.1", "1"),
        ("scale", "0"),
    ]
    need("matplotlib")
    panel = result.plot().axes[-1]
    assert [label.get_text() for label in panel.get_xticklabels()] == NAMES
    variances = [leaf.mean_variance.value or np.nan for leaf in leaves.values()]
    assert_array_equal(panel.lines[0].get_ydata(), variances)


def test_a_leaf_of_mere_rounding_does_not_flatten_the_plot():
    need("matplotlib")
    x = {"weight": 1.0, "head": 0.1, "bias": 1e-8, "unused": 0.0}
    result = study("measure", lambda x, rng: {k: v * rng.normal() for k, v in x.items()}, x)
    panel = result.plot().axes[-1]
    assert 1e-3 < panel.get_ylim()[0] < 1e-2
    assert panel.collections[-1].get_offsets()[:, 0].tolist() == [2, 3]


def test_the_table_keeps_to_the_noisiest_of_many_leaves():
    x = {f"layer{index}": np.full(2, index + 1.0) for index in range(30)}
    text = str(study("measure", lambda x, rng: {k: 2**v * rng.normal() for k, v in x.items()}, x))
    assert "layer10 " in text
    assert "layer9 " not in text
    assert "10 with less variance" in text


@only("cuda-generic", "cuda-forwards", "cuda-card")
def test_samples_stay_on_their_device(backend, monkeypatch):
    size, fetched = 3000, []

    def grads(to_array):
        def sound(x, rng):
            return {"w": x["w"] + to_array(rng.standard_normal(size))}

        return {"sound": sound, "double": lambda x, rng: {"w": 2 * sound(x, rng)["w"]}}

    def tracked(to_array, n):
        tracker = studies.Tracker(grads(to_array), n_samples=n, reference="sound", seed=0)
        return tracker.record(0, {"w": to_array(np.ones(size))})["double"], tracker.result()

    if backend.variant != "cuda-card":  # Real CuPy's type cannot be patched.
        get = backend.xp.ndarray.get
        monkeypatch.setattr(backend.xp.ndarray, "get", lambda a: fetched.append(a.shape) or get(a))
    found, pooled = tracked(backend.array, 6)
    assert (6, size) not in fetched
    expected, _ = tracked(np.array, 6)
    assert_allclose(backend.host(found.bias["w"]), expected.bias["w"])
    assert_allclose(found.relative_bias, expected.relative_bias)
    assert_allclose(pooled["double"].leaves["w"].mean_variance, expected.mean_variance)
