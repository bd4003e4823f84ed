"""Train the LSTM language model with AdamW in float32, in PyTorch's bfloat16, and in fastopt's.

    python examples/lstm_bfloat16.py [--steps N] [--lr LR] [--seeds N]

Weights, gradients and moments are stored in the named dtype. The forward and backward passes widen
them to float32, since many CPUs multiply bfloat16 slowly, so the runs differ only in their storage
and their optimizer. A seed fixes the first weights, the batches and fastopt's rounding.
"""

import argparse
from statistics import mean

import torch
from lstm_language_model import BATCH, LanguageModel, default_text, split
from torch.func import functional_call

from fastopt.interop.torch import AdamW


def pytorch(params, lr, seed):
    return torch.optim.AdamW(params, lr=lr, fused=True)


def fastopt(params, lr, seed):
    return AdamW(params, lr=lr, seed=seed)


RUNS = {
    "PyTorch, float32": (torch.float32, pytorch),
    "PyTorch, bfloat16": (torch.bfloat16, pytorch),
    "fastopt, bfloat16": (torch.bfloat16, fastopt),
}


def loss_in_float32(model, windows):
    widened = {name: param.float() for name, param in model.named_parameters()}
    return functional_call(model, widened, windows)


def train(model, optimizer, training, steps, seed):
    batches = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        optimizer.zero_grad()
        windows = training[torch.randint(len(training), (BATCH,), generator=batches)]
        loss_in_float32(model, windows).backward()
        optimizer.step()


def kilobytes(tensors):
    return sum(tensor.nbytes for tensor in tensors) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--width", type=int, default=96, help="of the LSTM's state")
    options = parser.parse_args()
    if min(options.steps, options.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")

    training, held_out, alphabet = split(default_text())
    baseline = None
    for name, (dtype, make_optimizer) in RUNS.items():
        losses = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            model = LanguageModel(alphabet, options.width).to(dtype)
            optimizer = make_optimizer(model.parameters(), options.lr, seed)
            train(model, optimizer, training, options.steps, seed)
            losses.append(loss_in_float32(model, held_out).item())
        baseline = baseline or mean(losses)
        state = [tensor for own in optimizer.state.values() for tensor in own.values()]
        print(
            f"{name:18} held out {' '.join(f'{loss:.3f}' for loss in losses)}"
            f"  mean {mean(losses):.3f} ({mean(losses) / baseline - 1:+.1%})"
            f"  weights {kilobytes(model.parameters()):.0f} kB  optimizer {kilobytes(state):.0f} kB"
        )


if __name__ == "__main__":
    main()
