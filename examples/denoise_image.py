"""Denoise an image by total variation: a fused lasso whose edges join neighbouring pixels.

python examples/denoise_image.py --output denoised.png
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.sparse import eye_array

from fastopt import primal_dual


def shapes(size):
    """A disc, a ring and two bars on a dark ground."""
    y, x = np.mgrid[:size, :size] / size
    image = np.full((size, size), 0.15)
    image[np.hypot(x - 0.33, y - 0.33) < 0.22] = 0.9
    image[abs(np.hypot(x - 0.68, y - 0.68) - 0.19) < 0.055] = 0.65
    image[(abs(x - 0.78) < 0.12) & (abs(y - 0.22) < 0.1)] = 0.45
    image[(abs(x - 0.2) < 0.07) & (abs(y - 0.78) < 0.15)] = 0.75
    return image


def grid_edges(height, width):
    """Each pixel's edges to the right and downwards."""
    pixels = np.arange(height * width).reshape(height, width)
    across = np.column_stack([pixels[:, :-1].ravel(), pixels[:, 1:].ravel()])
    down = np.column_stack([pixels[:-1].ravel(), pixels[1:].ravel()])
    return np.vstack([across, down])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--noise", type=float, default=0.2)
    parser.add_argument("--lam", type=float, default=0.25)
    parser.add_argument("--output", default="denoise_image.png")
    args = parser.parse_args()

    clean = shapes(args.size)
    noisy = clean + args.noise * np.random.default_rng(0).standard_normal(clean.shape)
    penalty = primal_dual.GraphFusedLasso(args.lam, grid_edges(*clean.shape))
    result = primal_dual.solve(eye_array(noisy.size), noisy.ravel(), penalty)
    if not result.success:
        raise SystemExit(result.message)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    images = {"Original": clean, "Noisy": noisy, "Denoised": result.x.reshape(clean.shape)}
    for axes, (name, image) in zip(figure.subplots(1, 3), images.items(), strict=True):
        error = np.sqrt(np.mean((image - clean) ** 2))
        caption = f"{len(np.unique(image))} grey levels, RMS error {error:.3f}"
        axes.imshow(image, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set(title=name, xlabel=caption, xticks=[], yticks=[])
        print(f"{name:9} {caption}")
    figure.savefig(args.output, dpi=100)


if __name__ == "__main__":
    main()
