"""Between a batch's bags of ids and its distinct rows: deduplicating, pooling, and adding up gradients."""
