import copy
import io
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import fastopt
from fastopt_kernels.generic import first_order as generic
from tests.first_order.rules import CLASS_NAMES, RULE_NAMES, every_setting, pytorch_class
from tests.support.interrupts import interrupted
from tests.support.optional import need

torch = need("torch")
ours = fastopt.interop.torch
theirs = SimpleNamespace(**{name: pytorch_class(name) for name in RULE_NAMES})
every_class = pytest.mark.parametrize("name", CLASS_NAMES)
SAVED = Path(__file__).parents[1] / "data/state"


def network():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 2), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(12, 2)
    ).double()
    for index, param in enumerate(model.parameters()):
        param.data = waves(param.shape, index) / 2
    return model


def waves(shape, phase):
    return torch.arange(torch.Size(shape).numel()).double().add(phase).square().sin().view(shape)


def train(model, optimizer, steps, scheduler=None):
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            loss = (model(waves((5, 2, 3, 3), step)) - 1).square().mean()
            loss.backward()
            if step in (0, 3):
                model[0].bias.grad = None
            return loss

        with torch.no_grad():
            assert optimizer.step(closure).requires_grad
        if scheduler:
            scheduler.step()


def assert_same(model, other, tolerance=1e-12):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


@every_setting
def test_groups_schedulers_and_closures_give_pytorchs_results(setting):
    models = network(), network()
    for library, model in zip((ours, theirs), models, strict=True):
        groups = [{"params": model[0].parameters(), "lr": 0.03, "weight_decay": 0.01}]
        optimizer = getattr(library, setting.name)(groups, **setting.keywords)
        assert isinstance(optimizer, torch.optim.Optimizer)
        train(model, optimizer, range(2))
        optimizer.add_param_group({"params": model[3].parameters()})
        cycle = "betas" in optimizer.defaults or "momentum" in setting.keywords
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9, cycle_momentum=cycle)
        train(model, optimizer, range(2, 7), scheduler)
    assert_same(*models)


@every_setting
@pytest.mark.parametrize("libraries", [(ours, theirs), (theirs, ours)], ids=["to", "from"])
def test_state_dicts_load_to_and_from_pytorchs(setting, libraries):
    model = network()
    optimizer = getattr(libraries[0], setting.name)(model.parameters(), **setting.keywords)
    train(model, optimizer, range(3))
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    twin = copy.deepcopy(model)
    resumed = getattr(libraries[1], setting.name)(twin.parameters())
    resumed.load_state_dict(torch.load(file))
    train(model, optimizer, range(3, 6))
    train(twin, resumed, range(3, 6))
    assert_same(model, twin)


def started(name):
    model = network()
    optimizer = getattr(ours, name)(
        model.parameters(), **({"momentum": 0.9} if name == "SGD" else {})
    )
    train(model, optimizer, range(3))
    return model, optimizer


@pytest.mark.parametrize(
    ("name", "route"),
    [
        *itertools.product(CLASS_NAMES, ["dict", "file", "deepcopy"]),
        *itertools.product(["SGD", "Adam", "AdamW", "Adagrad", "YellowFin"], ["format 1"]),
    ],
)
def test_resuming_gives_the_same_bits(name, route, tmp_path):
    model, optimizer = started(name)
    twin, resumed = copy.deepcopy((model, optimizer))
    if route != "deepcopy":
        state = optimizer.state_dict()
        if route == "file":
            fastopt.save_state(tmp_path / "state", state)
            state = fastopt.load_state(tmp_path / "state")
        if route == "format 1":
            state = fastopt.load_state(SAVED / f"torch-{name.lower()}-format1.npz")
        resumed = getattr(ours, name)(twin.parameters())
        resumed.load_state_dict(state)
    train(model, optimizer, range(3, 6))
    train(twin, resumed, range(3, 6))
    assert_same(model, twin, 1e-12 if route == "format 1" else 0)


@pytest.mark.parametrize(("name", "options"), [("Adam", {"amsgrad": True}), ("Adagrad", {})])
@pytest.mark.parametrize("library", [ours, torch.optim], ids=["ours", "pytorch"])
def test_an_outgrown_sum_is_resumed_as_if_by_the_library_that_saved_it(name, options, library):
    param, twin = torch.ones(2), torch.ones(2)
    param.grad = twin.grad = torch.tensor([1e21, 1.0])
    optimizer = getattr(ours, name)([param], **options)
    undisturbed = getattr(library, name)([twin], **options)
    optimizer.step()
    undisturbed.step()
    param.copy_(twin)
    resumed = getattr(library, name)([param])
    resumed.load_state_dict(optimizer.state_dict())
    resumed.step()
    undisturbed.step()
    torch.testing.assert_close(param, twin, rtol=0, atol=0 if library is ours else 1e-7)
    for key, expected in undisturbed.state[twin].items():
        torch.testing.assert_close(resumed.state[param][key], expected, rtol=1e-6, atol=0)


def test_a_parameter_dict_is_stepped_by_key():
    params = torch.nn.ParameterDict({"w": torch.ones(1)})
    fastopt.SGD(params, lr=0.25).step({"w": [1.0]})
    assert params["w"].item() == 0.75


def test_channels_last_weights_stay_on_the_fused_path(monkeypatch):
    model, optimizer = started("AdamW")
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
    resumed = ours.AdamW(twin.parameters())
    resumed.load_state_dict(optimizer.state_dict())
    train(model, optimizer, range(3, 5))
    monkeypatch.delattr(generic, "step_many")
    train(twin, resumed, range(3, 5))
    train(twin, ours.Adam(twin.parameters()), range(2))
    train(model, ours.Adam(model.parameters()), range(2))
    assert not twin[0].weight.is_contiguous()
    assert_same(model, twin)


def test_moved_parameters_and_replaced_moments_are_followed():
    models = network(), network()
    for library, model in zip((ours, torch.optim), models, strict=True):
        optimizer = library.Adam(model.parameters(), lr=0.1)
        train(model, optimizer, range(2))
        model.to(memory_format=torch.channels_last)
        train(model, optimizer, [2])
        optimizer.state[model[3].weight]["exp_avg"] = torch.ones_like(model[3].weight)
        train(model, optimizer, [3])
        optimizer.state.clear()
        train(model, optimizer, [4])
    assert_same(*models)


def test_yellowfin_is_the_array_optimizer_with_a_scheduled_factor():
    model, twin = network(), network()
    optimizer = ours.YellowFin(model.parameters(), preset="classic")
    train(model, optimizer, range(6), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))

    plain = fastopt.YellowFin(twin.parameters(), preset="classic", lr_factor=lambda t: 2 * 0.5**t)
    gradients_only = torch.optim.SGD(twin.parameters(), lr=0)
    for step in range(6):
        train(twin, gradients_only, [step])
        plain.step([param.grad for param in twin.parameters()])
    assert_same(model, twin)
    assert (optimizer.lr, optimizer.h_max) == pytest.approx((plain.lr, plain.h_max), rel=1e-12)


def test_a_step_may_sit_inside_a_compiled_function():
    (model, optimizer), (twin, compiled) = started("AdamW"), started("AdamW")
    optimizer.step()
    torch.compile(lambda: compiled.step(), backend="eager")()
    assert_same(model, twin, 0)
    assert compiled.last_step.applied


def test_clipping_spans_the_groups_and_leaves_the_gradients_alone():
    a, b = torch.zeros(1), torch.zeros(1)
    a.grad, b.grad = torch.tensor([3.0]), torch.tensor([4.0])
    optimizer = ours.SGD([{"params": [a]}, {"params": [b], "lr": 2}], lr=1, max_grad_norm=2.5)
    optimizer.step()
    assert (a.item(), b.item(), b.grad.item(), optimizer.last_step) == (-1.5, -4, 4, (True, 5))


@every_class
def test_a_skipped_step_makes_no_state_and_bumps_no_version(name):
    param = torch.ones(2)
    optimizer = getattr(ours, name)([param], skip_nonfinite=True)
    before, param.grad = repr(optimizer.state), torch.tensor([1.0, torch.inf])
    optimizer.step()
    assert (optimizer.last_step.applied, repr(optimizer.state), param._version) == (
        False,
        before,
        0,
    )
    param.grad = torch.ones(2)
    optimizer.step()
    assert (optimizer.last_step.applied, param._version) == (True, 1)


@pytest.mark.parametrize(
    ("name", "fault"),
    [*itertools.product(CLASS_NAMES, ["sparse", "complex64"]), ("YellowFin", "bfloat16")],
)
def test_what_cannot_be_stepped_is_refused_by_name(name, fault):
    good, bad = torch.ones(2), torch.ones(2, dtype=getattr(torch, fault.replace("sparse", "float")))
    optimizer = getattr(ours, name)([("good", good), ("bad", bad)])
    good.grad = torch.ones(2)
    optimizer.step()
    before = repr((good, optimizer.state))
    bad.grad = torch.ones(2).to_sparse() if fault == "sparse" else torch.ones_like(bad)
    with pytest.raises(TypeError, match=f"parameter 'bad' .*{fault}"):
        optimizer.step()
    assert repr((good, optimizer.state)) == before


def test_bad_settings_are_refused_wherever_they_come_from():
    model, optimizer = started("Adam")
    with pytest.raises(ValueError, match="lr must be"):
        optimizer.add_param_group({"params": [torch.ones(1)], "lr": -1})
    with pytest.raises(ValueError, match="max_grad_norm covers all groups"):
        optimizer.add_param_group({"params": [torch.ones(1)], "max_grad_norm": 1})
    with pytest.raises(ValueError, match="beta cannot be set for a group"):
        ours.YellowFin([{"params": [torch.ones(1)], "beta": 0.5}])
    with pytest.raises(ValueError, match="a group sets weight_decay"):
        ours.YellowFin([{"params": [torch.ones(1)], "weight_decay": 0.01}])
    optimizer.param_groups[0]["betas"] = (0.9, 1.0)
    with pytest.raises(ValueError, match="betas"):
        train(model, optimizer, [3])


def test_a_state_dict_that_does_not_fit_changes_nothing():
    _, optimizer = started("Adam")
    before = copy.deepcopy(optimizer.state_dict())
    misshapen = copy.deepcopy(before)
    misshapen["state"][3]["exp_avg"] = torch.ones(1)
    misshapen["param_groups"][0]["lr"] = 5.0
    with pytest.raises(
        ValueError, match=r"exp_avg of parameter 3 of group 0 must have shape \(2,\)"
    ):
        optimizer.load_state_dict(misshapen)
    misshapen["state"][3] = before["state"][3]
    del misshapen["state"][0]["step"]
    with pytest.raises(ValueError, match="parameter 0 of group 0 has no step count"):
        optimizer.load_state_dict(misshapen)
    with pytest.raises(ValueError, match="not those of Adam"):
        optimizer.load_state_dict(started("SGD")[1].state_dict())
    assert repr(optimizer.state_dict()) == repr(before)


@pytest.mark.parametrize("name", RULE_NAMES)
def test_the_defaults_are_pytorchs(name):
    defaults, expected = (getattr(lib, name)([torch.ones(1)]).defaults for lib in (ours, theirs))
    assert {key: defaults[key] for key in expected} == expected


def stepped_once(name="Adam"):
    param = torch.nn.Parameter(torch.ones(100))
    param.grad = torch.ones(100)
    optimizer = getattr(ours, name)([param])
    optimizer.step()
    return param, optimizer


@every_class
def test_storage_can_be_freed_and_restored_between_steps(name):
    (param, optimizer), (twin, undisturbed) = stepped_once(name), stepped_once(name)
    values = param.detach().clone()
    param.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="parameter 0 of group 0 has had its storage freed"):
        optimizer.step()
    param.untyped_storage().resize_(400)
    param.data.copy_(values)
    optimizer.step()
    undisturbed.step()
    assert torch.equal(param, twin)


@pytest.mark.parametrize("size", [0, 396])
@pytest.mark.parametrize("what", ["gradient", "exp_avg"])
def test_a_freed_or_shortened_storage_is_never_read(what, size):
    param, optimizer = stepped_once()
    before = param.detach().clone()
    tensor = param.grad if what == "gradient" else optimizer.state[param][what]
    tensor.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match=f"the {what} of parameter 0 .* freed or cut short"):
        optimizer.step()
    assert torch.equal(param, before)


def test_a_moment_that_was_cut_short_is_refused():
    param, optimizer = stepped_once()
    moment = optimizer.state[param]["exp_avg"]
    moment.data = moment.data[:10]
    with pytest.raises(ValueError, match=r"the exp_avg of parameter 0 .* has shape \(10,\)"):
        optimizer.step()


@pytest.mark.parametrize("name", ["Adam", "YellowFin"])
def test_ctrl_c_leaves_a_step_whole_or_not_taken(name):
    def seen(param, optimizer):
        return repr((param.tolist(), optimizer.state_dict()))

    pair = stepped_once(name)
    whole = [seen(*pair)]
    pair[1].step()
    whole.append(seen(*pair))
    outcomes = set()
    for moment in itertools.count(0, 13):
        pair = stepped_once(name)
        if not interrupted(pair[1].step, moment):
            break
        outcomes.add(whole.index(seen(*pair)))
    assert outcomes == {0, 1}


def test_threads_that_share_an_optimizer_lose_no_step():
    param = torch.zeros(50_000)
    param.grad = torch.ones_like(param)
    optimizer = ours.SGD([param], lr=1.0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: optimizer.step(), range(400)))
    assert param.unique().tolist() == [-400]


def test_a_start_beyond_float32_is_refused_by_name():
    param = torch.ones(1)
    param.grad = torch.ones(1)
    with pytest.raises(ValueError, match=r"initial_accumulator_value is 1e\+39"):
        ours.Adagrad([param], initial_accumulator_value=1e39).step()
