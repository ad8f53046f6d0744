"""The options that say how data is read: of files for every command, and of columns for `train` and `peek`."""

from typing import Annotated

from sparseloom.cli.options import Flag, ListOption, Text, option, switch


def file_options(
    format: Annotated[
        Text,
        option(
            "NAME",
            "csv, tsv, parquet, arrow, jsonl, libsvm, libfm, xgboost, libffm, vw or tfrecord. Default: by content.",
        ),
    ] = None,
    encoding: Annotated[
        Text, option("NAME", "Of text files, such as utf-8, cp1252 or gbk. Default: by content.")
    ] = None,
    escape: Annotated[
        Text, option("WHAT", "What precedes a quote inside a quoted cell: quote or backslash. Default: by content.")
    ] = None,
    columns: Annotated[Text, ListOption("COLS", "The names of the columns, for a file without a header.")] = None,
    on_bad_rows: Annotated[Text, option("WHAT", "error, or skip, which counts and reports them.")] = None,
    decimal: Annotated[Text, option("MARK", "The decimal mark, . or , where it is unclear, as in 1,234.")] = None,
) -> None:
    """See `with_options`."""


def column_options(
    label: Annotated[
        Text, ListOption("COLS", "What to predict. Default: a column called label, click or the like.")
    ] = None,
    weight: Annotated[Text, option("COL", "Example weights, for the loss and the metrics.")] = None,
    group: Annotated[Text, option("COL", "Also report GAUC: the AUC within each value of this column.")] = None,
    task: Annotated[Text, option("TASK", "binary or regression. Default: by the label's values.")] = None,
    positive: Annotated[Text, option("VALUE", "Of a label's two words, the one that counts as 1.")] = None,
    join: Annotated[
        list[str] | None,
        option("FILE:KEY", "Add this file's columns to the rows with the same key. KEY=COLUMN if the names differ."),
    ] = None,
    allow_unmatched: Annotated[
        Flag, switch("--allow-unmatched", "Go on though a --join matches no row, or keys differ in zeros or case.")
    ] = None,
    features: Annotated[Text, ListOption("COLS", "Learn from only these columns.")] = None,
    ignore: Annotated[Text, ListOption("COLS", "Leave these columns out.")] = None,
    categorical: Annotated[Text, ListOption("COLS", "Read as ids. Text and whole numbers are by default.")] = None,
    numeric: Annotated[Text, ListOption("COLS", "Read as quantities. Fractional numbers are by default.")] = None,
    multi: Annotated[Text, ListOption("COLS", "Read as several ids a cell. Lists are by default.")] = None,
    weighted: Annotated[Text, ListOption("COLS", "Read as several ids with weights: red:0.5|blue:2.")] = None,
    separator: Annotated[Text, option("TEXT", "What joins the ids in a cell. Default: by the cells.")] = None,
    sequence: Annotated[
        Text, ListOption("COL:TABLE", "Read as a history, oldest first, in another column's table.")
    ] = None,
    missing: Annotated[Text, ListOption("WORDS", "Further words for a missing value, such as unknown,-999.")] = None,
    pad: Annotated[Text, option("ID", "The id that lists are padded with, or none. Default: by the lists.")] = None,
    fold: Annotated[Text, ListOption("COLS", "Read Paris, paris and Paris. as one id in these columns.")] = None,
) -> None:
    """See `with_options`."""
