"""Approximate inverse Hessians, and the dampings of the pairs that they learn from.

`DenseInverse`, `PackedInverse` and `LimitedInverse` do the work, on arrays that are already
checked. They serve the public names here, `minimize` and K-BFGS.
"""
