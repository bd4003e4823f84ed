"""K-BFGS. `step.py` has the order of a step, and `recurrence.py` its arithmetic for one layer.

The optimizer here and the one for PyTorch only run the caller's network, and hand each layer's
arrays to a `LayerPass`.
"""
