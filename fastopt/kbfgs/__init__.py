"""K-BFGS. `engine.py` has the order of a step, and `layer.py` its arithmetic."""
