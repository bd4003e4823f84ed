"""K-BFGS for PyTorch: hooks on the linear layers feed the step of `fastopt.kbfgs`."""
