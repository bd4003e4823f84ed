"""What programs written for `torch.optim` rely on, beyond the arithmetic."""

import copy
import json
import os
import pickle
import subprocess
import sys
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest

import fastopt
from tests.support.optional import need
from tests.support.sampling import ROOT

torch = need("torch")
ours = fastopt.interop.torch


@pytest.fixture(autouse=True)
def without_compiling():
    with fastopt.use_backend("generic"):
        yield


def output_of(module, *arguments):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    process = subprocess.run(
        [sys.executable, "-m", f"tests.interop.{module}", *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not process.returncode, process.stderr
    return process.stdout


def test_pytorchs_own_configurations_pass_or_are_refused_by_name():
    need("expecttest")
    counts = json.loads(output_of("optim_db", "--quick"))
    assert [outcome for outcome in counts if outcome.startswith("FAILED")] == []
    assert counts["passed"] > 250


def test_two_processes_train_shards_as_one_trains_the_whole(tmp_path):
    output_of("sharded_training", tmp_path)


def with_gradient(values, dtype=torch.float32):
    param = torch.as_tensor(values, dtype=dtype).clone()
    param.grad = torch.ones_like(param)
    return param


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 1)
    return torch.nn.Sequential(*layers)


def train(model, optimizer):
    x = torch.linspace(-2, 2, 24).view(8, 3).sin()

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - x[:, :1]).square().mean()
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    optimizer.zero_grad()


CHECKPOINTED = {
    "YellowFin": lambda model: ours.YellowFin(model.parameters()),
    "bfloat16 moments": lambda model: ours.Lion(model.parameters(), moment_dtype=torch.bfloat16),
    "KBFGS": partial(ours.KBFGS, lr=0.1),
    "KBFGS(L)": partial(ours.KBFGS, lr=0.1, memory=5, input_memory=2),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flat", [False, True], ids=["nested", "flat"])
@pytest.mark.parametrize("make", CHECKPOINTED.values(), ids=CHECKPOINTED)
def test_a_distributed_checkpoint_resumes_with_the_same_bits(make, flat, tmp_path):
    dcp, convert = map(
        need, ["torch.distributed.checkpoint", "torch.distributed.checkpoint.state_dict"]
    )
    options = convert.StateDictOptions(flatten_optimizer_state_dict=flat)
    train(model := network(), optimizer := make(model))
    assert optimizer.state_dict().keys() == {"state", "param_groups"}
    saved = convert.get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save(saved, checkpoint_id=tmp_path)
    resumed = make(twin := copy.deepcopy(model))
    loaded = convert.get_optimizer_state_dict(twin, resumed, options=options)
    dcp.load(loaded, checkpoint_id=tmp_path)
    convert.set_optimizer_state_dict(twin, resumed, loaded, options=options)
    train(model, optimizer)
    train(twin, resumed)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "progress"),
    [
        ("YellowFin", lambda it: it.lr),
        ("KBFGS", lambda it: it.counts),
        ("LBFGS", lambda it: [state["n_iter"] for state in it.state.values()]),
    ],
)
def test_hooks_run_before_a_load_is_checked_and_after_it_is_whole(name, progress):
    make = CHECKPOINTED.get(name, lambda model: ours.LBFGS(model.parameters(), max_iter=2))
    train(model := network(), optimizer := make(model))
    resumed, seen = make(network()), []
    optimizer.register_state_dict_post_hook(lambda _, saved: {"text": pickle.dumps(saved)})
    resumed.register_load_state_dict_pre_hook(lambda _, saved: pickle.loads(saved["text"]))
    resumed.register_load_state_dict_post_hook(lambda it: seen.append(progress(it)))
    resumed.load_state_dict(optimizer.state_dict())
    assert seen == [progress(optimizer)]


def test_state_in_shared_memory_serves_several_optimizers():
    """They are sent as to other processes, but stay in this one."""
    first = ours.Adam([param := with_gradient([0.0])], lr=0.1)
    first.step()
    sent = ForkingPickler.dumps(first)  # Which moves every tensor to shared memory.
    second = pickle.loads(sent)
    second.param_groups[0]["params"][0].grad = param.grad
    for optimizer in (first, second) * 3:
        optimizer.step()
    assert (param.item(), first.state[param]["step"].item()) == (pytest.approx(-0.7), 7)


@pytest.mark.parametrize("count", [4, torch.tensor(4), torch.tensor([4.0]).double()], ids=repr)
def test_a_count_of_any_kind_is_taken_up(count):
    params = [with_gradient([0.0]) for _ in range(2)]
    optimizer = ours.Adagrad(params, lr=1.0, lr_decay=1.0)
    optimizer.step()
    optimizer.state[params[1]]["step"] = copy.deepcopy(count)
    optimizer.step()
    assert [optimizer.state[param]["step"].item() for param in params] == [2, 5]
    assert params[1].item() == pytest.approx(-1 - 0.5**0.5 / 5)


def test_a_count_that_parameters_share_is_advanced_for_each_as_in_pytorch():
    optimizer = ours.Adam(params := [with_gradient([0.0]) for _ in range(2)])
    optimizer.step()
    count = optimizer.state[params[0]]["step"] = optimizer.state[params[1]]["step"]
    optimizer.step()
    assert count.item() == 3


def test_a_count_that_moves_in_memory_is_followed():
    optimizer = ours.Adam([param := with_gradient([0.0])])
    optimizer.step()
    count = optimizer.state[param]["step"]
    count.data = count.data + 5
    optimizer.step()
    assert count.item() == 7


def test_a_count_goes_on_where_float32_would_stick():
    optimizer = ours.Adam([param := with_gradient([0.0])])
    optimizer.step()
    count = optimizer.state[param]["step"].fill_(2**24 - 2)
    for _ in range(5):
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert count.item() == optimizer.state[param]["step"].item() == 2**24 + 3


def test_adagrads_early_state_follows_the_model_and_can_be_shared():
    model, frozen = network(), torch.ones(2, dtype=torch.int8)
    optimizer = ours.Adagrad([*model.parameters(), frozen], initial_accumulator_value=3.0)
    optimizer.share_memory()
    assert optimizer.state[model[0].bias]["sum"].is_shared()
    model.double()
    model[0].bias.grad = torch.ones_like(model[0].bias)
    optimizer.step()
    torch.testing.assert_close(optimizer.state[model[0].bias]["sum"], torch.full([4], 4.0).double())


def test_a_parameter_without_a_gradient_may_be_offloaded():
    optimizer = ours.Adam(params := [with_gradient([0.0]), with_gradient([0.0])], lr=1.0)
    optimizer.step()
    params[1].grad = None
    params[1].untyped_storage().resize_(0)
    optimizer.step()
    assert params[0].item() == pytest.approx(-2)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("YellowFin", torch.float32), ("Adam", torch.bfloat16), ("Adagrad", torch.float16)],
)
def test_a_step_leaves_every_storage_resizable(name, dtype):
    buffer = torch.ones(9, dtype=dtype)
    params = [buffer[:4], buffer[4:8:2], buffer[9:]]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = getattr(ours, name)(params, skip_nonfinite=True)
    optimizer.step()
    kept = [tensor for state in optimizer.state.values() for tensor in state.values()]
    for tensor in [buffer, *(param.grad for param in params), *kept]:
        assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("SGD", {"momentum": 1.5, "dampening": 1.25}),
        ("SGD", {"momentum": 0.5, "dampening": -0.5, "nesterov": 0}),
        ("RMSprop", {"momentum": 1.5, "eps": 0, "centered": 1}),
        ("Adam", {"eps": 0, "amsgrad": 1}),
        ("Adagrad", {"eps": 0}),
    ],
)
def test_unusual_settings_give_pytorchs_results(name, keywords):
    params = [with_gradient([1.0, 2.0]) for _ in range(2)]
    for library, param in zip((torch.optim, ours), params, strict=True):
        param.grad[0] = 1e-12  # Which the usual eps would outweigh.
        optimizer = getattr(library, name)([param], lr=0.1, **keywords)
        for _ in range(3):
            optimizer.step()
    torch.testing.assert_close(*params)


@pytest.mark.parametrize("name", ["Adam", "YellowFin", "KBFGS"])
def test_a_schedule_may_end_just_below_zero(name):
    make = CHECKPOINTED.get(name, lambda model: ours.Adam(model.parameters()))
    optimizer = make(model := network())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, 0.0, total_iters=4)
    train(model, optimizer)
    for _ in range(4):
        scheduler.step()
    assert -1e-12 < optimizer.param_groups[0]["lr"] < 0
    before = copy.deepcopy(model.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer)
    torch.testing.assert_close(model.state_dict(), before)


def test_step_hooks_run_whenever_they_are_added_and_a_profile_names_the_step():
    hooks, seen = need("torch.optim.optimizer"), []
    optimizer = ours.SGD([with_gradient([0.0])])
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        hooks.register_optimizer_step_pre_hook,
        hooks.register_optimizer_step_post_hook,
    ):
        optimizer.step()
        with register(lambda stepped, *_: seen.append(stepped)):
            optimizer.step()
    assert seen == [optimizer] * 4
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]


def test_pytorchs_wrapper_always_runs_if_its_hooks_cannot_be_seen(monkeypatch):
    step_hooks = need("fastopt.interop.torch.step_hooks")
    assert step_hooks.watchers_show()
    monkeypatch.setattr(step_hooks, "_watchers", lambda _: ({},) * 5)
    monkeypatch.setattr(step_hooks, "watchers_show", step_hooks.watchers_show.__wrapped__)

    class Later(ours.SGD):
        def step(self):
            return "stepped"

    optimizer, seen = Later([torch.ones(1)]), []
    optimizer.register_step_post_hook(lambda *_: seen.append("hook"))
    assert (optimizer.step(), seen) == ("stepped", ["hook"])


def scaled_step(optimizer, scaler, param, gradient):
    param.grad = scaler.scale(torch.tensor(gradient)).to(param.dtype)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("fused", [None, False])
def test_a_grad_scaler_is_undone_before_clipping(fused):
    param, scaler = torch.zeros(2), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer = ours.SGD([param], lr=1.0, max_grad_norm=2.5, fused=fused)
    scaled_step(optimizer, scaler, param, [torch.inf, 1.0])
    scaled_step(optimizer, scaler, param, [3.0, 4.0])
    assert (param.tolist(), optimizer.last_step) == ([-1.5, -2], (True, 5))
    assert param.grad.tolist() == ([3, 4] if fused is False else [12, 16])


@pytest.mark.parametrize("where", ["hook", "subclass"])
def test_code_that_runs_inside_step_sees_unscaled_gradients(where):
    param, scaler = torch.zeros(2), torch.amp.GradScaler("cpu", init_scale=8.0)

    def clip(*_):
        torch.nn.utils.clip_grad_value_([param], 3.5)

    class Clipping(ours.SGD):
        def step(self):
            clip()
            super().step()

    optimizer = (Clipping if where == "subclass" else ours.SGD)([param], lr=1.0)
    if where == "hook":
        optimizer.register_step_pre_hook(clip)
    scaled_step(optimizer, scaler, param, [3.0, 4.0])
    assert param.tolist() == [-3, -3.5]


def test_a_refused_step_leaves_no_scale_behind():
    param, scaler = torch.zeros(1), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer = ours.SGD([param], lr=1.0)
    optimizer.param_groups[0]["lr"] = torch.nan
    with pytest.raises(ValueError, match="lr must be"):
        scaled_step(optimizer, scaler, param, [3.0])
    optimizer.param_groups[0]["lr"] = 1.0
    scaled_step(optimizer, scaler, param, [3.0])
    assert param.item() == -3


@pytest.mark.parametrize("route", ["dict", "file"])
@pytest.mark.parametrize(
    ("name", "dtype", "keywords", "stored"),
    [
        ("AdamW", torch.bfloat16, {}, torch.bfloat16),
        ("AdamW", torch.bfloat16, {"moment_dtype": torch.float32}, torch.float32),
        ("AdamW", torch.float32, {"moment_dtype": "bfloat16"}, torch.bfloat16),
        ("RMSprop", torch.float16, {}, torch.float32),
        ("SGD", torch.bfloat16, {"momentum": 0.5, "dampening": 0.5}, torch.bfloat16),
        ("SGD", torch.bfloat16, {}, None),
    ],
)
def test_16_bit_steps_are_the_array_optimizers_across_a_load(
    name, dtype, keywords, stored, route, tmp_path
):
    params, twins = ([with_gradient([1.0] * 99, dtype) for _ in range(2)] for _ in range(2))
    keywords = {"lr": 1e-3, "seed": 7, **keywords}
    optimizer, plain = (
        getattr(ours, name)(params, **keywords),
        getattr(fastopt, name)(twins, **keywords),
    )
    for step in range(6):
        if step == 3:
            saved, optimizer = optimizer.state_dict(), getattr(ours, name)(params)
            if route == "file":
                fastopt.save_state(tmp_path / "state", saved)
                saved = fastopt.load_state(tmp_path / "state")
            optimizer.load_state_dict(saved)
        optimizer.step()
        plain.step([twin.grad for twin in twins])
    torch.testing.assert_close(params, twins, rtol=0, atol=0)
    assert not params[0].equal(params[1])
    state = optimizer.state[params[0]]
    assert {state[key].dtype for key in state.keys() - {"step"}} == {stored} - {None}


def test_pytorchs_state_is_loaded_into_the_storage_that_was_asked_for():
    theirs = torch.optim.Adam([param := with_gradient([1.0])])
    theirs.step()
    saved = theirs.state_dict()
    saved["param_groups"][0]["capturable"] = True  # As `torch.compile` leaves it on a GPU.
    optimizer = ours.Adam([param], moment_dtype=torch.bfloat16)
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].dtype is torch.bfloat16


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad"])
def test_an_optimizer_that_the_first_release_pickled_goes_on(name):
    """It had taken two clipped steps down ½‖w‖²."""
    file = Path(__file__).parents[1] / "data" / "torch_optimizers_pickled_by_0.1.pt"
    resumed = torch.load(file, weights_only=False)[name]
    (found,), expected = resumed.param_groups[0]["params"], torch.tensor([1.0, -2, 3]).double()
    settings = {"lr": 0.1, "momentum": 0.9} if name == "SGD" else {"lr": 0.1}
    oracle = getattr(torch.optim, name)([expected], **settings)
    for _ in range(3):
        expected.grad = expected * 1.5 / expected.norm()
        oracle.step()
    resumed.add_param_group({"params": [torch.ones(1)]})
    for gradient in (found.detach() * torch.inf, found.detach().clone()):
        found.grad = gradient
        resumed.step()
    torch.testing.assert_close(found.detach(), expected, rtol=1e-6, atol=0)
