"""The live parts of one call."""
