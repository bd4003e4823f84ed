"""Which gradient estimator should a VAE with discrete latents use?

The model encodes each of scikit-learn's handwritten digits (Alpaydin and Kaynak) as three
categorical variables of six classes. That makes 216 codes: few enough to sum over, which gives the
exact gradient to hold the estimators against. Each estimator draws four codes for each image.

    python examples/discrete_vae.py --plot discrete_vae.png
"""

import argparse
import itertools

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from fastopt import studies

VARIABLES, CLASSES, DRAWS, BATCH = 3, 6, 4, 32
TEMPERATURES = (0.1, 0.2, 0.35, 0.5, 0.75, 1.0, 2.0)
IMAGES = torch.tensor(load_digits().data > 7, dtype=torch.float32)
ALL_CODES = functional.one_hot(
    torch.tensor(list(itertools.product(range(CLASSES), repeat=VARIABLES)))
).float()


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, VARIABLES * CLASSES)
        )
        self.decoder = nn.Sequential(
            nn.Linear(VARIABLES * CLASSES, 48), nn.Tanh(), nn.Linear(48, 64)
        )
        self.images, self.temperature = IMAGES[:BATCH], 0.5

    def log_q(self):
        return self.encoder(self.images).unflatten(1, (VARIABLES, CLASSES)).log_softmax(-1)

    def reconstruction_error(self, codes):
        """−log p(image | code), for codes of shape (draws, images or 1, variables, classes)."""
        logits = self.decoder(codes.flatten(-2))
        return (functional.softplus(logits) - logits * self.images).sum(-1)


def divergence(log_q):
    """From the uniform prior, but for a constant. It is exact in every estimator."""
    return (log_q.exp() * log_q).sum((1, 2)).mean()


def exact(model):
    """The negative ELBO, summed over all the codes."""
    log_q = model.log_q()
    weights = torch.einsum("cvk,ivk->ci", ALL_CODES, log_q).exp()
    errors = model.reconstruction_error(ALL_CODES[:, None])
    return (weights * errors).sum(0).mean() + divergence(log_q)


def perturbed(log_q):
    """Log probabilities plus Gumbel noise. `from_torch` seeds it alike for every estimator."""
    return log_q - torch.empty(DRAWS, *log_q.shape).exponential_().log()


def draw_codes(log_q):
    return functional.one_hot(perturbed(log_q).argmax(-1), CLASSES).float()


def score_function_loss(model, leave_one_out):
    log_q = model.log_q()
    codes = draw_codes(log_q)
    errors = model.reconstruction_error(codes)
    signal = errors.detach()
    if leave_one_out:
        signal = signal - (signal.sum(0) - signal) / (DRAWS - 1)
    return (errors + signal * (codes * log_q).sum((2, 3))).mean() + divergence(log_q)


def reinforce(model, rng):
    """Williams (1992)."""
    return score_function_loss(model, leave_one_out=False)


def leave_one_out(model, rng):
    """REINFORCE with the other draws' mean as its baseline (Kool, van Hoof and Welling, 2019)."""
    return score_function_loss(model, leave_one_out=True)


def straight_through(model, rng):
    """A code goes forwards, and its probabilities' gradient backwards (Bengio et al., 2013)."""
    log_q = model.log_q()
    codes = draw_codes(log_q) + log_q.exp() - log_q.exp().detach()
    return model.reconstruction_error(codes).mean() + divergence(log_q)


def gumbel_softmax(model, rng):
    """Soft codes in place of hard ones (Jang, Gu and Poole; Maddison, Mnih and Teh; 2017)."""
    log_q = model.log_q()
    codes = (perturbed(log_q) / model.temperature).softmax(-1)
    return model.reconstruction_error(codes).mean() + divergence(log_q)


def trained_model(steps):
    torch.manual_seed(0)
    model = VAE()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(steps):
        model.images = IMAGES[torch.randint(len(IMAGES), (BATCH,))]
        optimizer.zero_grad()
        exact(model).backward()
        optimizer.step()
    model.images = IMAGES[:BATCH]  # On one batch, all the noise is the estimators' own.
    return model


def plot(study, by_temperature, path):
    from matplotlib.figure import Figure

    def reach(interval):
        return [[interval.value - interval.low], [interval.high - interval.value]]

    figure = Figure(figsize=(11, 4.2), dpi=110, layout="constrained")
    trade, layers = figure.subplots(1, 2)
    for name, found in study.items():
        variance, bias = found.mean_variance, found.relative_bias
        trade.errorbar(variance.value, bias.value, reach(bias), reach(variance), "o", label=name)
        values = [leaf.mean_variance.value for leaf in found.leaves.values()]
        layers.plot(list(found.leaves), values, "o-", alpha=0.8)
    variances, biases = (by_temperature.curves[key] for key in ("mean_variance", "relative_bias"))
    trade.plot(variances.value, biases.value, ".-", color="C3")
    for temperature, *place in zip(biases.steps, variances.value, biases.value, strict=True):
        trade.annotate(f"τ = {temperature:g}", place, (5, 4), textcoords="offset points")
    trade.set(xscale="log", xlabel="mean variance", ylabel="relative bias")
    trade.set_title("Bias against variance")
    trade.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    trade.legend(frameon=False)
    layers.set(yscale="log", ylabel="mean variance", title="Variance by layer")
    layers.set_xticks(layers.get_xticks(), list(found.leaves), rotation=30, ha="right")
    for panel in figure.axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=400, help="of training, before the study")
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    model = trained_model(args.steps)
    losses = {
        "reinforce": reinforce,
        "leave-one-out": leave_one_out,
        "straight-through": straight_through,
        "gumbel-softmax": gumbel_softmax,
    }
    problem = studies.from_torch(model, losses, exact=exact)
    options = {"n_samples": args.samples, "reference": problem.gradient, "seed": 0}
    study = studies.measure(problem.estimators, problem.x0, label="Discrete VAE", **options)
    print(study)

    tracker = studies.Tracker({"gumbel-softmax": problem.estimators["gumbel-softmax"]}, **options)
    print("\ntemperature   mean variance   relative bias")
    for temperature in TEMPERATURES:
        model.temperature = temperature
        found = tracker.record(temperature, problem.x0)["gumbel-softmax"]
        variance, bias = found.mean_variance.value, found.relative_bias.value
        print(f"{temperature:<14g}{variance:<16.3g}{bias:.1%}")
    if args.plot:
        plot(study, tracker.result()["gumbel-softmax"], args.plot)


if __name__ == "__main__":
    main()
