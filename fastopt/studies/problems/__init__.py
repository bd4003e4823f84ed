"""Variational problems whose objective and gradient are known exactly."""
