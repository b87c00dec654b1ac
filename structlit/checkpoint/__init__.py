"""Checkpoints as files: their format, and writing and reading them. What goes into one is decided above."""
