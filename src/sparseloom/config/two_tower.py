"""The settings of a run with --user and --item: what they imply, what they rule out, and their defaults."""

from collections.abc import Iterator
from typing import Any

from sparseloom import notices
from sparseloom.config.job import ColumnSettings, Job, flag
from sparseloom.data.histories.history import history_name
from sparseloom.data.profiling.column_names import plain_name
from sparseloom.errors import InputError
from sparseloom.models.catalog import TWO_TOWER

SLICE_EVENTS = 512
"""The events in a default slice. Their items are each other's negatives, so fewer would make a worse model."""
FEWEST_HELD_OUT = 20
EPOCHS_WITHOUT_VALIDATION = 10

DIM = 128
DIM_OF_LARGE_CATALOGUES = 64
_LARGE_CATALOGUE = 200_000
_HIDDEN = (128,)
_INIT_STD = 0.1
_LR = 0.2
_PATIENCE = 4
_LEAST_SHARE_FOR_REFIT = 0.01
_ROWS_OF_A_QUICK_REFIT = 1_000_000
_RANKED_EVENTS = range(1024, 8193)
_SCORES_PER_VALIDATION = 1 << 28
_USUAL_EVENTS_EACH = 20
_EVENTS_OF_TWO_SLICES = 1 << 18
"""So many get a batch of two slices, and so a use for two cores."""

_USER_WORDS = ("user", "uid", "customer", "visitor", "member", "session", "reviewer")
_ITEM_WORDS = ("item", "product", "movie", "sku", "article", "track", "song", "book", "video", "asin")

_NO_LABEL = "a two-tower model has no label: every row is an event"
_RULED_OUT = {
    "label": f"{_NO_LABEL}. To weigh the events by a column, name it in --weight",
    "labels": _NO_LABEL,
    "task": _NO_LABEL,
    "positive": _NO_LABEL,
    "group": "a two-tower model has no AUC",
    "negative_rate": "a two-tower model's negatives are the other events' items",
    "counts": "a two-tower model counts no clicks",
    "position": "a two-tower model has no bias for where an item was shown",
    "holdout_rows": "what a two-tower model holds out is each user's newest event",
}


def implied(job: Job) -> Job:
    """Return a new run's job with all that --user and --item stand for, or refuse one that makes no sense."""
    if job.user is None and job.item is None:
        _check_is_no_retrieval(job)
        return job
    if job.user is None or job.item is None:
        given, missing = ("--item", "--user") if job.user is None else ("--user", "--item")
        raise InputError(f"{given} goes with {missing}: a log says who did something, and to which item.")
    mistake = next(_mistakes(job, job.user, job.item), None)
    if mistake is not None:
        raise InputError(mistake)
    _warn_if_swapped(job.user, job.item)

    history = history_name(job.item)
    columns = dict(job.columns)
    columns[history] = columns.get(history, ColumnSettings()).model_copy(update={"table": history})
    settings = {"model": TWO_TOWER, "history": (f"{job.item}:{job.user}",), "columns": columns}
    if job.features is not None:
        settings["features"] = tuple(dict.fromkeys([job.item, *job.features, *job.item_features, *job.user_features]))
    return job.model_copy(update=settings)


def _check_is_no_retrieval(job: Job) -> None:
    if job.model == TWO_TOWER:
        raise InputError(f"--model {TWO_TOWER} needs the log's columns: give --user and --item.")
    for name in ("user_features", "item_features"):
        if getattr(job, name):
            raise InputError(f"{flag(name)} goes with --user and --item.")


def _mistakes(job: Job, user: str, item: str) -> Iterator[str]:
    """Yield a message for each setting that can't go with --user and --item."""
    if user.casefold() == item.casefold():
        yield f'--user and --item both name "{item}". They must be two columns.'
    if "model" in job.model_fields_set and job.model != TWO_TOWER:
        yield (
            f"--user and --item train a {TWO_TOWER} model, so leave out --model {job.model}. For a model that predicts "
            f"a label from a user's earlier items, give --history {item}:{user} in their place."
        )
    for name, reason in _RULED_OUT.items():
        if getattr(job, name):
            yield f"{flag(name)} can't go with --user and --item, as {reason}."
    if job.device != "cpu":
        yield "A two-tower model trains on the CPU. Leave out --device."
    if job.hidden is not None and len(job.hidden) > 1:
        yield f"A two-tower model has one hidden layer, or none, and --hidden gives {len(job.hidden)} sizes."
    if 1 in (job.slice_size, job.batch_size):
        yield "An event's negatives are the others in its slice, so --batch-size and --slice-size must be above 1."
    if job.history not in ((), (f"{item}:{user}",)):
        yield "--user and --item give the model the one history that it reads. Leave out --history."
    yield from _mistakes_in_columns(job, user, item)


def _mistakes_in_columns(job: Job, user: str, item: str) -> Iterator[str]:
    for option, name in (("--user", user), ("--item", item)):
        for other in ("ignore", "numeric", "multi", "weighted", "text", "vector", "user_features", "item_features"):
            if name in getattr(job, other):
                yield f'The column "{name}" is in both {option} and {flag(other)}. Name it once.'
        for other in ("weight", "time"):
            if name == getattr(job, other):
                yield f'The column "{name}" is in both {option} and {flag(other)}. Name it once.'
    if user in (*(job.features or ()), *job.columns):
        yield f'"{user}" can\'t be a feature: a two-tower model knows a user by their history, and has no row for one.'
    for name in job.user_features:
        if name in job.item_features:
            yield f'The column "{name}" is in both --user-features and --item-features. Name it once.'

    history = history_name(item)
    for name, section in job.columns.items():
        if (name == history) != (section.table == history) and section.table is not None:
            yield f'[columns.{name}] table can\'t be "{section.table}", as the history has a table to itself.'
        if name == item and section.role not in (None, "categorical"):
            yield f'[columns.{item}] role must be "categorical", as --item names it.'


def _warn_if_swapped(user: str, item: str) -> None:
    if plain_name(user).startswith(_ITEM_WORDS) and plain_name(item).startswith(_USER_WORDS):
        notices.warn(
            f'--user is "{user}" and --item is "{item}", which look swapped. This model will recommend values of '
            f'"{item}" to each "{user}".'
        )


def most_ranked_events(num_items: int) -> int:
    """Return how many events a validation ranks the whole catalogue for. A larger catalogue gets fewer."""
    return min(max(_SCORES_PER_VALIDATION // max(num_items, 1), _RANKED_EVENTS[0]), _RANKED_EVENTS[-1])


def events_for_batch_size(*, rows: int, num_users: int, num_items: int) -> int:
    """Return how many of a log's rows count towards its default batch.

    Each slice takes some 30 MB with its histories. So that memory doesn't follow the events, more of those for the same
    users and items give more batches, and not larger ones.
    """
    return min(rows, max(_USUAL_EVENTS_EACH * max(num_users, num_items), _EVENTS_OF_TWO_SLICES))


def sized_for_log(job: Job, *, rows: int, newest_events: int, num_items: int, has_valid: bool) -> Job:
    """Return a new run's job with the share that is held out, how the run ends, and a large catalogue's dim.

    Args:
        job: Its settings.
        rows: The rows in the log.
        newest_events: How many users have more than one event. Only their newest can be held out.
        num_items: The size of the catalogue.
        has_valid: Whether the run has --valid.
    """
    settings: dict[str, Any] = {}
    if job.holdout:
        if not newest_events:
            raise InputError("No user has a second event, so --holdout has none to take. Give --epochs instead.")
        settings["holdout"] = min(job.holdout, newest_events / rows)
    elif job.holdout is None and not has_valid and (job.require or not job.epochs):
        if newest_events >= FEWEST_HELD_OUT:
            settings["holdout"] = min(newest_events, most_ranked_events(num_items)) / rows
        elif not job.epochs:
            settings["epochs"] = EPOCHS_WITHOUT_VALIDATION

    if job.patience is None and not (job.epochs or "epochs" in settings or job.no_shuffle):
        settings["patience"] = _PATIENCE
    # The held-out events are the newest, and so the most like those to come.
    holdout = settings.get("holdout", 0)
    if job.refit is None and holdout and (holdout >= _LEAST_SHARE_FOR_REFIT or rows <= _ROWS_OF_A_QUICK_REFIT):
        settings["refit"] = True
    if "dim" not in job.model_fields_set and num_items >= _LARGE_CATALOGUE:
        settings["dim"] = DIM_OF_LARGE_CATALOGUES
    return job.model_copy(update=settings)


def model_settings(job: Job) -> dict[str, Any]:
    """Return the sizes, the first weights' spread and the penalty, as far as the job leaves them open."""
    settings: dict[str, Any] = {}
    if "dim" not in job.model_fields_set:
        settings["dim"] = DIM
    for name, default in {"hidden": _HIDDEN, "init_std": _INIT_STD, "l2": 0.0}.items():
        if getattr(job, name) is None:
            settings[name] = default
    return settings


def table_defaults(batch_size: int) -> dict[str, dict[str, Any]]:
    """Return the default settings of the tables' optimizers, by name."""
    return {
        "adagrad": {"lr": _LR, "rowwise": True},
        "adam": {"lr": _LR / 20},
        "ftrl": {"lr": _LR, "beta": 1 / batch_size},
        "sgd": {"lr": _LR * batch_size / 4},
    }
