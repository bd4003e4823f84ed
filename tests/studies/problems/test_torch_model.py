import copy
import random

import numpy as np
import pytest

import fastopt
from fastopt import studies
from tests.support.cluster import local_cluster
from tests.support.optional import need
from tests.support.study_helpers import small_samples

torch = need("torch")
nn = torch.nn
pytestmark = small_samples

DATA = torch.linspace(-1, 1, 40).reshape(10, 4).sin()


def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4)]
    layers[3].weight = layers[0].weight
    layers[0].bias.requires_grad_(False)
    model = nn.Sequential(*layers)
    model.unused = nn.Parameter(torch.ones(2))
    return model


def dropout_loss(model, rng):
    return model(DATA[rng.permutation(10)[:6]]).square().mean()


def measure(problem, **options):
    return studies.measure(problem.estimators, problem.x0, n_samples=12, seed=0, **options)


def test_the_gradient_is_autograds_at_x():
    model = network().eval()
    captured = model[3].bias

    def loss(model, rng=None):
        return {"fit": model(DATA).square().mean(), "decay": captured.square().sum()}

    problem = studies.from_torch(model, {"g": loss}, exact=loss)
    assert list(problem.x0) == ["unused", "0.weight", "1.weight", "1.bias", "3.bias"]
    x = {name: value + 1 for name, value in problem.x0.items()}
    with torch.inference_mode():
        options = {"n_samples": 2, "reference": problem.gradient}
        found = studies.measure(problem.estimators, x, **options)["g"]
        objective = problem.objective(x)

    moved = copy.deepcopy(model)
    moved.load_state_dict(x | {"3.weight": x["0.weight"]}, strict=False)
    expected = moved(DATA).square().mean() + moved[3].bias.square().sum()
    expected.backward()
    moved.unused.grad = torch.zeros(2)
    for name, mean in found.mean.items():
        torch.testing.assert_close(mean.float(), moved.get_parameter(name).grad)
    assert objective == pytest.approx(expected.item())
    assert (found.bias_verdict, set(found.parts)) == ("none found", {"fit", "decay"})


def test_losses_meet_the_same_noise_and_samples_do_not():
    twice = {"once": dropout_loss, "twice": lambda model, rng: 2 * dropout_loss(model, rng)}
    study = measure(studies.from_torch(network(), twice))
    assert study["twice"].mean_variance_ratio == pytest.approx((4, 4, 4))
    assert study["once"].leaves["0.weight"].mean_variance.low > 0


@pytest.mark.parametrize("fails", [False, True])
def test_no_trace_is_left(fails):
    def untidy(model, rng):
        model.zero_grad()
        loss = dropout_loss(model, rng) * random.random()
        loss.backward(retain_graph=True)
        model.eval().note = loss
        return None if fails else loss

    model = network()
    model(DATA).sum().backward()
    pending = model(DATA).sum()
    state = copy.deepcopy(model.state_dict())
    grads = [(p.grad, copy.deepcopy(p.grad)) for p in model.parameters()]
    generators = torch.get_rng_state(), random.getstate()

    problem = studies.from_torch(model, {"g": untidy})
    if fails:
        with pytest.raises(fastopt.SamplingError, match="the loss must be a tensor"):
            measure(problem)
    else:
        studies.compare(problem.estimators, problem.x0, 2, replicates=1, n_samples=2, lr=1.0)

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    for parameter, (grad, values) in zip(model.parameters(), grads, strict=True):
        assert parameter.grad is grad
        torch.testing.assert_close(grad, values, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert not hasattr(model, "note")
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]
    pending.backward()  # Autograd would object had any saved tensor been written.


def test_workers_and_a_cluster_give_the_serial_samples():
    problem = studies.from_torch(network(), {"g": dropout_loss})
    serial = measure(problem)["g"]
    with local_cluster(n_workers=1, threads_per_worker=2) as client:
        for workers in (2, client):
            found = measure(problem, workers=workers)["g"]
            torch.testing.assert_close(found.mean, serial.mean, rtol=1e-5, atol=1e-7)
            assert found.mean_variance == pytest.approx(serial.mean_variance, rel=1e-5)


def test_embeddings_and_recurrent_layers_take_x():
    model = nn.ModuleList([nn.Embedding(5, 3, sparse=True), nn.LSTM(3, 2)]).double()
    words = torch.tensor([0, 3, 3])
    problem = studies.from_torch(model, {"g": lambda m, rng: m[1](m[0](words))[0].sum()})
    zeros = {name: np.zeros(value.shape) for name, value in problem.x0.items()}
    mean = studies.measure(problem.estimators, zeros, n_samples=2)["g"].mean
    assert not mean["0.weight"].any()  # It passes through weights of zero.
    assert mean["1.bias_ih_l0"].any()


def test_bad_arguments_are_refused():
    model = network()
    for arguments, error, message in [
        (({}, {"g": dropout_loss}), TypeError, "torch.nn.Module"),
        ((model, dropout_loss), TypeError, "dict of functions"),
        ((model, {"g": 1}), TypeError, "must be a function"),
        ((nn.ReLU(), {"g": dropout_loss}), ValueError, "no parameter"),
    ]:
        with pytest.raises(error, match=message):
            studies.from_torch(*arguments)
    for loss, message in [
        (lambda model, rng: model(DATA), r"has shape \(10, 4\)"),
        (lambda model, rng: model(DATA).sum().detach(), "does not depend"),
    ]:
        with pytest.raises(fastopt.SamplingError, match=message):
            measure(studies.from_torch(model, {"g": loss}))
