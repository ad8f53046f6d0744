"""Kernels of the features that are made from other cells: crosses, and the words of a text."""
