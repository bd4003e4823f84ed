"""Small networks for the K-BFGS tests, the authors' runs, and a plain K-BFGS to compare with."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np

DATA = Path(__file__).parents[1] / "data"
RUNS = {run["name"]: run for run in json.loads((DATA / "kbfgs.json").read_text())["runs"]}
SETTINGS = ("lr", "damping", "weight_decay", "memory", "full_batch")


def sigmoid(a):
    return (1 + np.tanh(a / 2)) / 2


ACTIVATIONS = {
    "linear": (lambda a: a, np.ones_like),
    "relu": (lambda a: np.maximum(a, 0), lambda a: 1.0 * (a > 0)),
    "sigmoid": (sigmoid, lambda a: sigmoid(a) * (1 - sigmoid(a))),
}


def assert_close(actual, expected, tolerance=1e-9):
    expected = np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max())


def frozen(tree):
    """A state or a list of arrays, from any library, in a form that `==` compares bit for bit."""
    if isinstance(tree, dict):
        return {key: frozen(value) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        return [frozen(value) for value in tree]
    if hasattr(tree, "__dlpack__"):
        tree = tree.detach().cpu().numpy() if hasattr(tree, "detach") else tree
        tree = tree.get() if hasattr(tree, "get") else tree
        return tree.dtype.name, tree.shape, tree.tobytes()
    return tree


def made_up_run(sizes=(4, 5, 3), batches=(6, 6, 3, 6, 1, 6), seed=0):
    """A problem in the form of the reference runs. Its batches have these sizes."""
    rng = np.random.default_rng(seed)
    return {
        "sizes": sizes,
        "activations": ["sigmoid"] * (len(sizes) - 2) + ["linear"],
        "loss": "mse",
        "X": rng.normal(size=(2 * max(batches), sizes[0])),
        "T": rng.normal(size=(2 * max(batches), sizes[-1])),
        "weights0": [rng.normal(size=(out, n + 1)) / n**0.5 for n, out in pairwise(sizes)],
        "steps": [{"batch": rng.permutation(2 * max(batches))[:size]} for size in batches],
    }


class Network:
    """A run's network. Its weights are on a back end, but its passes are float64 on the host.

    Args:
        form: "pair" keeps (W, b), "joined" keeps [W | b] and ends h in ones, "unbiased" has no b.
    """

    def __init__(self, run, backend=None, form="pair", dtype="float64"):
        self.run, self.form, self.dtype = run, form, dtype
        self.array = backend.array if backend else np.array
        self.host = backend.host if backend else np.array
        self.batches = [step["batch"] for step in run["steps"]]
        self.weights = [self._held(np.array(matrix)) for matrix in run["weights0"]]

    def _held(self, matrix):
        if self.form == "pair":
            return self.array(matrix[:, :-1], self.dtype), self.array(matrix[:, -1], self.dtype)
        return self.array(matrix if self.form == "joined" else matrix[:, :-1], self.dtype)

    def matrices(self):
        if self.form == "pair":
            return [np.column_stack([self.host(W), self.host(b)]) for W, b in self.weights]
        return [self.host(W) for W in self.weights]

    def passed(self, rows, matrices):
        """The loss, and each layer's (h, a, delta) with h as wide as its matrix."""
        x, target = np.array(self.run["X"])[rows], np.array(self.run["T"])[rows]
        hs, pre_activations, deltas = [], [], []
        for matrix, name in zip(matrices, self.run["activations"], strict=True):
            hs.append(x if self.form == "unbiased" else np.column_stack([x, np.ones(len(x))]))
            pre_activations.append(hs[-1] @ matrix.T)
            x = ACTIVATIONS[name][0](pre_activations[-1])
        if self.run["loss"] == "bce":
            loss, upstream = np.sum(np.logaddexp(0, x) - x * target), sigmoid(x) - target
        else:
            loss, upstream = np.sum((x - target) ** 2) / 2, x - target
        for index in reversed(range(len(matrices))):
            slope = ACTIVATIONS[self.run["activations"][index]][1](pre_activations[index])
            deltas.insert(0, upstream * slope)
            upstream = deltas[0] @ matrices[index][:, : self.run["sizes"][index]]
        return loss / len(x), list(zip(hs, pre_activations, deltas, strict=True))

    def evaluator(self, rows):
        def evaluate():
            loss, layers = self.passed(rows, self.matrices())
            if self.form == "pair":
                layers = [(h[:, :-1], a, delta) for h, a, delta in layers]
            return loss, [[self.array(part, self.dtype) for part in layer] for layer in layers]

        return evaluate

    def inputs(self, rows):
        return [layer[0] for layer in self.evaluator(rows)()[1]]

    def train(self, optimizer, steps=slice(None)):
        return [optimizer.step(self.evaluator(rows)) for rows in self.batches[steps]]


class PlainInverse:
    """BFGS in its textbook form, replayed from the start over all pairs or the newest few."""

    def __init__(self, start, memory):
        self.start, self.memory, self.pairs = start, memory, []

    def matrix(self):
        H = self.start
        for s, y in self.pairs[-(self.memory or 0) :]:
            V = np.eye(len(s)) - np.outer(s, y) / (s @ y)
            H = V @ H @ V.T + np.outer(s, s) / (s @ y)
        return H

    def offer(self, s, y, grad_norm):
        accepted = s @ y > 1e-4 * (s @ s) * grad_norm
        self.pairs += [(s, y)] * int(accepted)
        return accepted


def plain_kbfgs(network, *, lr, damping=0.3, weight_decay=1e-5, memory=None, input_memory=None):
    """The weights and counts after all of a network's batches, with the first as the warm start."""
    weights, root = [W.astype("float64") for W in network.matrices()], damping**0.5
    states = [{"M": 0, "s": 0, "y": 0, "counts": np.zeros(5, int)} for _ in weights]
    for rows in network.batches:
        before = network.passed(rows, weights)[1]
        for W, z, (h, _, delta) in zip(weights, states, before, strict=True):
            z["M"] = 0.9 * z["M"] + 0.1 * (delta.T @ h / len(h) + weight_decay * W)
            z["A"] = 0.9 * z["A"] + 0.1 * h.T @ h / len(h) if "A" in z else h.T @ h / len(h)
            identity = np.eye(h.shape[1])
            z["damped"] = z["A"] + root * identity
            start = identity if input_memory else np.linalg.inv(z["damped"])
            z.setdefault("H_a", PlainInverse(start, input_memory))
            z.setdefault("H_g", PlainInverse(np.eye(len(W)), memory))
            W -= lr * z["H_g"].matrix() @ z["M"] @ z["H_a"].matrix()
        for z, old, new in zip(states, before, network.passed(rows, weights)[1], strict=True):
            h, a, delta = (part.mean(axis=0) for part in old)
            s = z["s"] = 0.9 * z["s"] + 0.1 * (a - new[1].mean(axis=0))
            y = z["y"] = 0.9 * z["y"] + 0.1 * (delta - new[2].mean(axis=0))
            u = z["H_g"].matrix() @ y
            if powell := s @ y < 0.2 * (y @ u):
                s = u + 0.8 * (y @ u) / (y @ u - s @ y) * (s - u)
            if modified := s @ y < root * (s @ s):
                y = s + (1 - root) * (s @ s) / (s @ s - s @ y) * (y - s)
            output = z["H_g"].offer(s, y, np.linalg.norm(delta))
            s = z["H_a"].matrix() @ h
            inputs = z["H_a"].offer(s, z["damped"] @ s, 0 if input_memory else np.linalg.norm(h))
            z["counts"] += [1, not output, not inputs, powell, modified]
    return weights, [tuple(z["counts"]) for z in states]
