"""Scalar mathematics that the `cpu` and `cuda` back ends both compile."""
