"""A job's settings, and the defaults that follow from its data."""
