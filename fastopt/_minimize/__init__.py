"""`minimize`: the line search, the iteration and the driver."""
