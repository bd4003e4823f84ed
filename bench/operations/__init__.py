"""One module for each family. Every `@operation` in them is found by `bench.registry.discover`."""
