"""PyTorch's own optimizer configurations, put through our classes with PyTorch's as the control.

`python -m tests.interop.optim_db` prints the counts, and `--quick` compiles nothing and samples
the checks. It needs a process of its own, since importing PyTorch's tests changes global settings.
"""

import copy
import io
import json
import pickle
import re
import sys
import warnings
from collections import Counter
from functools import partial

import torch

import fastopt

NAMES = ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop")
MAY_BE_REFUSED = "complex|sparse|differentiable=True|capturable=True|listed twice"
CHECKS = []
INFOS = {}  # By name, the entries of `optim_db`.


def check(function):
    """Given a way to make the optimizer, a check returns what both libraries must agree on."""
    CHECKS.append(function)
    return function


def weights(dtype=torch.float64):
    shapes = [(4, 3), (3,), (), (0, 2)]
    return [
        torch.nn.Parameter(torch.linspace(-1, 2, torch.Size(shape).numel()).view(shape).to(dtype))
        for shape in shapes
    ]


def parameters_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps=3):
    def closure():
        optimizer.zero_grad()
        loss = sum((param - 3).abs().square().sum() for param in parameters_of(optimizer))
        loss.backward()
        return loss

    losses = [optimizer.step(closure) for _ in range(steps)]
    return losses, parameters_of(optimizer), optimizer.state_dict()["state"]


def namesake(library, make):
    return partial(getattr(library, make.func.__name__), **make.keywords)


@check
def state_before_a_step(make):
    optimizer = make(weights())
    optimizer.step()
    (group,) = optimizer.state_dict()["param_groups"]
    expected = namesake(torch.optim, make)(weights()).defaults
    settings = [group[key] or 0.0 for key in expected]
    return optimizer.state_dict()["state"], settings


@check
def float64_steps(make):
    return train(make(weights()))


@check
def mixed_dtypes(make):
    return train(make(weights() + weights(torch.float32)))


@check
def bfloat16_steps(make):
    """Either library rounds, in its own way, so only the kind of the state is compared."""
    _, params, states = train(optimizer := make(weights(torch.bfloat16)))
    slots = [value for state in states.values() for key, value in state.items() if key != "step"]
    is_ours = type(optimizer).__module__.startswith("fastopt")
    moments = torch.float32 if is_ours and make.keywords.get("centered") else torch.bfloat16
    expected = [(t, torch.bfloat16) for t in params] + [(t, moments) for t in slots]
    return [(t.shape, t.dtype is dtype, t.isfinite().all()) for t, dtype in expected]


@check
def strided_parameters(make):
    """PyTorch's fused step ignores strides on the host, so it is no control here."""
    unfused = {"fused": False} if make.keywords.get("fused") else {}
    buffer = torch.linspace(0, 1, 24).double().view(4, 6)
    params = [torch.nn.Parameter(part) for part in (buffer[:2, ::2], buffer[2:].T)]
    return train(make(params, **unfused)), buffer


@check
def groups_with_their_own_settings(make):
    first, second, *rest = weights()
    optimizer = make([{"params": first, "lr": 0.3}, {"params": []}, {"params": rest}])
    train(optimizer)
    optimizer.add_param_group({"params": second, "weight_decay": 0.4})
    return train(optimizer)


@check
def gradients_that_come_and_go(make):
    optimizer = make(params := weights())
    for step in range(4):
        for index, param in enumerate(params):
            param.grad = None if (index + step) % 3 == 0 else torch.ones_like(param)
        optimizer.step()
    return params, optimizer.state_dict()["state"]


@check
def counts_advance_in_place(make):
    optimizer = make(weights())
    counts = [state.get("step") for state in train(optimizer)[2].values()]
    train(optimizer)
    return counts


@check
def a_tensor_lr_is_followed(make):
    optimizer = make(weights(), lr=(lr := torch.tensor([2.0**-6])))
    train(optimizer)
    lr.fill_(2.0**-4)
    return train(optimizer), optimizer.param_groups[0]["lr"] is lr


@check
def its_own_schedulers(make):
    results = []
    for builders in INFOS[make.func.__name__].scheduler_inputs:
        optimizer = make(weights(), **copy.deepcopy(make.keywords))
        schedulers = [build(optimizer) for build in builders]
        for _ in range(2):
            (loss,), *_ = train(optimizer, 1)
            for scheduler in schedulers:
                on_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
                scheduler.step(*[loss.item()] * on_plateau)
        results.append(train(optimizer, 1))
    return results


def resumed(save, load, edit=lambda saved: None):
    first = save(zip("abcd", weights(), strict=True))
    train(first)
    torch.save(first.state_dict(), file := io.BytesIO())
    edit(saved := torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second = load(copy.deepcopy(parameters_of(first)))
    second.load_state_dict(saved)
    return train(second), second.param_groups[0]["param_names"] == list("abcd")


@check
def loading_from_pytorch(make):
    return resumed(namesake(torch.optim, make), make)


@check
def loading_into_pytorch(make):
    return resumed(make, namesake(torch.optim, make))


@check
def loading_an_older_state_dict(make):
    def age(saved):
        for flag in INFOS[make.func.__name__].not_og_supported_flags:
            saved["param_groups"][0].pop(flag, None)
        for state in saved["state"].values():
            state.update({"step": int(state["step"])} if "step" in state else {})

    return resumed(namesake(torch.optim, make), make, age)


@check
def copies_go_on_alike(make):
    train(optimizer := make(weights()))
    return train(copy.deepcopy(optimizer)), train(pickle.loads(pickle.dumps(optimizer)))


@check
def hooks_wrap_the_whole_state(make):
    train(optimizer := make(weights()))
    seen = []
    wrapping = optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda it: seen.append(len(it.state)))
    optimizer.register_step_pre_hook(lambda *_: seen.append(-1))
    optimizer.register_step_post_hook(lambda *_: seen.append(-2))
    optimizer.load_state_dict(optimizer.state_dict())
    wrapping.remove()
    return train(optimizer), seen


@check
def under_a_grad_scaler(make):
    optimizer, scaler = make(params := weights(torch.float32)[:3]), torch.amp.GradScaler("cpu")
    for factor in (1, torch.inf, 2, 3):
        optimizer.zero_grad()
        scaler.scale(factor * sum(param.square().sum() for param in params)).backward()
        if factor == 3:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return params, optimizer.state_dict()["state"], scaler.get_scale()


@check
def complex_parameters(make):
    return train(make(weights(torch.complex128)))


@check
def sparse_gradients(make):
    param = weights()[0]
    param.grad = torch.ones_like(param).to_sparse()
    make([param]).step()
    return param


@check
def a_parameter_listed_twice(make):
    return train(make(weights()[:1] * 2))


def configurations(info):
    """All that PyTorch lists for any device, each with every implementation that it has."""
    listed = [
        it.kwargs for device in ("cpu", "cuda", "mps") for it in info.optim_inputs_func(device)
    ]
    for keywords in {repr(keywords): keywords for keywords in listed}.values():
        yield keywords
        yield from ({**keywords, flag: True} for flag in info.supported_impls)
        if keywords.get("capturable"):  # Which PyTorch refuses on the host. The rest may work.
            yield {**keywords, "capturable": False}


def outcome(check, name, keywords):
    def result(library):
        return check(partial(getattr(library, name), **copy.deepcopy(keywords)))

    try:
        expected = result(torch.optim)
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return "PyTorch refuses"
    try:
        # A float32 tensor among the settings makes PyTorch round its coefficients to float32.
        tolerance = {"rtol": 1e-5, "atol": 1e-6} if "tensor" in repr(keywords) else {}
        torch.testing.assert_close(result(fastopt.interop.torch), expected, **tolerance)
    except (TypeError, ValueError) as error:
        if cause := re.search(MAY_BE_REFUSED, str(error)):
            return f"refused: {cause[0]}"
        return f"FAILED {name} {keywords} {check.__name__}: {error!r}"
    except AssertionError as error:
        return f"FAILED {name} {keywords} {check.__name__}: {error}"
    return "passed"


def error_outcome(name, case):
    """A bad argument must raise what PyTorch's does. Some are bad only for PyTorch's kernels."""
    given = case.optimizer_error_input
    try:
        with warnings.catch_warnings(action="error"):
            params = weights() if given.params is None else given.params
            getattr(fastopt.interop.torch, name)(params, **given.kwargs)
    except case.error_type:
        return "passed"
    is_pytorchs_limit = re.search("as a Tensor is not supported|both Tensors", case.error_regex)
    return "accepted" if is_pytorchs_limit else f"FAILED {name} accepts {given.desc}"


def checks_for(keywords, quick, turn):
    """One refusal is enough. To be quick, the configurations take turns at most of the checks."""
    if keywords.get("capturable") or keywords.get("differentiable"):
        return [state_before_a_step]
    if not quick:
        return CHECKS
    if keywords.get("foreach") or keywords.get("fused"):  # These select nothing here.
        return [(loading_from_pytorch, loading_into_pytorch)[turn % 2]]
    return dict.fromkeys([float64_steps, *CHECKS[turn % 4 :: 4]])


def main(quick):
    from torch.testing._internal.common_optimizers import optim_db

    INFOS.update({it.optim_cls.__name__: it for it in optim_db if it.optim_cls.__name__ in NAMES})
    warnings.simplefilter("ignore")
    counts = Counter()
    for name, info in INFOS.items():
        turns = Counter()  # For each implementation.
        for keywords in configurations(info):
            kind = tuple(bool(keywords.get(flag)) for flag in ("capturable", *info.supported_impls))
            turns[kind] += 1
            counts["configurations"] += 1
            checks = checks_for(keywords, quick, turns[kind])
            counts.update(outcome(check, name, keywords) for check in checks)
        errors = info.optim_error_inputs_func("cpu", torch.float32)
        counts.update(error_outcome(name, case) for case in errors)
    print(json.dumps(counts, indent=1))


if __name__ == "__main__":
    is_quick = "--quick" in sys.argv
    with fastopt.use_backend("generic" if is_quick else "auto"):
        main(is_quick)
