"""The benchmark: `python -m bench --help` runs it, and `bench.registry` shows how to add to it."""
