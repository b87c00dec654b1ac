"""When to save, what to keep, and what to resume from."""
