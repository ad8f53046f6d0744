"""What a cell means: its ids or its number, by rules that are stored with the model."""
