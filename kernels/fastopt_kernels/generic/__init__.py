"""Plain array expressions for NumPy and CuPy: the readable statement of each operation."""
