"""K-BFGS on real PyTorch models."""

import copy
import io
from functools import partial
from itertools import pairwise

import pytest

import fastopt
from tests.kbfgs.kbfgs_support import (
    DATA,
    RUNS,
    SETTINGS,
    Network,
    assert_close,
    frozen,
    made_up_run,
    plain_kbfgs,
)
from tests.support.backends import why_no_card
from tests.support.optional import need

torch = need("torch")
nn, KBFGS = torch.nn, need("fastopt.interop.torch").KBFGS
ACTIVATIONS = {"linear": nn.Identity, "relu": partial(nn.ReLU, inplace=True), "sigmoid": nn.Sigmoid}


class Problem:
    """A run's network as a PyTorch model. `fold` gives each batch its leading dimensions."""

    def __init__(self, run, *, bias=True, fold=(-1,), device="cpu"):
        tensor = partial(torch.tensor, dtype=torch.float64, device=device)
        self.run, self.fold, self.X, self.T = run, fold, tensor(run["X"]), tensor(run["T"])
        self.model, self.batches = nn.Sequential(), [step["batch"] for step in run["steps"]]
        for matrix, name in zip(map(tensor, run["weights0"]), run["activations"], strict=True):
            layer = nn.Linear(matrix.shape[1] - 1, len(matrix), bias=bias)
            layer.weight.data = matrix[:, :-1].clone()
            if bias:
                layer.bias.data = matrix[:, -1].clone()
            self.model.extend([layer, ACTIVATIONS[name]()])

    def inputs(self, rows):
        return self.X[rows].unflatten(0, self.fold)

    def loss(self, rows):
        output, target = self.model(self.inputs(rows)).flatten(0, -2), self.T[rows]
        if self.run["loss"] == "bce":
            return nn.BCEWithLogitsLoss(reduction="sum")(output, target) / len(rows)
        return (output - target).square().sum() / 2 / len(rows)

    def closure(self, rows):
        self.model.zero_grad()
        loss = self.loss(rows)
        loss.backward()
        return loss

    def train(self, optimizer, steps=slice(None)):
        for rows in self.batches[steps]:
            optimizer.step(partial(self.closure, rows))

    def assert_weights(self, expected, tolerance=1e-9):
        for layer, matrix in zip(self.model[::2], expected, strict=True):
            actual = torch.column_stack(list(layer.parameters()))
            assert_close(actual.detach().cpu().numpy(), matrix, tolerance)

    def frozen(self, optimizer):
        return frozen([list(self.model.parameters()), optimizer.state_dict()])


def descending(model, compute):
    def closure():
        model.zero_grad()
        loss = compute().square().mean()
        loss.backward()
        return loss

    return closure


def stack(*widths):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(widths)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fold", [(-1,), (2, 1, -1)])
@pytest.mark.parametrize("name", RUNS)
def test_reproduces_the_authors_runs(name, fold, device):
    if device == "cuda" and (why_no_card() or not torch.cuda.is_available()):
        pytest.skip(why_no_card() or "this PyTorch sees no card")
    run = RUNS[name]
    problem = Problem(run, fold=fold, device=device)
    optimizer = KBFGS(problem.model, **{key: run[key] for key in SETTINGS})
    if not run["full_batch"]:
        optimizer.warm_start(problem.inputs(rows) for rows in run["warm_batches"])
    for step in run["steps"]:
        loss = optimizer.step(partial(problem.closure, step["batch"]))
        assert loss.item() == pytest.approx(step["loss"], 1e-9)
        problem.assert_weights(step["weights"])


@pytest.mark.parametrize(("form", "memory"), [("unbiased", None), ("pair", 2)])
def test_matches_a_plain_version_whatever_happens_between_steps(form, memory):
    run, settings = made_up_run(), {"lr": 0.3, "memory": memory, "input_memory": memory}
    weights, counts = plain_kbfgs(Network(run, form=form), **settings)
    problem = Problem(run, bias=form == "pair")
    optimizer = KBFGS(problem.model, **settings)
    for rows in problem.batches:
        with torch.no_grad():
            optimizer.step(partial(problem.closure, rows))
            problem.loss([0])
        problem.closure([1, 2])
        assert not problem.model[0]._forward_hooks
    problem.assert_weights(weights)
    assert optimizer.counts == {"0": counts[0], "2": counts[1]}


def test_a_closure_may_skip_zeroing_evaluate_without_gradients_and_meet_other_hooks():
    run = made_up_run()
    weights, _ = plain_kbfgs(Network(run), lr=0.3)
    problem = Problem(run | {"activations": ["linear", "linear"]})
    problem.model[0].register_forward_hook(lambda layer, args, output: output.sigmoid_())
    optimizer = KBFGS(problem.model, lr=0.3)

    def closure(rows):
        with torch.no_grad():
            problem.loss([0])
        loss = problem.loss(rows)
        loss.backward()
        return loss

    for rows in problem.batches:
        optimizer.step(partial(closure, rows))
    problem.assert_weights(weights)


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_float32_models(dtype):
    """The error is that of the float32 passes, so it does not depend on the state's width."""
    problem = Problem(made_up_run())
    problem.model.float()
    problem.X, problem.T = problem.X.float(), problem.T.float()
    optimizer = KBFGS(problem.model, lr=0.3, dtype=dtype)
    problem.train(optimizer)
    problem.assert_weights(plain_kbfgs(Network(problem.run), lr=0.3)[0], 1e-5)
    assert optimizer.state_dict()["state"][0]["curvature"]["A"].dtype == (dtype or torch.float32)


def test_frozen_parameters_stay_and_the_rest_of_their_layers_train():
    model, x = stack(3, 4, 4, 4, 2), torch.randn(8, 3)
    model.insert(3, nn.LayerNorm(4).requires_grad_(False))
    for part in (model[0], model[1].weight, model[2].bias):
        part.requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    optimizer = KBFGS(model, lr=0.3, weight_decay=0)
    closure = descending(model, lambda: model(x))
    closure()
    # With only a bias, A is 1, so the first step has a closed form.
    expected = before["1.bias"] - 0.3 * 0.1 * model[1].bias.grad / (1 + 0.3**0.5)
    optimizer.step(closure)
    torch.testing.assert_close(model[1].bias.detach(), expected, rtol=0, atol=1e-7)
    changed = [name for name, value in model.state_dict().items() if not value.equal(before[name])]
    assert changed == ["1.bias", "2.weight", "4.weight", "4.bias"]


def test_layers_that_are_idle_empty_or_newly_frozen_sit_the_step_out():
    model, x = stack(3, 3, 3, 3, 3, 3), torch.randn(8, 3)
    optimizer = KBFGS(model, lr=0.3)
    model[4].requires_grad_(False)
    before = frozen(list(model[1:].parameters()))

    def compute():
        model[1](x)
        return model[4](model[0](input=x)) + model[2](x[:0]).sum()

    optimizer.step(descending(model, compute))
    assert frozen(list(model[1:].parameters())) == before
    assert [counts.steps for counts in optimizer.counts.values()] == [1, 0, 0, 0, 0]
    optimizer.step(descending(model, lambda: model(x)))
    assert [counts.steps for counts in optimizer.counts.values()] == [2, 1, 1, 1, 0]


def test_warm_start_reads_a_data_loader():
    model, x = stack(3, 2), torch.randn(7, 3)
    optimizer = KBFGS(model, lr=0.3)
    optimizer.warm_start(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 3))
    h = torch.column_stack([x, torch.ones(7)])
    torch.testing.assert_close(optimizer.state_dict()["state"][0]["curvature"]["A"], h.T @ h / 7)


def test_autocast_leaves_the_state_in_float32():
    model, x = stack(3, 4, 2), torch.randn(8, 3)
    optimizer = KBFGS(model, lr=0.3)
    closure = descending(model, torch.autocast("cpu", torch.bfloat16)(lambda: model(x).float()))
    losses = [optimizer.step(closure).item() for _ in range(30)]
    assert losses[-1] < losses[0] / 5


def test_autocast_around_the_steps_equals_autocast_in_the_closure():
    inside, outside, x = stack(3, 4, 2), stack(3, 4, 2), torch.randn(8, 3)
    autocast = partial(torch.autocast, "cpu", torch.bfloat16)
    first, second = KBFGS(inside, lr=0.3), KBFGS(outside, lr=0.3)
    for _ in range(3):
        first.step(descending(inside, autocast()(lambda: inside(x).float())))
    with autocast():
        for _ in range(3):
            second.step(descending(outside, lambda: outside(x).float()))
    assert frozen(second.state_dict()) == frozen(first.state_dict())


def test_a_compiled_model_trains_alike_and_the_hooks_are_not_traced():
    plain, model, x, graphs = stack(3, 4, 2), stack(3, 4, 2), torch.randn(8, 3), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for it in (plain, compiled):
        KBFGS(it, lr=0.3).step(descending(it, partial(it, x)))
    assert frozen(list(model.parameters())) == frozen(list(plain.parameters()))
    assert all("linear" in code for code in graphs)


def test_a_part_that_was_compiled_and_run_earlier_is_still_measured():
    plain, model, x = stack(3, 4, 2), stack(3, 4, 2), torch.randn(8, 3)
    front = torch.compile(lambda x: model[0](x).sin(), backend="eager")
    front(x)
    KBFGS(plain, lr=0.3).step(descending(plain, lambda: plain[-1](plain[0](x).sin())))
    KBFGS(model, lr=0.3).step(descending(model, lambda: model[-1](front(x))))
    assert frozen(list(model.parameters())) == frozen(list(plain.parameters()))
    assert "forward" not in vars(model[0])


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_sparse_inputs_and_scripted_modules_without_parameters_are_fine():
    plain, model, x = stack(3, 2).append(nn.Tanh()), stack(3, 2), torch.randn(8, 3)
    model.append(torch.jit.script(nn.Tanh()))
    KBFGS(plain, lr=0.3).step(descending(plain, lambda: plain(x)))
    KBFGS(model, lr=0.3).step(descending(model, lambda: model(x.to_sparse())))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_dropout_draws_one_mask_for_both_passes():
    def run(hand_drawn):
        model, x = stack(3, 8, 2), torch.randn(16, 3)
        optimizer = KBFGS(model, lr=0.3)
        for _ in range(3):
            drop = nn.Dropout().forward
            drop = drop(torch.ones(16, 8)).mul if hand_drawn else drop
            optimizer.step(descending(model, lambda drop=drop: model[1](drop(model[0](x)))))
        return frozen([list(model.parameters()), torch.get_rng_state()])

    assert run(hand_drawn=False) == run(hand_drawn=True)


def test_running_statistics_count_a_batch_once_and_a_refused_one_never():
    model, x = stack(3, 4, 2), torch.randn(8, 3)
    model.insert(1, nn.BatchNorm1d(4, affine=False))
    twin, optimizer = copy.deepcopy(model), KBFGS(model, lr=0.3)
    twin(x)
    optimizer.step(descending(model, lambda: model(x)))
    assert frozen(list(model.buffers())) == frozen(list(twin.buffers()))
    with pytest.raises(FloatingPointError):
        optimizer.step(descending(model, lambda: model(x * torch.nan)))
    assert frozen(list(model.buffers())) == frozen(list(twin.buffers()))


def test_storage_that_the_closure_replaces_is_followed():
    problem = Problem(made_up_run())
    optimizer = KBFGS(problem.model, lr=0.3)

    def constrain(layer, args):
        layer.weight.data = layer.weight.data.renorm(2, 0, maxnorm=99)

    problem.model[0].register_forward_pre_hook(constrain)
    problem.train(optimizer)
    problem.assert_weights(plain_kbfgs(Network(problem.run), lr=0.3)[0])


def test_a_scheduler_sets_the_rate():
    problem, network = Problem(made_up_run()), Network(made_up_run())
    network.train(fastopt.KBFGS(network.weights, lr=lambda step: 0.5**step))
    optimizer = KBFGS(problem.model, lr=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for rows in problem.batches:
        optimizer.step(partial(problem.closure, rows))
        scheduler.step()
    problem.assert_weights(network.matrices())


def test_a_step_follows_moved_storage_and_invalidates_old_graphs():
    problem = Problem(made_up_run())
    optimizer = KBFGS(problem.model, lr=0.3)
    problem.train(optimizer, slice(2))
    for parameter in problem.model.parameters():
        parameter.data = parameter.data.clone()
    stale = problem.loss([0])
    problem.train(optimizer, slice(2, None))
    problem.assert_weights(plain_kbfgs(Network(problem.run), lr=0.3)[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("call", [1, 2])
@pytest.mark.parametrize("where", ["delta", "gradient"])
def test_a_non_finite_pass_leaves_no_trace(call, where):
    problem, calls = Problem(made_up_run()), iter([1, 2])
    optimizer = KBFGS(problem.model, lr=0.3)
    problem.train(optimizer, slice(2))
    before = problem.frozen(optimizer)

    def closure():
        loss, factor = problem.loss([0, 1]), torch.nan if next(calls) == call else 1.0
        (loss * factor if where == "delta" else loss).backward()
        problem.model[2].bias.grad[-1] *= factor
        return loss

    with pytest.raises(FloatingPointError, match=f"the {where} of layer '2'"):
        optimizer.step(closure)
    assert problem.frozen(optimizer) == before
    assert not problem.model[0]._forward_hooks


def test_an_input_that_is_not_finite_in_the_second_pass_alone_is_caught():
    model, batches = stack(2, 2), iter([torch.ones(3, 2), torch.full((3, 2), torch.inf)])
    before = frozen(list(model.parameters()))
    with pytest.raises(FloatingPointError, match=r"pre-activation of layer '0' .* second pass"):
        KBFGS(model, lr=0.3).step(descending(model, lambda: model(next(batches)).tanh()))
    assert frozen(list(model.parameters())) == before


@pytest.mark.parametrize("route", ["torch.save", "save_state", "deepcopy"])
def test_resuming_gives_the_same_bits(tmp_path, route):
    problem = Problem(made_up_run())
    optimizer = KBFGS(problem.model, lr=0.3, damping=0.1, memory=2)
    problem.train(optimizer, slice(3))
    twin, resumed = copy.deepcopy((problem, optimizer))
    if route != "deepcopy":
        resumed = KBFGS(twin.model, lr=1.0, memory=2)
    if route == "torch.save":
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    if route == "save_state":
        fastopt.save_state(tmp_path / "state", optimizer.state_dict())
        resumed.load_state_dict(fastopt.load_state(tmp_path / "state"))
    problem.train(optimizer, slice(3, None))
    twin.train(resumed, slice(3, None))
    assert twin.frozen(resumed) == problem.frozen(optimizer)


def test_a_state_for_other_layers_changes_nothing():
    optimizer = KBFGS(stack(3, 4, 2), lr=0.3)
    before = frozen(optimizer.state_dict())
    with pytest.raises(ValueError, match=r"\[2\]\['curvature'\]\['H_g'\] has shape \(3, 3\)"):
        optimizer.load_state_dict(KBFGS(stack(3, 4, 3), lr=0.1).state_dict())
    with pytest.raises(ValueError, match="has no entry 'damping'"):
        optimizer.load_state_dict(torch.optim.Adam(stack(3, 4, 2).parameters()).state_dict())
    assert frozen(optimizer.state_dict()) == before


def test_a_format_1_file_goes_on_as_the_authors_run_does():
    run = RUNS["dense, logistic"]
    problem = Problem(run | {"weights0": run["steps"][3]["weights"]})
    optimizer = KBFGS(problem.model, lr=1.0)
    optimizer.load_state_dict(fastopt.load_state(DATA / "state" / "torch_kbfgs.npz"))
    problem.train(optimizer, slice(4, None))
    problem.assert_weights(run["steps"][-1]["weights"])


def test_models_that_cannot_be_trained_are_refused_by_name():
    class Replicated(nn.parallel.DistributedDataParallel):
        __init__ = nn.Module.__init__  # Spares the test a process group.

    for model, keywords, error, message in [
        (Replicated(), {}, ValueError, "replicas would drift apart"),
        (stack(2, 2).requires_grad_(False), {}, ValueError, "no nn.Linear layer"),
        (nn.LayerNorm(2), {}, ValueError, "no nn.Linear layer"),
        (stack(2, 2).half(), {}, TypeError, "0.weight has dtype torch.float16"),
        (stack(2, 2).parameters(), {}, TypeError, "not its parameters"),
        (stack(2, 2), {"adam_lr": -1}, ValueError, "adam_lr must be"),
        (stack(2, 2), {"adam_params": stack(2, 2)}, TypeError, "iterable of parameters"),
    ]:
        with pytest.raises(error, match=message):
            KBFGS(model, lr=0.1, **keywords)


def test_passes_that_cannot_be_followed_are_refused_by_name():
    model, x = stack(2, 2, 2), torch.randn(4, 2)
    optimizer = KBFGS(model, lr=0.1)
    before, depths = frozen([list(model.parameters()), optimizer.state_dict()]), iter([2, 1])

    def twice_backward():
        loss = model(x).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    def forgetting_the_loss():
        model(x).sum().backward()

    for closure, error, message in [
        (descending(model, lambda: model[1](model(x))), ValueError, "layer '1' is used twice"),
        (descending(model, lambda: model[1].forward(x)), ValueError, "no linear layer's gradient"),
        (descending(model, lambda: model[: next(depths)](x)), ValueError, "layer '1' got"),
        (twice_backward, ValueError, "layer '1' is differentiated twice"),
        (lambda: model(x).sum(), ValueError, "must run backward"),
        (forgetting_the_loss, TypeError, "the loss must be one real number, got None"),
        (None, TypeError, "closure must be a function"),
    ]:
        with pytest.raises(error, match=message):
            optimizer.step(closure)
        assert frozen([list(model.parameters()), optimizer.state_dict()]) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, _: model[0].requires_grad_(True), "0.weight was not a trainable parameter"),
        (lambda model, _: model[1].bias.requires_grad_(False), "1.bias has no gradient"),
        (lambda model, _: model.double(), "layer '1' has changed its device, dtype or shape"),
        (lambda _, it: it.param_groups[0].update(damping=3), "damping must be"),
        (
            lambda _, it: it.add_param_group({"params": [torch.ones(1)]}),
            "takes its parameter groups",
        ),
    ],
)
def test_later_changes_that_cannot_be_followed_are_refused(change, message):
    model = stack(2, 2, 2)
    model[0].requires_grad_(False)
    optimizer = KBFGS(model, lr=0.1)
    with pytest.raises(ValueError, match=message):
        change(model, optimizer)
        optimizer.step(descending(model, lambda: model(torch.ones(3, 2))))
