"""Approximate inverse Hessians, and the dampings of the pairs that they learn from.

`DenseInverse` and `LimitedInverse` do the work, on arrays that are already checked. They serve the
public functions here, `minimize` and K-BFGS.
"""
