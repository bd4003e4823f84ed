"""Curvature updates, and the methods that stand on them."""
