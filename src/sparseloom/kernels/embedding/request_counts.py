"""Counting a request's blanks and predictions, for a server's metrics."""

from sparseloom.arrays import Array, Floats, Ids, Ints
from sparseloom.kernels.jit import kernel


@kernel
def count_blanks(ids: Ids, present: Array, is_bucket: Array, places: Ints, blanks: Ints) -> None:
    """Add to `blanks` [places] those of some one-hot fields. Among buckets, the id 0 is the missing numbers'."""
    for k in range(len(places)):
        field_ids = ids[places[k]]
        field_present = present[places[k]]
        has_buckets = is_bucket[places[k]]
        count = 0
        for i in range(len(field_ids)):
            count += (field_present[i] == 0) | (has_buckets & (field_ids[i] == 0))
        blanks[k] += count


@kernel
def count_predictions(predictions: Floats, edges: Array, buckets: Ints, sums: Array) -> None:
    """Add predictions [instances, labels] to their labels' `sums`, and to `buckets` [labels, edges + 1]."""
    for label in range(len(sums)):
        for i in range(len(predictions)):
            value = predictions[i, label]
            bucket = 0
            for edge in range(edges.shape[1]):
                bucket += edges[label, edge] < value
            buckets[label, bucket] += 1
            sums[label] += value
