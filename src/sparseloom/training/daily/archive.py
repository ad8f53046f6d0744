"""Keeps a daily run's state small for years, by moving its older days to the pages of `checkpoint.history`."""

from pydantic import BaseModel, ValidationError

from sparseloom.checkpoint import history
from sparseloom.checkpoint.damage import damaged
from sparseloom.fs.files import Location
from sparseloom.training.state import Archive, Day, DayOutline, RunState, Validation

RECENT_DAYS = 31
"""The state always has this many of the last days."""
_DAYS_PER_PAGE = 8
_MOST_OUTLINED = 32
_HOURS_OF_A_WEEK = 7 * 24
_OUTLINED_METRICS = ("auc", "logloss", "rmse")
_FILES_LISTED = 10_000
"""The most files that the state's days list by name."""


class _Page(BaseModel):
    days: list[Day]
    validations: list[Validation]
    stamps: dict[str, str]


def put_away_old_days(state: RunState, folder: Location) -> None:
    """Move the oldest days to pages in the run's folder, as soon as they fill one."""
    while len(state.days) >= RECENT_DAYS + _DAYS_PER_PAGE:
        _put_away(state, state.days[:_DAYS_PER_PAGE], folder)

    listed = 0
    for day in reversed(state.days):
        if listed > _FILES_LISTED:
            day.files = []
        listed += day.file_count


def _put_away(state: RunState, days: list[Day], folder: Location) -> None:
    last = days[-1].day
    position = state.position
    validations = [validation for validation in position.validations if validation.day and validation.day <= last]
    stamps = {day: stamp for day, stamp in state.stamps.items() if day <= last}
    archive = state.archive or Archive(first_day=days[0].day, last_day=last)
    page = _Page(days=days, validations=validations, stamps=stamps)
    archive.last_page = history.add_page(folder, page.model_dump(mode="json"), before=archive.last_page)

    for number, day in enumerate(days, archive.days):
        scores = {key: score for key, score in day.scores.items() if key.partition("_")[0] in _OUTLINED_METRICS}
        archive.outline.append(DayOutline(number=number, scores=scores, table_rows=day.table_rows))
    hourly_rows = archive.hourly_rows | {day.day: day.rows for day in days if "T" in day.day and not day.skipped}
    archive.hourly_rows = dict(list(hourly_rows.items())[-_HOURS_OF_A_WEEK:])
    archive.days += len(days)
    archive.last_day = last
    archive.last_step = days[-1].last_step
    stride = 1 << ((archive.days - 1) // _MOST_OUTLINED).bit_length()
    archive.outline = [point for point in archive.outline if point.number % stride == 0]

    state.archive = archive
    state.days = state.days[len(days) :]
    position.validations = position.validations[len(validations) :]
    state.stamps = {day: stamp for day, stamp in state.stamps.items() if day > last}


def with_days_since(state: RunState, first: str, folder: Location) -> RunState:
    """Return a copy of the state that has its days again from before `first`, or for "", from the run's start."""
    if state.archive is None or first > state.days[0].day:
        return state
    pages: list[_Page] = []
    for _, content in history.pages_back_from(folder, state.archive.last_page):
        try:
            pages.insert(0, _Page.model_validate(content))
        except ValidationError as error:
            raise damaged(folder / "history", f"has a page that can't be read ({error.errors()[0]['msg']})") from None
        if pages[0].days[0].day < first:
            break

    days = [day for page in pages for day in page.days]
    validations = [validation for page in pages for validation in page.validations]
    stamps = {day: stamp for page in pages for day, stamp in page.stamps.items()}
    position = state.position.model_copy(update={"validations": [*validations, *state.position.validations]})
    return state.model_copy(
        update={"days": [*days, *state.days], "position": position, "stamps": stamps | state.stamps}
    )
