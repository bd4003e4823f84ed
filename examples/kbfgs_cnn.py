"""Train a small convolutional network on scikit-learn's digits, with K-BFGS and with Adam.

K-BFGS steps the linear layers, and its built-in Adam the convolutions and the batch norm.
"""

import argparse
from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import nn

from fastopt.interop.torch import KBFGS, Adam

ADAM_LR, KBFGS_LR, BATCH = 0.01, 1.0, 128

OPTIMIZERS = {
    "K-BFGS": lambda model: KBFGS(model, lr=KBFGS_LR, adam_lr=ADAM_LR),
    "K-BFGS, linear layers alone": lambda model: KBFGS(model, lr=KBFGS_LR, adam_lr=0.0),
    "Adam": lambda model: Adam(model.parameters(), lr=ADAM_LR),
    "Adam, three times the rate": lambda model: Adam(model.parameters(), lr=3 * ADAM_LR),
}


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(64, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )


def backward(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    model.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    return loss


def final_losses(epochs: int, seed: int = 0) -> dict[str, float]:
    """Each optimizer's loss on the training set, from the same weights and batches."""
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16).float().view(-1, 1, 8, 8), torch.tensor(digits)
    losses = {}
    for name, make in OPTIMIZERS.items():
        torch.manual_seed(seed)
        model = network()
        optimizer = make(model)
        for _ in range(epochs):
            for rows in torch.randperm(len(labels))[: len(labels) // BATCH * BATCH].split(BATCH):
                optimizer.step(partial(backward, model, images[rows], labels[rows]))
        losses[name] = backward(model, images, labels).item()
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    runs = [final_losses(arguments.epochs, seed) for seed in range(arguments.seeds)]
    for name in OPTIMIZERS:
        print(f"{name:28}", *(f"{losses[name]:.4f}" for losses in runs))


if __name__ == "__main__":
    main()
