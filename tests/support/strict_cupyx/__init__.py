"""A stand-in for `cupyx`, named so that `DEVICE_MODULE + "x"` finds it."""
