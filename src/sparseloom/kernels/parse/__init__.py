"""Bytes to cells, and cells to ids and numbers."""
