"""Gradient statistics, random streams, samplers and the stochastic Adam loop."""
