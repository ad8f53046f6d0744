"""What a reader is told about the files that it opens."""

from collections.abc import Sequence
from typing import NamedTuple

from sparseloom.data.options import Escape, FileOrder, Format, Int96Unit


class Options(NamedTuple):
    """How to open files. Whatever is left out is told from their content."""

    format: Format | None = None
    names: Sequence[str] | None = None
    """The columns of a file without a header."""
    targets: Sequence[str] = ()
    """When a model is applied, the columns that a file may lack: labels, weight and group."""
    known: Sequence[str] = ()
    """Names that the settings use. They show which line is the header, and their case is preferred to a file's."""
    skip_bad_rows: bool = False
    encoding: str | None = None
    """The encoding of all text files. By default each one's is told from its first bytes."""
    file_order: FileOrder = "natural"
    """The order within a folder or a glob. In natural order, `part-2` comes before `part-10`."""
    int96_unit: Int96Unit = "us"
    """The unit of Spark's and Hive's timestamps in Parquet. Nanoseconds overflow before 1677 and after 2262."""
    legacy_encoding: str | None = None
    """The encoding of the text files that turn out not to be Unicode, if a model's training has settled that."""
    escape: Escape | None = None
    """What comes before a quote inside a quoted cell. By default it is told from each file."""
    vectors: bool = False
    """Whether each line is an id and a vector, and the file may have no header."""
