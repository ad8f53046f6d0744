"""Finding items with a trained two-tower model: the catalogue, the search over its vectors, and ranking metrics."""
