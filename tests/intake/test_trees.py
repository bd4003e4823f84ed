"""Nested dicts, lists and tuples of arrays, alone and in the optimizers."""

import copy
from collections import namedtuple

import numpy as np
import pytest

import fastopt
from fastopt._intake import Packing, Tree
from tests.support.optional import need

Layer = namedtuple("Layer", ["weight", "bias"])


def model(seed=0, dtype="float64"):
    rng = np.random.default_rng(seed)

    def draw(*shape):
        return rng.normal(size=shape).astype(dtype)

    encoder = [{"weight": draw(3, 2)}, Layer(draw(2, 2), draw(2))]
    return {"encoder": encoder, "unused": (), "scale": draw()}


def flat(tree):
    return Tree("tree", tree).leaves("tree", tree)


def test_names_join_the_path_with_dots():
    names = ["encoder.0.weight", "encoder.1.0", "encoder.1.1", "scale"]
    assert Tree("x", model()).names == names


@pytest.mark.parametrize("value", [3.0, [1, 2.0], [[1, 2], (3, np.float32(4))], np.ones(2)])
def test_numbers_stay_one_array(value):
    assert Tree("x", value).root is None
    assert Tree("x", {"a": value}).names == ["a"]


def test_a_vector_unpacks_to_views_in_the_same_containers():
    x = model(dtype="float32")
    packing = Packing("x", x)
    vector = packing.pack("x", dict(reversed(x.items())))
    np.testing.assert_array_equal(vector, np.concatenate([a.ravel() for a in flat(x)]))
    assert vector.dtype == np.float32

    tree = packing.unpack(vector)
    np.testing.assert_equal(tree, x)
    assert type(tree["encoder"][1]) is Layer
    assert all(np.shares_memory(leaf, vector) for leaf in flat(tree))

    rows = np.stack([vector, 2 * vector])
    np.testing.assert_array_equal(packing.pack("g", packing.unpack(rows), rows=2), rows)


def test_tensors_come_back_as_tensors():
    torch = need("torch")
    x = {"rate": 0.5, "weight": torch.ones(2, 2, requires_grad=True)}
    packing = Packing("x", x)
    tree = packing.unpack(packing.pack("x", x))
    assert torch.equal(tree["rate"], torch.tensor(0.5))
    assert torch.equal(tree["weight"], x["weight"])


def test_trees_that_cannot_be_packed_are_refused_by_name():
    with pytest.raises(TypeError, match=r"x\[0\] is float32, but x\[1\] is float64"):
        Packing("x", [np.ones(1, "float32"), np.ones(1)])
    with pytest.raises(ValueError, match=r"two leaves named 'a\.b'"):
        Packing("x", {"a.b": np.ones(1), "a": {"b": np.ones(1)}})
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="x holds itself"):
        Packing("x", loop)


OPTIMIZERS = [fastopt.SGD, fastopt.Adam, fastopt.AdamW, fastopt.Adagrad, fastopt.YellowFin]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_nested_tree_steps_and_resumes_as_its_leaves_do(kind, tmp_path):
    nested, leaves = model(), flat(model())
    ours, control = kind(nested), kind(leaves)
    for step in range(1, 5):
        ours.step(model(step))
        control.step(flat(model(step)))
        fastopt.save_state(tmp_path / "state.npz", ours.state_dict())
        ours = kind(nested)
        ours.load_state_dict(fastopt.load_state(tmp_path / "state.npz"))
    np.testing.assert_equal(flat(nested), leaves)
    assert "encoder.0.weight" in ours.state_dict()["params"]


def test_none_passes_over_a_whole_branch():
    params = model()
    fastopt.SGD(params, lr=1.0).step({**model(), "encoder": None})
    np.testing.assert_equal(params, {**model(), "scale": 0.0})


def test_a_leaf_that_was_replaced_is_the_one_stepped():
    params = model()
    optimizer = fastopt.SGD(params, lr=1.0)
    optimizer.step(model())
    params["encoder"] = model()["encoder"]
    optimizer.step(model())
    assert not params["encoder"][0]["weight"].any()

    params["encoder"] = np.ones((2, 3, 2))
    with pytest.raises(ValueError, match="params has lost an entry"):
        optimizer.step(model())


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        ({"w": np.ones((3, 2))}, r"grads\['encoder'\]\[0\] must have .*missing \['weight'\]"),
        (np.ones((3, 2)), r"grads\['encoder'\]\[0\] must be a dict, as params\['encoder'\]\[0\]"),
        ({"weight": np.ones(3)}, r"grads\['encoder'\]\[0\]\['weight'\] has shape \(3,\)"),
    ],
)
def test_a_mismatch_names_its_place_and_changes_nothing(branch, message):
    params, grads = model(), model(1)
    grads["encoder"][0] = branch
    with pytest.raises((TypeError, ValueError), match=message):
        fastopt.Adam(params).step(grads)
    np.testing.assert_equal(params, model())


def test_clipping_covers_every_leaf():
    grads = model()
    norm = np.linalg.norm(np.concatenate([a.ravel() for a in flat(grads)]))
    before = copy.deepcopy(grads)
    assert fastopt.global_norm([grads, None]) == pytest.approx(norm)
    assert fastopt.clip_by_global_norm(grads, norm / 2) == pytest.approx(norm)
    for clipped, original in zip(flat(grads), flat(before), strict=True):
        np.testing.assert_allclose(clipped, original / 2)
