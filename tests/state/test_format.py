"""The manual's list of kinds and keys is what is saved today, and what the first release saved."""

import re

import numpy as np
import pytest

import fastopt
from fastopt import studies
from tests.support.optional import need
from tests.support.sampling import ROOT, noisy_parts

RULES = {
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adagrad": {},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "Lion": {},
    "YellowFin": {},
}
NEWER_KINDS = {"RMSprop", "Lion", "BFGS", "LBFGS", "studies.Tracker"}
MEMORIES = ({}, {"memory": 2, "input_memory": 2})


def numpy_states(folder):
    for name, settings in RULES.items():
        optimizer = getattr(fastopt, name)({"w": np.ones(2)}, **settings)
        optimizer.step({"w": np.ones(2)})
        yield optimizer.state_dict()
    for H in (fastopt.LBFGS(2), fastopt.BFGS(2)):
        H.update(np.ones(2), np.ones(2))
        yield H.state_dict()
    for method in ("bfgs", "lbfgs"):
        yield fastopt.minimize(
            lambda x: (x @ x, 2 * x), [1, 2], jac=True, method=method
        ).state_dict()
    for memories in MEMORIES:
        optimizer = fastopt.KBFGS([(np.ones((2, 2)), np.ones(2))], lr=0.1, **memories)
        optimizer.step(lambda: (1.0, [(np.eye(2), np.eye(2), np.eye(2))]))
        yield optimizer.state_dict()

    paths = [folder / name for name in "abcde"]
    fastopt.stochastic_adam(noisy_parts, [1, 2], 2, checkpoint=paths[0])
    estimators = {"noise": lambda x, rng, k: rng.normal(x, size=(k, 2))}
    options = {"reference": np.copy, "seed": 0, "batched": True}
    studies.measure(estimators, [1, 2], n_samples=20_001, checkpoint=paths[1], **options)
    studies.compare(estimators, [1, 2], 2, replicates=2, checkpoint=paths[2], **options)
    tree = {"w": np.ones(2)}
    estimators = dict.fromkeys("ab", lambda x, rng, k: {"w": rng.normal(x["w"], size=(k, 2))})
    options |= {"reference": "a"}
    studies.measure(estimators, tree, n_samples=1025, checkpoint=paths[3], **options)
    studies.compare(estimators, tree, 1, replicates=1, checkpoint=folder / "f", **options)
    studies.Tracker(estimators, n_samples=4, checkpoint=paths[4], **options).record(0, tree)
    yield from map(fastopt.load_state, [*paths, folder / "f"])


def torch_states():
    torch, interop = need("torch"), need("fastopt.interop.torch")
    model = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.PReLU())

    def closure():
        model.zero_grad()
        loss = model(torch.eye(2)).square().mean()
        loss.backward()
        return loss

    for name, settings in RULES.items():
        optimizer = getattr(interop, name)(model.parameters(), **settings)
        optimizer.step(closure)
        yield optimizer.state_dict()
    optimizer = interop.SGD(model.parameters(), momentum=0.9, moment_dtype="bfloat16")
    optimizer.step(closure)
    yield optimizer.state_dict()
    optimizer = interop.LBFGS(model.parameters())
    optimizer.step(closure)
    yield optimizer.state_dict()
    for memories in MEMORIES:
        optimizer = interop.KBFGS(model, lr=0.1, **memories)
        optimizer.step(closure)
        yield optimizer.state_dict()


def definitions(block):
    entries = re.findall(r"^([\w.]+): (.*(?:\n .*)*)", block, re.MULTILINE)
    return {name: re.findall(r"[{}]|[^\s{}]+", text) for name, text in entries}


BLOCKS = re.findall(r"```text\n(.*?)```", (ROOT / "docs" / "state.md").read_text(), re.DOTALL)
KINDS, RECORDS = map(definitions, BLOCKS)


def documented(words, without, parent=()):
    """Yield the path to each key, but for those at or below a key with this mark."""
    stack, path = [parent], parent
    for word in words:
        if word == "{":
            stack.append(path)
        elif word == "}":
            stack.pop()
        elif word.startswith("<"):
            yield from documented(RECORDS[word[1:-1]], without, stack[-1])
        else:
            path = (*stack[-1], word if word.startswith(without) else word.lstrip("+-"))
            if not any(key.startswith(without) for key in path):
                yield path


def saved(value, listed, parent=()):
    if isinstance(value, list):
        for item in value:
            yield from saved(item, listed, parent)
    elif isinstance(value, dict):
        for key, item in value.items():
            path = (*parent, "*" if (*parent, "*") in listed else key)
            yield path
            yield from saved(item, listed, path)


def kind_of(state):
    if "kind" in state:
        return state["kind"]
    group = state["param_groups"][0]
    marks = {"alpha": "RMSprop", "momentum": "SGD", "amsgrad": "Adam", "betas": "Lion"}
    marks |= {"history_size": "LBFGS", "tuner": "YellowFin", "damping": "KBFGS"}
    return "torch." + next((kind for key, kind in marks.items() if key in group), "Adagrad")


def compare(states, without):
    """By kind, the keys that these states hold and those that the manual lists."""
    listed = {kind: set(documented(words, without)) for kind, words in KINDS.items()}
    found = {}
    for state in states:
        found.setdefault(kind_of(state), set()).update(saved(state, listed[kind_of(state)]))
    return found, listed


@pytest.mark.filterwarnings("ignore::fastopt.studies.ReliabilityWarning")
@pytest.mark.parametrize("in_torch", [False, True], ids=["numpy", "torch"])
def test_every_kind_saves_just_the_listed_keys(in_torch, tmp_path):
    with fastopt.use_backend("generic"):
        found, listed = compare(torch_states() if in_torch else numpy_states(tmp_path), without="-")
    assert found.keys() == {kind for kind in KINDS if kind.startswith("torch.") == in_torch}
    assert [(kind, *path) for kind in found for path in found[kind] ^ listed[kind]] == []


def test_the_first_releases_files_hold_only_keys_that_are_listed_as_theirs():
    files = (ROOT / "tests" / "data" / "state").glob("*.npz")
    found, listed = compare(map(fastopt.load_state, files), without="+")
    assert {kind.removeprefix("torch.") for kind in KINDS.keys() - found.keys()} == NEWER_KINDS
    assert [(kind, *path) for kind in found for path in found[kind] - listed[kind]] == []
