"""Train a character-level LSTM language model with four optimizers, and plot their losses.

    python examples/lstm_language_model.py [--text FILE] [--steps N] [--plot lstm.png]

SGD, momentum and Adam clip the gradient's norm, and each has a learning rate to choose. YellowFin
gets no settings at all. Every run starts from the same weights and sees the same batches. The
default text is the language reference that Python ships for `help()`; its last tenth is held out.
The default learning rates gave the lowest held-out loss there, on a grid with a ratio of about 3.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch import nn

from fastopt.interop.torch import SGD, Adam, YellowFin

BATCH, CONTEXT = 32, 32
MAX_GRAD_NORM = 1.0
POINTS = 25  # On each curve.
MOST_HELD_OUT_WINDOWS = 256


class LanguageModel(nn.Module):
    def __init__(self, alphabet, width):
        super().__init__()
        self.embedding = nn.Embedding(alphabet, 32)
        self.lstm = nn.LSTM(32, width, batch_first=True)
        self.head = nn.Linear(width, alphabet)

    def forward(self, windows):
        """The mean loss, in nats, of predicting each character from those before it."""
        hidden, _ = self.lstm(self.embedding(windows[:, :-1]))
        return nn.functional.cross_entropy(
            self.head(hidden).flatten(0, 1), windows[:, 1:].flatten()
        )


def default_text():
    """Python's help topics. Many repeat each other, which would leak into the held-out part."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs))


def split(text):
    """Windows of character numbers for training and for testing, and the alphabet's size."""
    numbers = {character: index for index, character in enumerate(sorted(set(text)))}
    encoded = torch.tensor([numbers[character] for character in text])
    cut = len(encoded) * 9 // 10
    training = encoded[:cut].unfold(0, CONTEXT + 1, 1)
    held_out = encoded[cut:].unfold(0, CONTEXT + 1, CONTEXT)
    return training, held_out[:: -(-len(held_out) // MOST_HELD_OUT_WINDOWS)], len(numbers)


def train(model, optimizer, training, held_out, steps):
    """Rows of (step, mean training loss since the last row, held-out loss)."""
    batches = torch.Generator().manual_seed(0)
    rows, losses = [], []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = model(training[torch.randint(len(training), (BATCH,), generator=batches)])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % max(1, steps // POINTS) == 0 or step == steps:
            with torch.no_grad():
                rows.append((step, sum(losses) / len(losses), model(held_out).item()))
            losses.clear()
    return rows


def plot(curves, path):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for name, rows in curves.items():
        steps, training, held_out = zip(*rows, strict=True)
        left.plot(steps, training)
        right.plot(steps, held_out, label=name)
    left.set(title="Training", xlabel="step", ylabel="loss (nats a character)")
    right.set(title="Held out", xlabel="step")
    right.legend()
    for axes in (left, right):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--width", type=int, default=96, help="of the LSTM's state")
    parser.add_argument("--sgd-lr", type=float, default=10.0)
    parser.add_argument("--momentum-lr", type=float, default=1.0)
    parser.add_argument("--adam-lr", type=float, default=0.01)
    parser.add_argument("--plot", type=Path, default="lstm.png")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text = options.text.read_text(encoding="utf-8") if options.text else default_text()
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    if len(text) < (needed := 10 * (CONTEXT + 1)):
        parser.error(f"the text has {len(text)} characters; it must have at least {needed}")

    clipped = {"max_grad_norm": MAX_GRAD_NORM}
    optimizers = {
        f"SGD, lr {options.sgd_lr:g}": lambda params: SGD(params, lr=options.sgd_lr, **clipped),
        f"momentum 0.9, lr {options.momentum_lr:g}": lambda params: SGD(
            params, lr=options.momentum_lr, momentum=0.9, **clipped
        ),
        f"Adam, lr {options.adam_lr:g}": lambda params: Adam(params, lr=options.adam_lr, **clipped),
        "YellowFin, untuned": YellowFin,
    }
    training, held_out, alphabet = split(text)
    print(f"{len(text):,} characters of {alphabet} kinds; {options.steps} steps")
    curves = {}
    for name, make_optimizer in optimizers.items():
        torch.manual_seed(0)
        model, begun = LanguageModel(alphabet, options.width), time.perf_counter()
        optimizer = make_optimizer(model.parameters())
        curves[name] = train(model, optimizer, training, held_out, options.steps)
        _, training_loss, held_out_loss = curves[name][-1]
        print(
            f"{name:24} training {training_loss:.3f}  held out {held_out_loss:.3f}"
            f"  ({time.perf_counter() - begun:.0f} s)"
        )
    plot(curves, options.plot)
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
