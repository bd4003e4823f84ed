"""Saved state: the file, checked fields, checkpoints and the resumable loop."""
