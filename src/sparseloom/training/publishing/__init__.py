"""Which model is best, and whether it is fit to publish."""
