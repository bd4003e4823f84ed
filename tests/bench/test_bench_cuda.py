import sys
from types import SimpleNamespace

from fastopt_bench import cli, machine, memory, results
from tests.bench import card
from tests.support.backends import only
from tests.support.optional import need


@only("cuda-forwards", "cuda-card")
def test_the_command_runs_on_a_cuda_card(backend, monkeypatch, tmp_path):
    emulated = backend.variant != "cuda-card"
    if emulated:
        card.equip(backend.xp, monkeypatch)
    monkeypatch.setattr(machine, "level_the_field", lambda threads: None)
    path = tmp_path / "run.json"
    command = ["sgd_step", "--device", "cuda", "--tiny", "--json", str(path)]
    assert cli.main(command) == 0
    saved = results.load([path])
    (case,) = saved.cases
    assert saved.conditions[0].hardware["card"]
    assert {"fastopt", "generic", "limit"} <= case.figures.keys()
    assert case.figures["fastopt"]["error"] < 1e-6
    if emulated:  # Its events count launches: one fused kernel, one copy, several unfused ones.
        launch = card.MILLISECONDS_A_LAUNCH / 1000
        assert case.figures["fastopt"]["seconds"] == case.figures["limit"]["seconds"] == launch
        assert case.figures["generic"]["seconds"] > 3 * launch


@only("cuda-generic")
def test_cuda_memory_is_the_growth_of_the_emptied_pool(backend, monkeypatch):
    held = {"in use": 100, "free": 50}
    pool = SimpleNamespace(
        free_all_blocks=lambda: held.update(free=0), total_bytes=lambda: sum(held.values())
    )
    monkeypatch.setattr(backend.xp, "get_default_memory_pool", lambda: pool, raising=False)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    with memory.watch("cuda") as peak:
        held["free"] += 30
    assert peak.extra_bytes == 30


def test_what_the_cuda_stand_in_gains_exists_in_cupy():
    cupy = need("cupy")
    assert set(card.IN_CUPY) <= set(dir(cupy))
    assert set(card.IN_CUPY_CUDA) <= set(dir(cupy.cuda))
    assert set(vars(card.POOL)) <= set(dir(cupy.cuda.MemoryPool))
    assert {"record", "synchronize"} <= set(dir(cupy.cuda.Event))
