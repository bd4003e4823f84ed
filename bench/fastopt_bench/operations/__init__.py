"""One module for each family. Every `@operation` in them is found by `registry.discover`."""
