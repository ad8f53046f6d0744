"""The buckets of several numeric columns in one call, since a request has few rows."""

from sparseloom.arrays import Floats, Ids, Ints
from sparseloom.kernels.jit import kernel
from sparseloom.kernels.parse.encode import bucketize


@kernel
def bucketize_columns(values: Floats, edges: Floats, bounds: Ints, ids: Ids) -> None:
    """The columns follow each other in `values`, and column n has `edges[bounds[n] : bounds[n + 1]]`."""
    rows = len(values) // (len(bounds) - 1)
    for n in range(len(bounds) - 1):
        start, stop = n * rows, (n + 1) * rows
        bucketize(values[start:stop], edges[bounds[n] : bounds[n + 1]], ids[start:stop])
