"""`interop.torch.LBFGS`, beside `torch.optim.LBFGS` and `fastopt.minimize`."""

import bisect
import copy
import io
import itertools

import numpy as np
import pytest

import fastopt
from fastopt import Bounds
from tests.support.interrupts import interrupted
from tests.support.optional import need

torch = need("torch")
interop = need("fastopt.interop.torch")

SEARCHES = [None, "strong_wolfe"]


class Fit:
    """A small network and its optimizer."""

    def __init__(self, kind=None, dtype="float64", **options):
        generator, dtype = torch.Generator().manual_seed(0), getattr(torch, dtype)
        self.inputs, *self.params = (
            torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype) / 2
            for shape in [(30, 3), (3, 4), (4,), ()]
        )
        for param in self.params:
            param.requires_grad_()
        self.optimizer = (kind or interop.LBFGS)(self.params, **options)
        self.calls = 0

    def loss(self, params):
        hidden, output, bias = params
        inputs = self.inputs.to(hidden.dtype)
        error = torch.tanh(inputs @ hidden) @ output + bias - inputs.sum(1).sin()
        return error.square().mean() + 0.01 * sum(param.square().sum() for param in params)

    def closure(self):
        self.calls += 1
        self.optimizer.zero_grad()
        loss = self.loss(self.params)
        loss.backward()
        return loss

    def step(self, count=1):
        return [self.optimizer.step(self.closure).item() for _ in range(count)]

    def take_over(self, other, state):
        self.optimizer.load_state_dict(state)
        for param, source in zip(self.params, other.params, strict=True):
            param.data.copy_(source)

    @property
    def x(self):
        return torch.cat([param.detach().reshape(-1) for param in self.params]).numpy()

    @property
    def state(self):
        return self.optimizer.state[self.params[0]]


@pytest.mark.parametrize(
    "options",
    [
        {"max_iter": 1},
        {"max_iter": 4, "lr": 0.5, "history_size": 3},
        {"max_iter": 9, "max_eval": 3.0},
        {"tolerance_grad": 0.02},
        {"tolerance_change": 1e-3},
    ],
    ids=str,
)
def test_fixed_steps_are_pytorchs(options):
    ours, theirs = Fit(**options), Fit(torch.optim.LBFGS, **options)
    np.testing.assert_allclose(ours.step(4), theirs.step(4), rtol=1e-9)
    np.testing.assert_allclose(ours.x, theirs.x, atol=1e-8)
    assert ours.calls == theirs.calls == ours.state["func_evals"]
    # PyTorch also counts an iteration that it gives up before it moves.
    assert ours.state["n_iter"] == theirs.state["n_iter"] or "tolerance_change" in options


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_pytorchs_own_configurations(dtype):
    need("expecttest")
    database = need("torch.testing._internal.common_optimizers").optim_db
    (entry,) = (entry for entry in database if entry.optim_cls is torch.optim.LBFGS)
    dtype = getattr(torch, dtype)

    def solved(kind, options):
        generator = torch.Generator().manual_seed(1)
        weight, bias, target = (
            torch.randn(shape, generator=generator, dtype=dtype) for shape in [(3, 2), (2,), (2,)]
        )
        optimizer = kind([weight.requires_grad_(), bias.requires_grad_()], **options)

        def closure():
            optimizer.zero_grad()
            error = (weight.sum(0) + bias - target).abs().square().sum()
            loss = error + weight.abs().square().sum() + bias.abs().square().sum()
            loss.backward()
            return loss

        losses = [optimizer.step(closure).item() for _ in range(3)]
        assert losses[-1] < losses[0]
        return weight, bias

    configurations = entry.optim_inputs_func("cpu")
    assert configurations
    for each in configurations:
        found, expected = (solved(kind, each.kwargs) for kind in (interop.LBFGS, torch.optim.LBFGS))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
    for each in entry.optim_error_inputs_func("cpu", dtype):
        params = each.optimizer_error_input.params or [torch.ones(1)]
        expecting = pytest.warns if issubclass(each.error_type, Warning) else pytest.raises
        with expecting(each.error_type):
            interop.LBFGS(params, **each.optimizer_error_input.kwargs)


@pytest.mark.parametrize("bounds", [None, Bounds([-0.3, None, 0.25], 0.4)], ids=["free", "box"])
def test_searching_steps_add_up_to_a_run_of_minimize(bounds):
    fit = Fit(line_search_fn="strong_wolfe", bounds=bounds, max_iter=4, max_eval=99, history_size=3)

    def fun(params):
        loss = fit.loss([param.requires_grad_() for param in params])
        return loss.item(), torch.autograd.grad(loss, params)

    start = [param.detach() for param in fit.params]
    result = fastopt.minimize(fun, start, jac=True, bounds=bounds, memory=3, maxiter=12)
    fit.step(3)
    assert fit.state["n_iter"] == 12
    torch.testing.assert_close(fit.params, result.x, rtol=0, atol=1e-12)


def test_the_closure_is_never_called_outside_the_bounds():
    x = torch.tensor([5.0, 2.0, -1.0], requires_grad=True)
    optimizer = interop.LBFGS([x], bounds=Bounds(0.1, [torch.tensor([9, 0.5, 9])]), max_iter=50)

    def closure():
        assert x.min() >= 0.1
        assert x[1] <= 0.5
        optimizer.zero_grad()
        loss = (torch.tensor([1.0, 1.0, 20.0]) * x - x.log()).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert x[1:].tolist() == [0.5, np.float32(0.1)]
    assert x[0].item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("through", ["torch", "fastopt", "deepcopy"])
def test_a_resumed_run_has_the_same_bits(tmp_path, dtype, search, through):
    unbroken = Fit(dtype=dtype, line_search_fn=search, max_iter=3, history_size=4)
    unbroken.step(2)
    resumed, state = Fit(dtype=dtype), unbroken.optimizer.state_dict()
    if through == "torch":
        torch.save(state, file := io.BytesIO())
        resumed.take_over(unbroken, torch.load(io.BytesIO(file.getvalue())))
    elif through == "fastopt":
        fastopt.save_state(tmp_path / "state.npz", state)
        resumed.take_over(unbroken, fastopt.load_state(tmp_path / "state.npz"))
    else:
        resumed = copy.deepcopy(unbroken)
    assert resumed.step(3) == unbroken.step(3)
    assert np.array_equal(resumed.x, unbroken.x)
    assert resumed.state["func_evals"] == unbroken.state["func_evals"]


def test_state_dicts_go_to_pytorch_and_back():
    expected, fit = (Fit(max_iter=3, history_size=4) for _ in range(2))
    expected.step(8)
    for kind in (torch.optim.LBFGS, interop.LBFGS, torch.optim.LBFGS):
        fit.step(2)
        fit, before = Fit(kind), fit
        fit.take_over(before, before.optimizer.state_dict())
    fit.step(2)
    np.testing.assert_allclose(fit.x, expected.x, atol=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"d": np.ones(3)}, "'d'.* has shape"),
        ({"prev_flat_grad": np.full(17, np.nan)}, "not finite"),
        ({"old_dirs": []}, "but 0 old_dirs"),
        ({"n_iter": -1}, "n_iter"),
    ],
)
def test_an_unfit_state_is_refused_and_changes_nothing(change, message):
    fit, twin = Fit(max_iter=3), Fit(max_iter=3)
    fit.step(), twin.step()
    state = fit.optimizer.state_dict()
    state["state"][0].update(change)
    state["param_groups"][0]["lr"] = 0.1
    with pytest.raises(ValueError, match=message):
        fit.optimizer.load_state_dict(state)
    assert fit.step(2) == twin.step(2)


@pytest.mark.parametrize("search", SEARCHES)
def test_the_history_survives_a_new_dtype_and_history_size(search):
    options = {"line_search_fn": search, "max_iter": 2, "max_eval": 99}
    fit, expected = Fit(dtype="float32", **options), Fit(**options)
    fit.step(2), expected.step(2)
    for param in fit.params:
        param.data = param.data.double()
    fit.optimizer.param_groups[0]["history_size"] = 50
    fit.step(), expected.step()
    np.testing.assert_allclose(fit.x, expected.x, atol=1e-4)


def test_clearing_the_state_starts_afresh():
    fit, fresh = Fit(max_iter=3), Fit(max_iter=3)
    fit.step()
    fit.optimizer.state.clear()
    fresh.take_over(fit, fresh.optimizer.state_dict())
    assert fit.step(2) == fresh.step(2)


@pytest.mark.parametrize("search", SEARCHES)
def test_odd_parameters_are_stepped_as_pytorch_steps_them(search):
    table = torch.nn.Embedding(4, 2, sparse=True, _weight=torch.ones(4, 2))
    transposed, wide = torch.ones(2, 3).t().requires_grad_(), torch.ones(2).double()
    unused = torch.ones(2, requires_grad=True)
    optimizer = interop.LBFGS(
        [table.weight, transposed, wide.requires_grad_(), unused], line_search_fn=search
    )
    target = torch.arange(6.0).reshape(3, 2)

    def closure():
        optimizer.zero_grad()
        errors = table(torch.tensor([1])), transposed - target, wide + 1
        loss = sum(error.square().sum() for error in errors)
        loss.backward()
        return loss.item()

    assert optimizer.step(closure) == 41
    expected = [torch.tensor([[1.0, 1], [0, 0], [1, 1], [1, 1]]), target, -torch.ones(2).double()]
    torch.testing.assert_close([table.weight, transposed, wide], expected, rtol=0, atol=1e-4)
    assert unused.tolist() == [1, 1]


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_parameter_that_is_frozen_in_mid_run_stays_while_the_rest_converge(search, set_to_none):
    fit = Fit(line_search_fn=search, max_iter=5, tolerance_change=0)
    fit.step()
    hidden, *rest = fit.params
    before = hidden.requires_grad_(False).clone()

    def closure():
        fit.optimizer.zero_grad(set_to_none)
        loss = fit.loss(fit.params)
        loss.backward()
        return loss

    for _ in range(10):
        fit.optimizer.step(closure)
    assert torch.equal(hidden, before)
    assert max(param.grad.abs().max() for param in rest) < 1e-6


def clamped_run(kind, **options):
    """The closure of PyTorch's tutorial on style transfer, which keeps an image in range."""
    image = torch.full((9,), 0.5, dtype=torch.float64, requires_grad=True)
    target, optimizer, seen = torch.linspace(-1, 2, 9), kind([image], **options), []

    def closure():
        seen.append(image.data.clamp_(0, 1).clone())
        optimizer.zero_grad()
        loss = (image - target).square().sum() + image.diff().square().sum()
        loss.backward()
        return loss

    optimizer.step(closure), optimizer.step(closure)
    return image, seen


def test_fixed_steps_go_on_from_where_the_closure_clamps_the_parameters():
    ours, theirs = (clamped_run(kind, max_iter=4) for kind in (interop.LBFGS, torch.optim.LBFGS))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10)


@pytest.mark.parametrize("search", SEARCHES)
def test_a_step_starts_from_where_the_closure_puts_the_parameters(search):
    x = torch.tensor([9.0], requires_grad=True)

    def closure():
        x.data = x.data.clamp(max=0.5)
        return barrier(x)

    interop.LBFGS([x], line_search_fn=search, max_iter=0).step(closure)
    assert x.item() == 0.5


@pytest.mark.parametrize("search", SEARCHES)
def test_the_closure_can_read_the_counters_and_save_the_run(search):
    fit, saved = Fit(line_search_fn=search, max_iter=6, max_eval=99), []

    def closure():
        assert fit.optimizer.state[fit.optimizer._params[0]]["func_evals"] == fit.calls
        saved.append(fit.optimizer.state_dict())
        return fit.closure()

    fit.optimizer.step(closure)
    last = saved[-1]["state"][0]
    assert last["n_iter"] == len(last["old_stps"]) == (5 if search else 4)
    for state in saved[0], saved[-1]:
        resumed = Fit()
        resumed.take_over(fit, state)
        assert resumed.step(2)[1] < fit.loss(fit.params)


def barrier(x):
    x.grad = None
    loss = (50 * x - x.log()).sum()
    loss.backward()
    return loss


def test_a_search_backs_off_from_nan_and_a_fixed_step_is_undone():
    x = torch.tensor([0.5], dtype=torch.float64, requires_grad=True)
    with pytest.raises(FloatingPointError, match="after a fixed step, which was undone"):
        interop.LBFGS([x]).step(lambda: barrier(x))
    assert x.item() == 0.5
    interop.LBFGS([x], line_search_fn="strong_wolfe", max_eval=99).step(lambda: barrier(x))
    assert x.item() == pytest.approx(0.02, rel=1e-4)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [(np.nan, FloatingPointError, "at the start"), (None, TypeError, "loss must be one real")],
)
def test_a_bad_first_loss_changes_nothing(search, loss, error, message):
    fit, twin = (Fit(line_search_fn=search, max_iter=3) for _ in range(2))
    fit.step(), twin.step()
    with pytest.raises(error, match=message):
        fit.optimizer.step(lambda: loss)
    assert fit.step(2) == twin.step(2)


@pytest.mark.parametrize("search", SEARCHES)
def test_ctrl_c_leaves_a_whole_number_of_iterations(search):
    start = Fit(line_search_fn=search, max_iter=2, max_eval=99, history_size=2)
    start.step()
    expected = {}
    for count in range(4):
        fit = copy.deepcopy(start)
        fit.optimizer.param_groups[0]["max_iter"] = count
        fit.step()
        expected[fit.state["n_iter"]] = fit.x
    start.optimizer.param_groups[0]["max_iter"], found = 3, set()
    for moment in itertools.count(step=41):
        fit = copy.deepcopy(start)
        stopped = interrupted(fit.step, moment)
        found.add(fit.state["n_iter"])
        assert np.array_equal(fit.x, expected[fit.state["n_iter"]])
        if not stopped:
            break
    # No closure runs before the last fixed step, so Ctrl-C waits for that one too.
    assert found == ({2, 3, 4, 5} if search else {2, 3, 5})


def test_ctrl_c_as_a_step_starts_or_ends_leaves_autograd_on():
    start = Fit(max_iter=1)
    start.step()
    end = bisect.bisect(
        range(10**5), 0, key=lambda at: not interrupted(copy.deepcopy(start).step, at)
    )
    for moment in (*range(60), *range(end - 60, end)):
        interrupted(copy.deepcopy(start).step, moment)
        assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must be"),
        ({"line_search_fn": "armijo"}, "line_search_fn must be"),
        ({"history_size": 0}, "history_size must be"),
        ({"bounds": Bounds(1, 0)}, "upper bound is less"),
        ({"bounds": Bounds([0, 0], 1)}, "has 2 entries"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Fit(**options)


def test_16_bit_parameters_and_a_second_group_are_refused():
    with pytest.raises(TypeError, match=r"parameter 0 has dtype torch\.bfloat16"):
        Fit(dtype="bfloat16").step()
    with pytest.raises(ValueError, match="one parameter group"):
        interop.LBFGS([{"params": [torch.ones(1)]} for _ in range(2)])


@pytest.mark.parametrize("search", SEARCHES)
def test_a_schedule_that_rounding_leaves_below_zero_moves_nothing(search):
    x = torch.ones(2, requires_grad=True)
    optimizer = interop.LBFGS([x], line_search_fn=search)
    optimizer.param_groups[0]["lr"] = -1e-18

    def closure():
        optimizer.zero_grad()
        loss = x.square().sum()
        loss.backward()
        return loss

    assert optimizer.step(closure) == 2
    assert x.tolist() == [1, 1]
