"""Hot loops over plain arrays, compiled by Numba. Nothing here checks bounds: callers validate first."""
