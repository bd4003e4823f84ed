"""Two processes that train a sharded model, and compare it with a whole one.

Run as `python -m tests.interop.sharded_training FOLDER`.
"""

import copy
import datetime
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

import fastopt
from fastopt.interop import torch as ours


def network():
    """The shards are uneven, and the last layer leaves one process with nothing."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)
    return torch.nn.Sequential(*layers).double()


def train(model, optimizer, steps, rows=slice(None)):
    for step in steps:
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)).double()[rows]
        optimizer.zero_grad()
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
    optimizer.zero_grad()


def sharded(mesh):
    return fully_shard(network(), mesh=mesh)


def gathered(model):
    return [param.full_tensor() for param in model.parameters()]


def state_of(model, optimizer):
    weights, state = get_state_dict(model, optimizer)
    return {"model_state_dict": weights, "optim_state_dict": state}


def fsdp_trains_and_resumes_as_one_process_does(make, mesh, folder):
    half = slice(dist.get_rank(), None, 2)
    whole, model, twin = network(), sharded(mesh), sharded(mesh)
    control, optimizer, resumed = (make(it.parameters()) for it in (whole, model, twin))
    train(whole, control, range(5))
    train(model, optimizer, range(3), half)
    dcp.save(state_of(model, optimizer), checkpoint_id=folder)
    dcp.load(saved := state_of(twin, resumed), checkpoint_id=folder)
    set_state_dict(twin, resumed, **saved)
    train(model, optimizer, range(3, 5), half)
    train(twin, resumed, range(3, 5), half)
    torch.testing.assert_close(gathered(model), list(whole.parameters()), rtol=0, atol=1e-12)
    torch.testing.assert_close(gathered(twin), gathered(model), rtol=0, atol=0)
    assert optimizer.last_step.grad_norm == pytest.approx(control.last_step.grad_norm, 1e-12)


def a_norm_counts_each_element_once(mesh):
    def spread(value, placement):
        return DTensor.from_local(torch.tensor([float(value)]), mesh, [placement])

    params = [spread(0, Shard(0)), spread(0, Replicate()), spread(0, Replicate()), torch.zeros(1)]
    grads = spread(1 + dist.get_rank(), Shard(0)), spread(2, Replicate()), spread(2, Partial())
    for param, grad in zip(params, [*grads, torch.tensor([12.0])], strict=True):
        param.grad = grad
    optimizer = ours.SGD(params, lr=1.0, max_grad_norm=6.5, skip_nonfinite=True)
    optimizer.step()
    assert optimizer.last_step == (True, pytest.approx(13))
    moved = [-1 / 2, -1, -1, -2]
    assert torch.cat([p.full_tensor() for p in params[:3]]).tolist() == pytest.approx(moved)

    before = copy.deepcopy(params[0].to_local())
    params[0].grad = spread(torch.nan if dist.get_rank() else 1, Shard(0))
    optimizer.step()
    assert not optimizer.last_step.applied and params[0].to_local() == before


def replicas_round_alike(mesh):
    param = DTensor.from_local(torch.ones(500).bfloat16(), mesh, [Replicate()])
    param.grad, optimizer = torch.ones_like(param), ours.Adam([param], lr=1e-3)
    for _ in range(10):
        optimizer.step()
    first, second = DTensor.from_local(param.to_local()[None], mesh, [Shard(0)]).full_tensor()
    assert first.equal(second) and first.float().mean().item() == pytest.approx(0.99, abs=2e-3)


def main(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    clipped = partial(ours.AdamW, lr=0.1, max_grad_norm=0.05)
    fsdp_trains_and_resumes_as_one_process_does(clipped, mesh, f"{folder}/adamw")
    with fastopt.use_backend("generic"):  # Each process would compile each further kernel.
        tuned = partial(ours.YellowFin, preset="classic", sparsity_debias=True)
        fsdp_trains_and_resumes_as_one_process_does(tuned, mesh, f"{folder}/yellowfin")
        guarded = partial(ours.Adagrad, skip_nonfinite=True)
        fsdp_trains_and_resumes_as_one_process_does(guarded, mesh, f"{folder}/adagrad")
        a_norm_counts_each_element_once(mesh)
        replicas_round_alike(mesh)
    with pytest.raises(ValueError, match="cannot train DTensor parameters"):
        ours.KBFGS(sharded(mesh), lr=0.1)
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forking spares the second process the imports, which take longer than the training.
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=2, start_method="fork")
