"""L-BFGS for PyTorch: the iteration of `fastopt.minimize`, on the parameters laid end to end."""
