"""A job's settings, each declared once. They are the same whether they come as flags, keywords or TOML.

`train --help` is made from this module, so it must not import NumPy, Arrow or Numba.
"""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from sparseloom.config.about import About, Group, Inherit, Resume, Unset, about
from sparseloom.config.requirement import RequirementTexts
from sparseloom.config.values import (
    Amount,
    Count,
    Crosses,
    Dim,
    Dtype,
    ExampleCount,
    FieldNames,
    LayerSizes,
    Named,
    Names,
    NonEmpty,
    Occurrences,
    Paths,
    Text,
    Texts,
    Word,
    Words,
)
from sparseloom.data.options import (
    DateOrder,
    DecimalSeparator,
    Escape,
    FileOrder,
    Format,
    Int96Unit,
    Role,
    Task,
    Transform,
)
from sparseloom.errors import InputError, choices, missing_extra
from sparseloom.store.settings import MOST_SHARDS


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ColumnReading(_Settings):
    """The settings that say how one column's cells are read."""

    role: Role | Literal["ignore"] | None = Field(
        default=None, description="categorical, numeric, multi, weighted, sequence, text, vector, position or ignore."
    )
    transform: Transform | None = Field(
        default=None, description="For a quantity or the weights of ids: buckets, log or none."
    )
    table: NonEmpty | None = Field(
        default=None, description="Its table, which other columns may share. Default: its own name."
    )
    length: Annotated[int, Field(ge=1, le=4096)] | None = Field(
        default=None, description="How many of a sequence's newest ids are kept. Default: 50."
    )
    separator: NonEmpty | None = Field(default=None, description="As --separator, for this column.")
    pad: Word | None = Field(default=None, description="As --pad, for this column.")


class ColumnSettings(ColumnReading):
    """A config's section `[columns.NAME]`: how the column is read, and where its table differs from the others."""

    dim: Dim | None = Field(default=None, description="As --dim, for this column's table.")
    optimizer: Named | None = Field(default=None, description="As --optimizer, for this column's table.")
    schedule: Named | None = Field(default=None, description="As --schedule, for this column's table.")
    l2: Amount | None = Field(default=None, description="As --l2, for this column's table.")
    dtype: Dtype | None = Field(default=None, description="As --dtype, for this column's table.")
    admit_after: Occurrences | None = Field(default=None, description="As --admit-after, for this column's table.")
    max_rows: Count | None = Field(default=None, description="As --max-rows, for this column's table.")
    frozen: bool | None = Field(default=None, description="Whether this column's table is left as it is.")
    added: bool | None = Field(default=None, description="Whether --add-columns added it, so that its rows start at 0.")


class LabelSettings(_Settings):
    """A config's section `[labels.NAME]`."""

    task: Task | None = Field(default=None, description="As --task, for this label.")
    only_if: str | None = Field(
        default=None, description="Another label. Where that isn't 1, this one counts as blank."
    )
    positive: Word | None = Field(default=None, description="As --positive, for this label.")
    weight: Amount = Field(default=1.0, description="What this label's loss is multiplied by.")


class Job(_Settings):
    """All the settings of a training run, in the flat form that users write and checkpoints store.

    None means "as suits the data". `defaults.resolve` returns the job with every such choice made.

    To add a setting, add a field with its `About`. Fields are stored by name, so none may be renamed.
    """

    # What to predict.
    label: Annotated[
        Names,
        About(
            Group.LABELS,
            "COLS",
            "What to predict. Default: a column called label, click or the like.",
            unset=Unset.KEEPS,
        ),
    ] = ()
    weight: Annotated[str | None, About(Group.LABELS, "COL", "Example weights, for the loss and the metrics.")] = None
    group: Annotated[
        str | None, About(Group.LABELS, "COL", "Also report GAUC: the AUC within each value of this column.")
    ] = None
    task: Annotated[
        Task | None, About(Group.LABELS, "TASK", "binary or regression. Default: by the label's values.")
    ] = None
    positive: Annotated[
        Word | None, About(Group.LABELS, "VALUE", "Of a label's two words, the one that counts as 1.")
    ] = None

    # A log without labels.
    user: Annotated[
        NonEmpty | None,
        About(Group.LABELS, "COL", "With --item, for a log without labels: learn to recommend items to these."),
    ] = None
    item: Annotated[NonEmpty | None, About(Group.LABELS, "COL", "What each --user did something with.")] = None
    user_features: Annotated[
        Names,
        About(
            Group.FEATURES,
            "COLS",
            "Feed these to the tower of users. Default: by the log.",
            inherit=Inherit.FOR_SHARED_COLUMNS,
        ),
    ] = ()
    item_features: Annotated[
        Names,
        About(
            Group.FEATURES,
            "COLS",
            "Feed these to the tower of items. Default: by the log.",
            inherit=Inherit.FOR_SHARED_COLUMNS,
        ),
    ] = ()

    # How files and their cells are read.
    format: Annotated[
        Format | None,
        About(
            Group.FILES,
            "NAME",
            "csv, tsv, parquet, arrow, jsonl, libsvm, libfm, xgboost, libffm, vw or tfrecord. Default: by content.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.ALWAYS,
        ),
    ] = None
    encoding: Annotated[
        NonEmpty | None,
        About(
            Group.FILES,
            "NAME",
            "Of text files, such as utf-8, cp1252 or gbk. Default: by content.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.ALWAYS,
        ),
    ] = None
    legacy_encoding: Annotated[
        NonEmpty | None,
        About(
            Group.FILES,
            "NAME",
            "Of the text files that turn out not to be Unicode. Default: as the training data shows.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.IF_GIVEN,
            has_flag=False,
        ),
    ] = None
    escape: Annotated[
        Escape | None,
        About(
            Group.FILES,
            "WHAT",
            "What precedes a quote inside a quoted cell: quote or backslash. Default: by content.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.IF_GIVEN,
        ),
    ] = None
    on_bad_rows: Annotated[
        Literal["error", "skip"] | None,
        About(
            Group.FILES,
            "WHAT",
            "error, or skip, which counts and reports them.",
            resume=Resume.ANY_TIME,
            inherit=Inherit.ALWAYS,
        ),
    ] = None
    decimal: Annotated[
        DecimalSeparator | None,
        About(
            Group.FILES, "MARK", "The decimal mark, . or , where it is unclear, as in 1,234.", inherit=Inherit.ALWAYS
        ),
    ] = None
    separator: Annotated[
        NonEmpty | None, About(Group.FEATURES, "TEXT", "What joins the ids in a cell. Default: by the cells.")
    ] = None
    missing: Annotated[
        Words,
        About(
            Group.FEATURES, "WORDS", "Further words for a missing value, such as unknown,-999.", inherit=Inherit.ALWAYS
        ),
    ] = ()
    pad: Annotated[
        Word | None,
        About(
            Group.FEATURES,
            "ID",
            "The id that lists are padded with, or none. Default: by the lists.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.ALWAYS,
        ),
    ] = None
    fold: Annotated[
        Names,
        About(
            Group.FEATURES,
            "COLS",
            "Read Paris, paris and Paris. as one id in these columns.",
            inherit=Inherit.FOR_SHARED_COLUMNS,
        ),
    ] = ()
    join: Annotated[
        Paths,
        About(
            Group.FEATURES,
            "FILE:KEY",
            "Add this file's columns to the rows with the same key. KEY=COLUMN if the names differ.",
            resume=Resume.ANY_TIME,
            inherit=Inherit.ALWAYS,
            splits_commas=False,
        ),
    ] = ()
    allow_unmatched: Annotated[
        bool,
        About(
            Group.FEATURES,
            None,
            "Go on though a --join matches no row, or keys differ in zeros or case.",
            resume=Resume.ANY_TIME,
            inherit=Inherit.IF_GIVEN,
        ),
    ] = False
    file_order: Annotated[
        FileOrder | None,
        About(
            Group.FILES,
            "ORDER",
            "natural (the default), which reads part-2 before part-10, or alphabetical.",
            has_flag=False,
        ),
    ] = None
    int96_unit: Annotated[
        Int96Unit | None,
        About(Group.FILES, "UNIT", "Of Parquet's INT96 timestamps: us (the default) or ns.", has_flag=False),
    ] = None
    column_names: Annotated[
        Names | None,
        About(
            Group.FILES,
            "COLS",
            "The names of the columns, for a file without a header.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.ALWAYS,
            flag="--columns",
        ),
    ] = None

    # Which columns are features, and in which role.
    features: Annotated[
        Names | None, About(Group.FEATURES, "COLS", "Learn from only these columns.", unset=Unset.KEEPS)
    ] = None
    categorical: Annotated[
        Names, About(Group.FEATURES, "COLS", "Read as ids alone. Default: by the name and the values.")
    ] = ()
    numeric: Annotated[
        Names, About(Group.FEATURES, "COLS", "Read as quantities. COL:buckets reads a column as ids too.")
    ] = ()
    multi: Annotated[Names, About(Group.FEATURES, "COLS", "Read as several ids a cell. Lists are by default.")] = ()
    weighted: Annotated[Names, About(Group.FEATURES, "COLS", "Read as several ids with weights: red:0.5|blue:2.")] = ()
    sequence: Annotated[
        Names, About(Group.FEATURES, "COL:TABLE", "Read as a history, oldest first, in another column's table.")
    ] = ()
    text: Annotated[Names, About(Group.FEATURES, "COLS", "Read as words and pairs of words, in any case.")] = ()
    vector: Annotated[Names, About(Group.FEATURES, "COLS", "Read as pretrained embeddings: [0.1, -0.3, ...].")] = ()
    position: Annotated[
        Names, About(Group.FEATURES, "COL", "Where the item was shown: a bias in training, and left out in scoring.")
    ] = ()
    ignore: Annotated[Names, About(Group.FEATURES, "COLS", "Leave these columns out.")] = ()

    # Features that are made from others.
    time: Annotated[
        NonEmpty | None,
        About(
            Group.FEATURES, "COL", "When each row happened. Holds out the newest, and adds COL:hour and COL:weekday."
        ),
    ] = None
    date_order: Annotated[
        DateOrder | None,
        About(Group.FEATURES, "ORDER", "dmy, mdy or ymd, for dates such as 03/04/26. Default: by the dates."),
    ] = None
    cross: Annotated[
        Crosses,
        About(
            Group.FEATURES,
            "A,B[,C]",
            "Add an id for each combination of these features. Repeat it for each cross.",
            splits_commas=False,
        ),
    ] = ()
    history: Annotated[
        Names,
        About(
            Group.FEATURES,
            "ITEM:USER",
            "Add ITEM:history: the items of each row's user in earlier rows, by --time or else the rows' order.",
            inherit=Inherit.IF_GIVEN,
        ),
    ] = ()

    # The model and its optimizers.
    model: Annotated[
        str,
        About(
            Group.MODEL,
            "NAME",
            "lr, fm, ffm, wide-deep, deepfm, dcnv2, dlrm, din, mmoe or pkg.module:function. Default: deepfm, but fm "
            "for just two columns of ids, and mmoe for several labels.",
        ),
    ] = "deepfm"
    dim: Annotated[
        Dim,
        About(
            Group.MODEL,
            "N",
            "Weights a row. Default: 16, and always 1 for lr. For ffm, factors for each column: 8, 4 or 2 by default.",
        ),
    ] = 16
    hidden: Annotated[
        LayerSizes | None, About(Group.MODEL, "N,N", "The sizes of the model's layers, such as 256,128.")
    ] = None
    l2: Annotated[
        Amount | None,
        About(
            Group.OPTIMIZERS,
            "X",
            "Each example's penalty on the squares of the rows that it uses.",
            resume=Resume.BETWEEN_DAYS,
            unset=Unset.REFUSED,
            inherit=Inherit.IF_GIVEN_AND_SAME_MODEL,
        ),
    ] = None
    lr: Annotated[
        Amount | None,
        About(
            Group.OPTIMIZERS,
            "X",
            "The learning rate of --optimizer. A wide part has its own.",
            resume=Resume.BETWEEN_DAYS,
            unset=Unset.REFUSED,
        ),
    ] = None
    optimizer: Annotated[
        Named | None,
        About(
            Group.OPTIMIZERS,
            "NAME",
            "For tables: adagrad (the default), or another of sl.optim, such as adam, ftrl,l1=0.01 or sgd.",
            resume=Resume.BETWEEN_DAYS,
            unset=Unset.REFUSED,
        ),
    ] = None
    schedule: Annotated[
        Named | None,
        About(
            Group.OPTIMIZERS,
            "NAME",
            "For --lr: constant, linear, cosine, exponential or inverse-sqrt, as in cosine,warmup=100.",
            resume=Resume.BETWEEN_DAYS,
        ),
    ] = None
    wide_optimizer: Annotated[
        Named | None,
        About(
            Group.OPTIMIZERS,
            "NAME",
            "For the wide part of wide-deep. Default: ftrl.",
            resume=Resume.BETWEEN_DAYS,
            unset=Unset.REFUSED,
        ),
    ] = None
    dense_lr: Annotated[
        Amount | None,
        About(
            Group.OPTIMIZERS,
            "X",
            "The dense parameters' learning rate.",
            resume=Resume.BETWEEN_DAYS,
            unset=Unset.REFUSED,
        ),
    ] = None
    dense_optimizer: Annotated[
        Named | None,
        About(
            Group.OPTIMIZERS,
            "NAME",
            "For dense parameters. Default: adam.",
            resume=Resume.BETWEEN_DAYS,
            unset=Unset.REFUSED,
        ),
    ] = None
    dense_schedule: Annotated[
        Named | None, About(Group.OPTIMIZERS, "NAME", "As --schedule, for --dense-lr.", resume=Resume.BETWEEN_DAYS)
    ] = None
    init_std: Annotated[
        Annotated[float, Field(ge=0, le=1000)] | None,
        About(Group.MODEL, "X", "The spread of a new row's weights.", inherit=Inherit.IF_GIVEN_AND_SAME_MODEL),
    ] = None
    negative_rate: Annotated[
        Annotated[float, Field(ge=1e-6, le=1)] | None,
        About(
            Group.TRAINING,
            "R",
            "Train on this share of the negatives. Predictions stay calibrated.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.IF_GIVEN_AND_SAME_MODEL,
        ),
    ] = None
    device: Annotated[
        Literal["cpu", "cuda"],
        About(
            Group.LAYOUT, "NAME", "Where the dense model trains: cpu (the default) or cuda.", resume=Resume.BETWEEN_DAYS
        ),
    ] = "cpu"

    # The tables' rows.
    init_from: Annotated[
        Text | None,
        About(Group.SAVING, "DIR", "Start from another run's model, matching tables by name.", resume=Resume.ANY_TIME),
    ] = None
    dtype: Annotated[
        Dtype | None,
        About(
            Group.TABLES, "TYPE", "Of the tables' weights: float32 (the default) or float16.", inherit=Inherit.ALWAYS
        ),
    ] = None
    admit_after: Annotated[
        Occurrences | None,
        About(
            Group.TABLES,
            "N",
            "Give an id a row only at its Nth occurrence.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.ALWAYS,
        ),
    ] = None
    max_rows: Annotated[
        Count | None,
        About(
            Group.TABLES,
            "N",
            "The most rows in each table. The least shown go first.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.ALWAYS,
        ),
    ] = None
    frozen: Annotated[
        Names, About(Group.TABLES, "COLS", "Leave these columns' tables as they are.", resume=Resume.BETWEEN_DAYS)
    ] = ()
    counts: Annotated[
        Names,
        About(
            Group.TABLES,
            "COLS",
            "Also learn from these columns' show and click counts.",
            inherit=Inherit.FOR_SHARED_COLUMNS,
        ),
    ] = ()

    # A model that goes on for years.
    days: Annotated[
        Text | None,
        About(
            Group.DAYS,
            "FIRST..LAST",
            "Train day by day, on paths that hold {day}, and {hour} too.",
            resume=Resume.ANY_TIME,
        ),
    ] = None
    follow: Annotated[
        bool,
        About(
            Group.DAYS,
            None,
            "Then wait for further days or hours, and train on each once it is written. SIGTERM stops it.",
            resume=Resume.NOT_REMEMBERED,
        ),
    ] = False
    settle_secs: Annotated[
        Amount | None,
        About(
            Group.DAYS,
            "S",
            "With --follow, a day without _SUCCESS is whole once its files have stayed the same for this long. "
            "Default: 10 or more, by the feed's pace, and the day must be over.",
            resume=Resume.NOT_REMEMBERED,
        ),
    ] = None
    backfill: Annotated[
        Text | None,
        About(
            Group.DAYS,
            "DAY",
            "Train afresh on this day and those after it. The published model stays until they are all done.",
            resume=Resume.NOT_REMEMBERED,
        ),
    ] = None
    skip_days: Annotated[
        Texts, About(Group.DAYS, "DAYS", "Pass over these days or ranges, joined by commas.", resume=Resume.ANY_TIME)
    ] = ()
    accept_days: Annotated[
        Texts,
        About(
            Group.DAYS,
            "DAYS",
            "As --publish-anyway, but only for these days or ranges, joined by commas.",
            resume=Resume.NOT_REMEMBERED,
            overrules_a_check=True,
        ),
    ] = ()
    skip_missing: Annotated[
        bool, About(Group.DAYS, None, "Pass over days that have no files.", resume=Resume.ANY_TIME)
    ] = False
    require_success: Annotated[
        bool | None,
        About(
            Group.DAYS,
            None,
            "Whether a day waits for its _SUCCESS file. Default: if the day before had one.",
            resume=Resume.ANY_TIME,
            inherit=Inherit.IF_DAILY,
            flag="--require-success/--no-require-success",
            false_is_a_choice=True,
        ),
    ] = None
    ignore_changed_days: Annotated[
        bool,
        About(
            Group.DAYS,
            None,
            "Go on although earlier days have files that weren't trained on.",
            resume=Resume.NOT_REMEMBERED,
            overrules_a_check=True,
        ),
    ] = False
    add_columns: Annotated[
        Names,
        About(
            Group.DAYS,
            "COLS",
            "Learn from these too, from the next day on, or from COL@DAY. NEW=OLD follows a renamed column.",
            resume=Resume.NOT_REMEMBERED,
            overrules_a_check=True,
        ),
    ] = ()
    drop_columns: Annotated[
        Names,
        About(
            Group.DAYS,
            "COLS",
            "Go on without these, from the next day on, or from COL@DAY.",
            resume=Resume.NOT_REMEMBERED,
            overrules_a_check=True,
        ),
    ] = ()
    refit_buckets: Annotated[
        Names,
        About(
            Group.DAYS,
            "COLS",
            "Fit these columns' buckets to the next day, or to COL@DAY. They keep what they have learnt.",
            resume=Resume.NOT_REMEMBERED,
            overrules_a_check=True,
        ),
    ] = ()
    decay: Annotated[
        Annotated[float, Field(ge=0, le=1)] | None,
        About(
            Group.DAYS,
            "X",
            "What a day multiplies show and click counts by. Default: 0.98.",
            resume=Resume.BETWEEN_DAYS,
            unset=Unset.REFUSED,
            inherit=Inherit.IF_DAILY,
        ),
    ] = None
    average: Annotated[
        bool, About(Group.DAYS, None, "Keep those counts as moving averages of daily rates.", inherit=Inherit.IF_DAILY)
    ] = False
    min_show: Annotated[
        Amount | None,
        About(
            Group.DAYS,
            "X",
            "After each day, evict rows with a lower show.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.IF_DAILY,
        ),
    ] = None
    max_idle_days: Annotated[
        Amount | None,
        About(
            Group.DAYS,
            "N",
            "After each day, evict rows that have been idle for longer.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.IF_DAILY,
        ),
    ] = None
    evict_both: Annotated[
        bool,
        About(
            Group.DAYS,
            None,
            "Evict only rows that fail both tests.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.IF_DAILY,
            flag="--evict-both/--evict-either",
        ),
    ] = False

    # The batches, and when to stop.
    epochs: Annotated[
        Count | None,
        About(
            Group.TRAINING,
            "N",
            "Train on every row this many times. Default: stop by validation.",
            resume=Resume.ANY_TIME,
            unset=Unset.REFUSED,
        ),
    ] = None
    max_steps: Annotated[
        Count | None, About(Group.TRAINING, "N", "Stop at this step at the latest.", resume=Resume.NOT_REMEMBERED)
    ] = None
    holdout: Annotated[
        Annotated[float, Field(ge=0, lt=1)] | None,
        About(Group.TRAINING, "SHARE", "The share of rows to validate on. Default: at most 0.1."),
    ] = None
    holdout_rows: Annotated[
        Literal["scattered", "last"] | None,
        About(
            Group.TRAINING,
            "WHICH",
            "Which rows are held out: scattered or last. Default: the newest by --time, else last with "
            "--no-shuffle, else scattered.",
            has_flag=False,
        ),
    ] = None
    window_rows: Annotated[
        Count | None,
        About(
            Group.TRAINING,
            "N",
            "How many rows are shuffled together. Default: by the ids in a row.",
            has_flag=False,
        ),
    ] = None
    patience: Annotated[
        Count | None, About(Group.TRAINING, "N", "Stop after this many validations without a gain.")
    ] = None
    best_by: Annotated[
        NonEmpty | None,
        About(
            Group.TRAINING,
            "METRIC",
            "What early stopping and the best model go by: loss (the default), auc, logloss, gauc, rmse and so on.",
        ),
    ] = None
    refit: Annotated[
        bool | None,
        About(
            Group.TRAINING,
            None,
            "Then train afresh with the held-out rows too, for as long as validation found best.",
            resume=Resume.ANY_TIME,
            flag="--refit/--no-refit",
            false_is_a_choice=True,
        ),
    ] = None
    batch_size: Annotated[
        ExampleCount | None,
        About(
            Group.TRAINING,
            "N",
            "Rows a step. Default: 32 to 32768, by the size of the data.",
            resume=Resume.BETWEEN_DAYS,
            unset=Unset.REFUSED,
            inherit=Inherit.IF_GIVEN_AND_SAME_MODEL,
        ),
    ] = None
    slice_size: Annotated[
        ExampleCount,
        About(
            Group.TRAINING,
            "N",
            "Rows that one thread computes at a time. Default: 512, less for some large data, or 4096 on a GPU.",
            resume=Resume.BETWEEN_DAYS,
            unset=Unset.REFUSED,
            inherit=Inherit.IF_GIVEN_AND_SAME_MODEL,
        ),
    ] = 512
    no_shuffle: Annotated[
        bool,
        About(
            Group.TRAINING,
            None,
            "Train in the data's own order.",
            resume=Resume.BETWEEN_DAYS,
            inherit=Inherit.IF_GIVEN_AND_SAME_MODEL,
            flag="--no-shuffle/--shuffle",
            false_is_a_choice=True,
        ),
    ] = False
    seed: Annotated[
        Annotated[int, Field(ge=-(2**63), lt=2**63)],
        About(Group.TRAINING, "N", "What the first weights and the order of the rows follow from. Default: 0."),
    ] = 0

    # What is written to the run's folder.
    checkpoint_steps: Annotated[
        Count | None, About(Group.SAVING, "N", "Also save every N steps.", resume=Resume.ANY_TIME)
    ] = None
    checkpoint_secs: Annotated[
        Annotated[float, Field(gt=0, allow_inf_nan=False)],
        About(Group.SAVING, "S", "Save every S seconds. Default: 600.", resume=Resume.ANY_TIME),
    ] = 600.0
    keep: Annotated[
        Count | None,
        About(
            Group.SAVING,
            "N",
            "Keep the last N checkpoints. Default: 2, or 8 days.",
            resume=Resume.ANY_TIME,
            inherit=Inherit.IF_DAILY,
        ),
    ] = None
    no_report: Annotated[
        bool, About(Group.SAVING, None, "Write no report.html, metrics.jsonl or drift.", resume=Resume.ANY_TIME)
    ] = False
    tensorboard: Annotated[
        Text | None,
        About(Group.SAVING, "DIR", "Also write TensorBoard's events to this local folder.", resume=Resume.ANY_TIME),
    ] = None
    require: Annotated[
        RequirementTexts,
        About(
            Group.SAVING,
            "BOUND",
            "Publish only a model that meets this, such as 'auc>=0.6' or 'auc>=served-0.01'. May be repeated.",
            resume=Resume.ANY_TIME,
        ),
    ] = ()
    publish_anyway: Annotated[
        bool,
        About(
            Group.SAVING,
            None,
            "Publish a model that fails --require or is worse than a constant, and train on days that look broken.",
            resume=Resume.NOT_REMEMBERED,
            overrules_a_check=True,
        ),
    ] = False
    unset: Annotated[
        FieldNames,
        About(
            Group.SAVING,
            "NAMES",
            "Put these options back to their defaults. A resume keeps all that it leaves out.",
            resume=Resume.NOT_REMEMBERED,
            overrules_a_check=True,
        ),
    ] = ()

    # Where one command runs.
    threads: Annotated[
        Count | None,
        About(
            Group.LAYOUT, "N", "Default: all cores. The model is the same for any number.", resume=Resume.NOT_REMEMBERED
        ),
    ] = None
    workers: Annotated[
        Annotated[int, Field(ge=1, le=4096)] | None,
        About(
            Group.LAYOUT,
            "N",
            "Train in this many processes. The model is the same for any number.",
            resume=Resume.NOT_REMEMBERED,
        ),
    ] = None
    shards: Annotated[
        Annotated[int, Field(ge=1, le=MOST_SHARDS)] | None,
        About(
            Group.LAYOUT,
            "N",
            "Hold the tables in this many processes. The model is the same for any number.",
            resume=Resume.NOT_REMEMBERED,
        ),
    ] = None
    engine: Annotated[
        Literal["local", "launcher", "ray", "spark"],
        About(
            Group.LAYOUT,
            "NAME",
            "Who starts the processes: local (the default), ray, spark, or launcher for mpirun, srun and the like.",
            resume=Resume.NOT_REMEMBERED,
        ),
    ] = "local"
    mode: Annotated[
        Literal["sync", "async"],
        About(
            Group.LAYOUT,
            "MODE",
            "sync (the default), or async, which never waits and doesn't repeat.",
            resume=Resume.NOT_REMEMBERED,
        ),
    ] = "sync"
    staleness: Annotated[
        Annotated[int, Field(ge=0)] | None,
        About(
            Group.LAYOUT,
            "N",
            "In async mode, the most updates that a gradient may miss. Default: four a worker.",
            resume=Resume.NOT_REMEMBERED,
        ),
    ] = None
    max_restarts: Annotated[
        Annotated[int, Field(ge=0)],
        About(Group.LAYOUT, "N", "Lost processes to replace in a row. Default: 5.", resume=Resume.NOT_REMEMBERED),
    ] = 5
    timeout: Annotated[
        Annotated[float, Field(ge=1, lt=1e6)],
        About(Group.LAYOUT, "S", "A process silent for this long is lost. Default: 30.", resume=Resume.NOT_REMEMBERED),
    ] = 30.0

    # A config's sections.
    columns: Annotated[
        dict[str, ColumnSettings],
        About(Group.FEATURES, None, "One column's own settings, in a section [columns.NAME].", has_flag=False),
    ] = {}
    labels: Annotated[
        dict[str, LabelSettings],
        About(
            Group.LABELS,
            None,
            "One label's own settings, in a section [labels.NAME].",
            unset=Unset.KEEPS,
            has_flag=False,
        ),
    ] = {}

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Return the job with these settings, as in `Job.of({"model": "fm", "hidden": "64,32"})`, or refuse them."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise InputError(_explain(error.errors()[0])) from None

    @property
    def distributed(self) -> bool:
        """Whether the job needs other processes than this one."""
        return bool(self.workers or self.shards) or self.engine != "local" or self.mode == "async"

    def check_unset(self) -> None:
        """Refuse an `--unset` that names no setting, or one that the same command gives."""
        known = [*SETTINGS, "valid"]
        for name in self.unset:
            if name not in known:
                key = dashed(name)
                raise InputError(f'--unset names "{key}", which is no setting. {choices(key, map(dashed, known))}')
            if name in self.given():
                raise InputError(f"{flag(name)} is both given and named in --unset. Leave one out.")

    def check(self) -> None:
        """Refuse what can't be trained, before any data is read."""
        if self.tensorboard is not None and find_spec("tensorboardX") is None:
            raise missing_extra("--tensorboard", "tensorboard")
        if self.date_order is not None and not (self.time or self.numeric or self.columns):
            raise InputError("--date-order goes with --time, or with dates in --numeric.")
        if self.staleness is not None and self.mode != "async":
            raise InputError("--staleness goes with --mode async.")
        if self.settle_secs is not None and not self.follow:
            raise InputError("--settle-secs goes with --follow.")
        if self.days is None:
            misplaced = [name for name in self.to_dict() if SETTINGS[name].group is Group.DAYS]
            if misplaced:
                raise InputError(f"{flag(misplaced[0])} goes with --days.")
        elif self.epochs not in (None, 1) or self.holdout:
            raise InputError(
                "With --days, each day is scored and then trained on once. Leave out --epochs and --holdout."
            )
        elif self.best_by is not None:
            raise InputError("With --days, each day's model is published whatever it scores. Leave out --best-by.")

    def given(self) -> dict[str, Any]:
        """Return only the settings that were set, as JSON's types."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that say something, defaults included, as JSON's types."""
        settings = self.model_dump(mode="json", exclude_none=True)
        return {name: value for name, value in settings.items() if _says_something(name, value)}

    def to_toml(self, paths: Mapping[str, list[str]]) -> str:
        """Return a config that repeats the run on the `data` and `valid` in `paths`."""
        settings = {name: value for name, value in self.to_dict().items() if not SETTINGS[name].overrules_a_check}
        return tomli_w.dumps({dashed(name): value for name, value in {**paths, **settings}.items()})


SETTINGS = {name: about(field) for name, field in Job.model_fields.items()}
"""Each setting's declaration, by its field's name."""

NOT_REMEMBERED = frozenset(name for name in SETTINGS if SETTINGS[name].resume is Resume.NOT_REMEMBERED)
FREE_ON_RESUME = NOT_REMEMBERED | {name for name in SETTINGS if SETTINGS[name].resume is Resume.ANY_TIME}
"""The settings that may change at any step of a run."""

OPTIMIZERS = ("optimizer", "dense_optimizer", "wide_optimizer")
SCHEDULES = ("schedule", "dense_schedule")
RATES = {"optimizer": "lr", "dense_optimizer": "dense_lr"}
"""The setting that is short for each optimizer's own `lr`. A resolved job has the rate in the optimizer alone."""

_SECTIONS: dict[str, type[BaseModel]] = {"columns": ColumnSettings, "labels": LabelSettings}


def dashed(name: str) -> str:
    """Return a field's name as a config's key, such as `batch-size`."""
    return name.replace("_", "-")


def flag_of(name: str) -> str:
    """Return a setting's flag as it is declared, such as `--batch-size` or `--no-shuffle/--shuffle`."""
    return SETTINGS[name].flag or f"--{dashed(name)}"


def keyword_of(name: str) -> str:
    """Return the keyword by which Python gives a setting. It is the flag's name with underscores."""
    return flag_of(name).partition("/")[0].removeprefix("--").replace("-", "_")


def keywords_of(group: Group) -> list[str]:
    """Return the keywords of a group's flags."""
    return [keyword_of(name) for name in SETTINGS if SETTINGS[name].group is group and SETTINGS[name].has_flag]


def flag(*path: str) -> str:
    """Return a setting's name for a message, given its place in the job.

    `flag("batch_size")` is `--batch-size`, and `flag("columns", "user", "dim")` is `[columns.user] dim`.
    """
    name = path[0]
    if name in _SECTIONS and len(path) > 2:
        related_flags = {"role": " (--categorical, --numeric, --multi)", "task": " (--task)"}.get(path[2], "")
        return f"[{name}.{path[1]}] {'.'.join(path[2:])}{related_flags}"
    if name in RATES and path[1:] == ("lr",):
        return flag(RATES[name])
    if path == ("features",):
        return "the list of features (--features, --ignore)"
    if path == ("column_names",):
        return flag_of(name)
    return "--" + dashed(".".join(path))


def _says_something(name: str, value: Any) -> bool:
    if value is False:
        return SETTINGS[name].false_is_a_choice
    if name == "hidden":  # An empty list means no layers, and not the default ones.
        return True
    return value not in ([], {})


def _explain(error: ErrorDetails) -> str:
    """Return pydantic's complaint in the terms of a flag or a key."""
    path = [part for part in error["loc"] if isinstance(part, str)]
    depth = 3 if path[0] in _SECTIONS else 1
    path = path[:depth]
    if error["type"] == "extra_forbidden":
        known = map(dashed, _SECTIONS.get(path[0], Job).model_fields)
        return f'There is no setting "{".".join(path)}". {choices(dashed(path[-1]), known)}'
    reason = error["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
    return f"{flag(*path)} is {error['input']!r}, but {reason}."
