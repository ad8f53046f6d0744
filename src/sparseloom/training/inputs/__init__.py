"""A run's data: reading it for the first time or again, and what the run remembers of it."""
