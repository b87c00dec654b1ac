"""Optimizers and schedulers: reading `configure_optimizers`, stepping, and their state."""
