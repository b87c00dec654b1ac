"""Plain helpers that know nothing of training."""
