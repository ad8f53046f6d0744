"""The options that say how data is read, which `train` and `peek` share."""

from typing import Annotated

from sparseloom.cli.options import Text, option


def reading_options(
    label: Annotated[
        Text, option("COLS", "What to predict. Default: a column called label, click or the like.")
    ] = None,
    weight: Annotated[Text, option("COL", "Example weights, for the loss and the metrics.")] = None,
    group: Annotated[Text, option("COL", "Also report GAUC: the AUC within each value of this column.")] = None,
    task: Annotated[Text, option("TASK", "binary or regression. Default: by the label's values.")] = None,
    columns: Annotated[Text, option("COLS", "The names of the columns, for a file without a header.")] = None,
    features: Annotated[Text, option("COLS", "Learn from only these columns.")] = None,
    ignore: Annotated[Text, option("COLS", "Leave these columns out.")] = None,
    categorical: Annotated[Text, option("COLS", "Read as ids. Text and whole numbers are by default.")] = None,
    numeric: Annotated[Text, option("COLS", "Read as quantities. Fractional numbers are by default.")] = None,
    multi: Annotated[Text, option("COLS", "Read as several ids joined by |. Lists are by default.")] = None,
    sequence: Annotated[
        Text, option("COL:TABLE", "Read as a history, oldest first, in another column's table.")
    ] = None,
) -> None:
    """See `with_options`."""
