import numpy as np
import pytest

import fastopt
from fastopt import Bounds
from tests.minimize.objectives import START, bowl
from tests.support.backends import only
from tests.support.optional import need


def as_tree(matrix, convert=np.asarray):
    return {"top": convert(matrix[:1]), "rest": (convert(matrix[1, :2]), convert(matrix[1, 2]))}


def as_matrix(tree, convert=np.asarray):
    leaves = [tree["top"], *tree["rest"]]
    return np.concatenate([convert(leaf).ravel() for leaf in leaves]).reshape(2, 3)


def tree_bowl(tree):
    value, gradient = bowl(as_matrix(tree))
    return value, dict(reversed(as_tree(gradient).items()))


@only("cpu", "cuda-generic", "cuda-card")
@pytest.mark.parametrize("method", ["lbfgs", "bfgs"])
def test_a_tree_gives_the_run_of_its_leaves_end_to_end(backend, method):
    def fun(tree):
        value, gradient = bowl(as_matrix(tree, backend.host))
        return value, as_tree(gradient, backend.array)

    seen, x0 = [], as_tree(START, backend.array)
    result = fastopt.minimize(fun, x0, jac=True, method=method, callback=seen.append)
    expected = fastopt.minimize(bowl, START, jac=True, method=method)
    assert result.nfev == expected.nfev and result.hess_inv.shape == (6, 6)
    assert [leaf.shape for leaf in result.x["rest"]] == [(2,), ()]
    for found, flat in [(result.x, expected.x), (seen[-1].jac, expected.jac)]:
        np.testing.assert_allclose(as_matrix(found, backend.host), flat, atol=1e-12)


def test_bounds_are_trees_in_which_a_number_covers_a_branch():
    lower = {"rest": 1.1, "top": [[-9, 0.5, -9]]}
    upper = {"top": None, "rest": [np.array([9, 9]), 1.2]}
    flat = Bounds([[-9, 0.5, -9], [1.1] * 3], [[np.inf] * 3, [9, 9, 1.2]])
    result = fastopt.minimize(tree_bowl, as_tree(START), jac=True, bounds=Bounds(lower, upper))
    expected = fastopt.minimize(bowl, START, jac=True, bounds=flat)
    np.testing.assert_array_equal(as_matrix(result.x), expected.x)


def test_a_run_resumes_only_with_the_same_leaves(tmp_path):
    x0 = as_tree(START)
    early = fastopt.minimize(tree_bowl, x0, jac=True, maxiter=3)
    fastopt.save_state(tmp_path / "run.npz", early.state_dict())
    state = fastopt.load_state(tmp_path / "run.npz")
    resumed = fastopt.minimize(tree_bowl, x0, jac=True, resume=state)
    np.testing.assert_equal(resumed.x, fastopt.minimize(tree_bowl, x0, jac=True).x)
    for other in [dict(reversed(x0.items())), START.ravel()]:
        with pytest.raises(ValueError, match="the leaves must agree"):
            fastopt.minimize(tree_bowl, other, jac=True, resume=state)


def test_errors_name_the_leaf():
    x0 = as_tree(START)
    with pytest.raises(ValueError, match=r"x0\['rest'\]\[0\]\[1\] are \(2.0, 1.0\)"):
        box = Bounds({"top": 0, "rest": ([0, 2], 0)}, 1)
        fastopt.minimize(tree_bowl, x0, jac=True, bounds=box)
    with pytest.raises(ValueError, match=r"bounds.lb must have an entry .* missing \['rest'\]"):
        fastopt.minimize(tree_bowl, x0, jac=True, bounds=Bounds({"top": 0}))
    with pytest.raises(ValueError, match=r"the gradient\['top'\] has shape \(3,\)"):
        fastopt.minimize(lambda x: (0.0, {**x, "top": np.ones(3)}), x0, jac=True)


def test_a_pytorch_models_parameters():
    torch = need("torch")
    model, inputs = torch.nn.Linear(3, 1), torch.eye(4, 3)

    def loss(parameters):
        outputs = torch.func.functional_call(model, parameters, inputs)
        return ((outputs[:, 0] - torch.tensor([3.0, 1.0, 0.0, 1.0])) ** 2).sum()

    x0, box = dict(model.named_parameters()), Bounds({"weight": 0, "bias": None})
    result = fastopt.minimize(loss, x0, jac=torch.func.grad(loss), bounds=box)
    expected = {"weight": torch.tensor([[2.5, 0.5, 0]]), "bias": torch.tensor([0.5])}
    torch.testing.assert_close(result.x, expected, atol=1e-4, rtol=0)
