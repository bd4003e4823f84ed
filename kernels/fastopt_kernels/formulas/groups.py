"""The projection onto a ball."""


def shrinkage(norm: float, radius: float) -> float:
    """The factor that brings a vector into a ball. A zero vector in a zero ball is not 0/0."""
    return 1.0 if norm <= radius else radius / norm
