"""The `interop.torch` optimizers on CUDA tensors, which are imitated where there is no card."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest

import fastopt
from tests.support.backends import only
from tests.support.optional import need

torch = need("torch")
cuda_tensors = need("tests.support.cuda_tensors")
optim = need("fastopt.interop.torch")

pytestmark = only("cuda-forwards", "cuda-card")


def two_groups(model):
    return [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters()}]


OPTIMIZERS = {
    "SGD": lambda model: optim.SGD(two_groups(model), lr=0.1, momentum=0.9),
    "Adam": lambda model: optim.Adam(model.parameters(), lr=0.05),
    "AdamW": lambda model: optim.AdamW(two_groups(model), lr=0.05, max_grad_norm=0.1),
    "Adagrad": lambda model: optim.Adagrad(model.parameters(), lr=0.05),
    "RMSprop": lambda model: optim.RMSprop(two_groups(model), momentum=0.5, centered=True),
    "Lion": lambda model: optim.Lion(two_groups(model), lr=0.01, weight_decay=0.1),
    "YellowFin": lambda model: optim.YellowFin(model.parameters(), lr0=0.05),
    "KBFGS": lambda model: optim.KBFGS(model, lr=0.1),
    "LBFGS": lambda model: optim.LBFGS(model.parameters(), max_iter=2),
    "bounded LBFGS": lambda model: optim.LBFGS(
        model.parameters(), max_iter=1, bounds=fastopt.Bounds(-1, 1)
    ),
}


def card_of(backend):
    if backend.variant != "cuda-card":
        return cuda_tensors.imitated()
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return nullcontext()


class Training:
    def __init__(self, make_optimizer, device):
        rng, linear = np.random.default_rng(0), torch.nn.Linear

        def normal(*shape):
            return torch.tensor(rng.standard_normal(shape), dtype=torch.float32, device=device)

        self.model = torch.nn.Sequential(linear(4, 3), torch.nn.Tanh(), linear(3, 2))
        for layer in self.model[::2]:
            layer.weight = torch.nn.Parameter(normal(*layer.weight.shape))
            layer.bias = torch.nn.Parameter(normal(*layer.bias.shape))
        self.inputs, self.targets = normal(8, 4), normal(8, 2)
        self.optimizer = make_optimizer(self.model)

    def loss(self):
        self.optimizer.zero_grad()
        loss = (self.model(self.inputs) - self.targets).square().mean()
        loss.backward()
        return loss

    def run(self, steps):
        for _ in range(steps):
            self.optimizer.step(self.loss)
        return np.concatenate([p.detach().cpu().numpy().ravel() for p in self.model.parameters()])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_on_a_card_follows_training_on_the_host(backend, name):
    with fastopt.use_backend("generic"):
        on_host = Training(OPTIMIZERS[name], "cpu")
        start, expected = on_host.run(0), on_host.run(3)
    with card_of(backend), backend.expect(streams={cuda_tensors.STREAM}):
        trained = Training(OPTIMIZERS[name], "cuda").run(3)
    assert abs(expected - start).max() > 1e-2
    np.testing.assert_allclose(trained, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_checkpoint_that_was_moved_to_the_host_resumes_on_the_card(backend, name):
    def to_host(value):
        return value.cpu() if isinstance(value, torch.Tensor) else copy.deepcopy(value)

    with card_of(backend):
        first, second = (Training(OPTIMIZERS[name], "cuda") for _ in range(2))
        first.run(2)
        second.model.load_state_dict(first.model.state_dict())
        saved = torch.utils._pytree.tree_map(to_host, first.optimizer.state_dict())
        second.optimizer.load_state_dict(saved)
        np.testing.assert_array_equal(second.run(2), first.run(2))


@pytest.mark.parametrize(
    ("name", "dtype"), [("AdamW", "bfloat16"), ("Lion", "float16"), ("RMSprop", "float32")]
)
def test_16_bit_steps_on_a_card_round_as_on_the_host_across_a_checkpoint(backend, name, dtype):
    def train(device):
        rng = np.random.default_rng(0)

        def normal(*shape):
            values = torch.tensor(rng.standard_normal(shape), device=device)
            return values.to(getattr(torch, dtype))

        params, saved = [normal(40, 30), normal(7), normal(20, 30).T], None
        for _ in range(3):
            optimizer = getattr(optim, name)(params, lr=0.03, moment_dtype=torch.bfloat16)
            if saved:
                optimizer.load_state_dict(saved)
            for param in params:
                param.grad = normal(*param.shape)
            optimizer.step()
            saved = copy.deepcopy(optimizer.state_dict())
        return torch.cat([param.flatten() for param in params]).double().cpu().numpy()

    with fastopt.use_backend("generic"):
        expected = train("cpu")
    with card_of(backend), backend.expect(streams={cuda_tensors.STREAM}):
        trained = train("cuda")
    # A fused multiplication can tip a rounding, but other noise would tip a third of them.
    assert np.mean(abs(trained - expected) > 1e-6) < 0.005
    np.testing.assert_allclose(trained, expected, rtol=2**-7, atol=1e-3)


def test_parameters_on_two_devices_are_clipped_together_and_step_together(backend):
    def stepped(*devices):
        params = [torch.zeros(1, device=device) for device in devices]
        for param, value in zip(params, (3.0, 4.0, 12.0), strict=True):
            param.grad = torch.full_like(param, value)
        groups = [{"params": params[::2]}, {"params": params[1], "lr": 2.0}]
        optimizer = optim.SGD(groups, lr=1.0, momentum=0.5, max_grad_norm=6.5)
        optimizer.step()
        assert optimizer.last_step == (True, pytest.approx(13))
        optimizer.param_groups[1]["lr"] = 1e39
        with pytest.raises(ValueError, match="overflows"):
            optimizer.step()
        params[1].grad = params[2].grad = None
        optimizer.step()
        return [param.cpu().item() for param in params]

    with card_of(backend):
        assert stepped("cpu", "cuda", "cpu") == pytest.approx([-5.25, -4, -6])


def test_a_momentum_that_would_overflow_on_one_device_stops_the_step_on_both(backend):
    with card_of(backend):
        params = [torch.zeros(1, device=device) for device in ("cpu", "cuda")]
        for param, value in zip(params, (1.0, 3e38), strict=True):
            param.grad = torch.full_like(param, value)
        optimizer = optim.SGD(params, lr=0.5, momentum=0.9, skip_nonfinite=True)
        optimizer.step()
        optimizer.step()
        assert not optimizer.last_step.applied
        assert [param.cpu().item() for param in params] == pytest.approx([-0.5, -1.5e38])


def test_a_later_step_is_one_launch_that_neither_waits_nor_uploads(backend):
    with card_of(backend):
        training = Training(OPTIMIZERS["Adam"], "cuda")
        training.run(2)
        with backend.expect(launches=1, waits=0, uploads=0, operations=0):
            training.optimizer.step()


def test_the_tensors_behave_as_cuda_tensors_do(backend):
    with card_of(backend):
        on_card, on_host = torch.ones(2, device="cuda"), torch.ones(2)
        assert (
            (on_card * 2).is_cuda and on_host.cuda().is_cuda and torch.zeros_like(on_card).is_cuda
        )
        assert on_card.cpu().is_cpu and on_card.is_cuda and (on_host * 2).is_cpu
        with pytest.raises(TypeError, match="can't convert"):
            on_card.numpy()
        with pytest.raises(RuntimeError, match="same device"):
            on_card + on_host
