"""Checks of a solution that use nothing of fastopt's but its results."""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
import scipy.special

from fastopt import primal_dual

PENALTIES = ["l1", "groups", "overlap", "latent", "chain", "graph"]


@dataclass
class Blocks:
    """A penalty at λ = 1 as a dense D, each block's rows and its weight, and how to build ours."""

    D: np.ndarray
    rows: list
    weights: np.ndarray
    make: object
    latent: bool = False

    def at(self, lam):
        return self.make(lam, self.weights)

    def norms(self, result):
        u = result.latent if self.latent else self.D @ result.x
        return np.array([np.linalg.norm(u[rows]) for rows in self.rows])


def random_blocks(kind, p, rng, free_share=0.0):
    eye = np.eye(p)
    if kind in ("chain", "graph"):
        edges, gamma = np.c_[np.arange(p - 1), np.arange(1, p)], 0.0
        if kind == "graph":
            edges, gamma = np.array([rng.permutation(p)[:2] for _ in range(2 * p)]), 0.5
        D = np.vstack([eye[edges[:, 0]] - eye[edges[:, 1]], *([gamma * eye] if gamma else [])])
        sizes = [1] * len(D)

        def make(lam, weights):
            return primal_dual.GraphFusedLasso(lam, edges, l1_weight=gamma, weights=weights)
    else:
        groups = np.array_split(np.arange(p), p if kind == "l1" else max(1, p // 3))
        if kind in ("overlap", "latent"):
            groups += [rng.permutation(p)[:4] for _ in range(p // 2)]
        D, sizes = eye[np.concatenate(groups)], list(map(len, groups))

        def make(lam, weights):
            if kind == "l1":
                return primal_dual.L1(lam, weights=weights)
            grouped = primal_dual.LatentGroupLasso if kind == "latent" else primal_dual.GroupLasso
            return grouped(lam, groups, weights=weights)

    weights = rng.uniform(0.5, 2, len(sizes)) * (rng.random(len(sizes)) >= free_share)
    rows = np.split(np.arange(len(D)), np.cumsum(sizes)[:-1])
    return Blocks(D, rows, weights, make, kind == "latent")


def assert_optimal(result, A, b, blocks, loss="quadratic", intercept=False):
    """The optimality conditions, which suffice for a convex problem, with the result's dual."""
    assert result.success, result.message
    centred = A - intercept * A.mean(axis=0)
    level = result.intercept + intercept * A.mean(axis=0) @ result.x
    z = centred @ result.x + level
    if intercept:  # Far means leave the intercept few digits, so find its best value again.
        for _ in range(3):
            slopes, curvatures = _derivatives(z, b, loss)
            z = z - slopes.sum() / curvatures.sum()
        doubt = 1e-14 * abs(A).max(axis=0) @ abs(result.x)
        assert abs(z - centred @ result.x - level).max() <= 1e-6 + doubt
    slopes, _ = _derivatives(z, b, loss)
    norms, radii, y = blocks.norms(result), result.lam * blocks.weights, result.dual
    cost = slopes @ slopes / 2 if loss == "quadratic" else np.logaddexp(0, -b * z).sum()
    np.testing.assert_allclose(result.fun, cost + radii @ norms, rtol=1e-8)
    assert result.zero_blocks.tolist() == np.flatnonzero(norms == 0).tolist()

    D, u = blocks.D, blocks.D @ result.x
    if blocks.latent:
        np.testing.assert_allclose(D.T @ result.latent, result.x, rtol=1e-12, atol=1e-300)
        centred, D, u = centred @ D.T, np.eye(len(D)), result.latent
    reach = abs(D).T @ np.repeat(radii, list(map(len, blocks.rows)))
    rounding = (
        1e-12 * abs(centred).T @ (abs(z) + abs(b) + abs(A - intercept * A.mean(0)) @ abs(result.x))
    )
    hardest = np.linalg.norm(centred, axis=0) * np.linalg.norm(slopes)
    bearable = np.where(reach > 0, 1e-5 * reach, 1e-8 * hardest) + rounding
    assert (abs(slopes @ centred + D.T @ y) <= bearable).all()
    for rows, norm, radius in zip(blocks.rows, norms, radii, strict=True):
        assert np.linalg.norm(y[rows]) <= radius * (1 + 1e-12)
        assert y[rows] @ u[rows] >= radius * norm * (1 - 1e-4) - 1e-9 * result.fun


def _derivatives(z, b, loss):
    if loss == "quadratic":
        return z - b, np.ones(len(b))
    wrong = scipy.special.expit(-b * z)
    return -b * wrong, wrong * (1 - wrong)


def total_variation(signal, lam):
    """The exact denoising of a chain, from an active-set solution of its dual."""
    differences = np.diff(np.eye(len(signal)), axis=0).T
    dual = scipy.optimize.lsq_linear(differences, signal, (-lam, lam), method="bvls", tol=1e-14)
    return signal - differences @ dual.x, dual.active_mask != 0
