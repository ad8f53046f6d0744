"""Transforms beyond a cell's plain id or bucket: times, crosses, text, vectors and positions."""
