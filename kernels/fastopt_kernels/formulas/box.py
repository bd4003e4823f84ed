"""One variable between its bounds. No result is of another type than the arguments."""


def is_held(x: float, heading: float, lower: float, upper: float) -> bool:
    """Whether x is on a bound, and going against `heading` does not take it inside.

    It serves whole arrays too.
    """
    return ((x <= lower) & (heading >= 0)) | ((x >= upper) & (heading <= 0))


def clipped(value: float, lower: float, upper: float) -> float:
    """The nearest number within the bounds. NaN stays."""
    value = lower if value < lower else value
    return upper if value > upper else value
