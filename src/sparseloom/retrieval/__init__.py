"""Finding items with a trained two-tower model: the catalogue, the search over its vectors, and ranking metrics."""

DEFAULT_TOP = 10
"""The length of a list, unless another is asked for."""
