"""Your own gradient estimators, written with PyTorch autograd, compared on real data.

The model is Bayesian logistic regression on the Wisconsin breast-cancer data (Wolberg, Street and
Mangasarian; 569 tumours, 30 features), which scikit-learn ships. The posterior is approximated by
a mean-field Gaussian q, whose means and log standard deviations are the two rows of x.

    python examples/torch_estimators.py
    fastopt study examples/torch_estimators.py:problem --steps 300 --lr 0.05 --replicates 4
"""

import argparse

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer
from torch.distributions import Normal
from torch.nn.functional import logsigmoid

from fastopt import studies

features, labels = load_breast_cancer(return_X_y=True)
features = np.column_stack([(features - features.mean(0)) / features.std(0), np.ones(len(labels))])
# With each row signed by its label, that label's probability is sigmoid(row · weights).
SIGNED_ROWS = torch.tensor(features * (2 * labels - 1)[:, None])
PRIOR = Normal(0.0, 1.0)
NODES, WEIGHTS = map(torch.tensor, np.polynomial.hermite_e.hermegauss(64))


def draw(x, rng):
    """q, and a differentiable sample of it. The noise comes from `rng`, so estimators share it."""
    mean, log_scale = x.requires_grad_()
    q = Normal(mean, log_scale.exp(), validate_args=False)
    return q, q.loc + q.scale * torch.from_numpy(rng.standard_normal(len(mean)))


def log_joint(weights):
    return logsigmoid(SIGNED_ROWS @ weights).sum() + PRIOR.log_prob(weights).sum()


def derivative(value, x):
    return torch.autograd.grad(value, x, retain_graph=True)[0]


def score(x, rng):
    """The score-function (REINFORCE) estimator."""
    q, weights = draw(x, rng)
    log_q = q.log_prob(weights.detach()).sum()
    return derivative((log_joint(weights) - log_q).detach() * log_q, x)


def reparam(x, rng):
    """The reparameterisation estimator, in two named parts whose variances are reported too."""
    q, weights = draw(x, rng)
    return {
        "model": derivative(log_joint(weights), x),
        "entropy": derivative(-q.log_prob(weights).sum(), x),
    }


def clipped(x, rng):
    """A tempting shortcut: clipping cuts the variance, and the bias test shows the price."""
    return sum(reparam(x, rng).values()).clamp(-5, 5)


def elbo(x):
    """The objective. Each margin is normal under q, so quadrature gives its expectation."""
    mean, scale = x[0], x[1].exp()
    spread = (SIGNED_ROWS.square() @ scale.square()).sqrt()
    margins = (SIGNED_ROWS @ mean)[:, None] + spread[:, None] * NODES
    likelihood = (logsigmoid(margins) @ WEIGHTS).sum() / WEIGHTS.sum()
    return likelihood - ((mean.square() + scale.square() - 1) / 2 - x[1]).sum()


def gradient(x):
    return derivative(elbo(x.requires_grad_()), x)


problem = {
    "x0": torch.tensor([[0.0], [-2.0]], dtype=torch.float64).repeat(1, features.shape[1]),
    "estimators": {"score": score, "reparam": reparam, "clipped": clipped},
    "gradient": gradient,
    "elbo": elbo,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--replicates", type=int, default=4)
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    study = studies.compare(
        problem["estimators"],
        problem["x0"],
        args.steps,
        drive="reparam",
        replicates=args.replicates,
        reference=gradient,
        objective=elbo,
        maximize=True,
        lr=0.05,
        n_samples=4,
        seed=0,
        workers=args.workers,
        label="Logistic regression on breast-cancer data",
    )
    print(study)


if __name__ == "__main__":
    main()
