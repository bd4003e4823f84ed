"""Tell three spirals apart with a small network, using K-BFGS and nothing but NumPy.

    python examples/kbfgs_spirals.py [--epochs 60] [--memory 20]

It shows what `fastopt.KBFGS` asks of a hand-written backward pass: each layer's inputs h, its
pre-activations a, and delta, whose rows are the gradients of each example's own loss by a.
"""

import argparse
from functools import partial
from itertools import pairwise

import numpy as np

import fastopt

CLASSES = 3
WIDTHS = (2, 32, 32, CLASSES)
BATCH = 128  # The last batch of an epoch is smaller, which is fine.


def spirals(size, rng):
    labels, radius = rng.integers(CLASSES, size=size), rng.uniform(0.2, 2, size)
    angle = 2 * np.pi * labels / CLASSES + 2.5 * radius + rng.normal(0, 0.15, size)
    return radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)]), labels


def forward(layers, points):
    """Every layer's inputs and pre-activations. The last pre-activations are the logits."""
    inputs, pre_activations = [], []
    for weight, bias in layers:
        inputs.append(np.tanh(pre_activations[-1]) if inputs else points)
        pre_activations.append(inputs[-1] @ weight.T + bias)
    return inputs, pre_activations


def evaluate(layers, points, labels):
    """The mean cross-entropy, and (h, a, delta) for each layer."""
    inputs, pre_activations = forward(layers, points)
    logits, targets = pre_activations[-1], np.eye(CLASSES)[labels]
    log_chances = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    deltas = [np.exp(log_chances) - targets]  # Not divided by the size of the batch.
    for (weight, _), h in zip(layers[:0:-1], inputs[:0:-1], strict=True):
        deltas.insert(0, deltas[0] @ weight * (1 - h**2))
    loss = -np.sum(targets * log_chances) / len(points)
    return loss, list(zip(inputs, pre_activations, deltas, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--memory", type=int, help="keep so many pairs, which is K-BFGS(L)")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    points, labels = spirals(600, rng)
    layers = [
        (rng.normal(0, inputs**-0.5, (outputs, inputs)), np.zeros(outputs))
        for inputs, outputs in pairwise(WIDTHS)
    ]
    cuts = range(BATCH, len(points), BATCH)

    optimizer = fastopt.KBFGS(layers, lr=0.3, memory=options.memory)
    optimizer.warm_start(forward(layers, batch)[0] for batch in np.split(points, cuts))
    for epoch in range(1, options.epochs + 1):
        losses = [
            optimizer.step(partial(evaluate, layers, points[rows], labels[rows]))
            for rows in np.split(rng.permutation(len(points)), cuts)
        ]
        if epoch % 10 == 0:
            print(f"epoch {epoch:3}: loss {np.mean(losses):.4f}")

    for index, counts in enumerate(optimizer.counts):
        print(f"layer {index}: {counts}")
    new_points, new_labels = spirals(1000, rng)
    guesses = forward(layers, new_points)[1][-1].argmax(axis=1)
    print(f"accuracy on new points: {np.mean(guesses == new_labels):.1%}")


if __name__ == "__main__":
    main()
