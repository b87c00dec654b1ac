"""Logged values: stored as they come, and reduced over steps and ranks late and together."""
