"""fastopt's minimisers as methods for `scipy.optimize.minimize`."""

from fastopt.interop.scipy.methods import bfgs, lbfgs

__all__ = ["bfgs", "lbfgs"]
