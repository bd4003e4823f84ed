"""Saved state: the file, its format, checked fields and checkpoints."""
