"""A stand-in for `cupyx.scipy`."""
