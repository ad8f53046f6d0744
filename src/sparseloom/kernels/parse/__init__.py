"""Kernels that turn a file's bytes into cells, and cells into ids and numbers.

Throughout, `data` is text or other bytes as a uint8 array, `at` is a position in it, and `start` and `stop` bound a
slice of it. Positions are cast to unsigned where they index, or Numba would test each for a negative value.
"""
