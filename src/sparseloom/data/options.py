"""The choices that a user has in how data is read.

They stand apart from the readers, so that the command line can declare its flags without loading NumPy or Arrow.
"""

from typing import Literal, TypeAlias

Format: TypeAlias = Literal[
    "csv", "tsv", "parquet", "arrow", "jsonl", "libsvm", "libfm", "xgboost", "libffm", "vw", "tfrecord"
]
Escape: TypeAlias = Literal["quote", "backslash"]
"""What precedes a quote inside a quoted cell."""
FileOrder: TypeAlias = Literal["natural", "alphabetical"]
"""Whether part-2 comes before part-10, or after it."""
Int96Unit: TypeAlias = Literal["us", "ns"]
"""The unit in which Parquet's old INT96 timestamps are read."""
DecimalSeparator: TypeAlias = Literal[".", ","]
"""The decimal mark. It only matters for a number such as 1,234."""
DateOrder: TypeAlias = Literal["dmy", "mdy", "ymd"]
"""The order of day, month and year. It only matters for a date such as 03/04/26."""

Role: TypeAlias = Literal["categorical", "numeric", "multi", "weighted", "sequence", "text", "vector", "position"]
"""What a feature's cell holds: an id, a quantity, several ids, ids with weights, ids in order, words, an embedding, or
where the item was shown."""
Transform: TypeAlias = Literal["buckets", "log", "none"]
"""What is done to a quantity, or to the weights of ids, before the model sees it."""
Task: TypeAlias = Literal["binary", "regression"]
