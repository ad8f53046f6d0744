"""Training day by day."""
