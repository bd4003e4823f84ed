"""The benchmark, which `fastopt bench` runs. Its public names are in `fastopt.bench`."""
