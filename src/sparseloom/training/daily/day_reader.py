"""The one day whose files are open and indexed."""

from contextlib import ExitStack
from typing import NamedTuple

from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.source import Source
from sparseloom.fs.files import Location
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.daily import checks, past_days
from sparseloom.training.daily.calendar import Calendar, Period
from sparseloom.training.inputs import rereading
from sparseloom.training.state import Identity, RunState


class DayData(NamedTuple):
    """A day's examples, and what is remembered of its files."""

    period: Period
    stamp: str
    files: Identity
    dataset: IndexedDataset


class DayReader:
    """Keeps a day until the next is opened, so that neither its survey nor a restart has it indexed twice."""

    def __init__(self, calendar: Calendar, folder: Location, callbacks: Callbacks) -> None:
        self._calendar = calendar
        self.folder = folder
        self.callbacks = callbacks
        self._day: DayData | None = None
        self._until_next = ExitStack()

    def stamp(self, period: Period) -> str:
        """Return a day's stamp. It is taken before any reading, so a file which changes meanwhile shows as changed."""
        return past_days.stamp_of(self._calendar.files(period))

    def paths(self, period: Period) -> list[str]:
        return period.fill(self._calendar.patterns)

    def source(self, period: Period, state: RunState) -> Source:
        return rereading.open_data(state.job, state.encoding, self.paths(period))

    def open(self, period: Period, state: RunState) -> DayData:
        if self._day is None or self._day.period != period:
            self.close()
            stamp = self.stamp(period)
            source = self.source(period, state)
            checks.check_has_columns(state, source)
            files = source.identity()
            indexing = rereading.indexed(state.job, state.encoding, source, self.folder, self.callbacks)
            self._day = DayData(period, stamp, files, self._until_next.enter_context(indexing))
        return self._day

    def keep(self, day: DayData, stack: ExitStack) -> None:
        """Take over a day that has been indexed for a survey, and what is to be closed when it is over."""
        self.close()
        self._day = day
        self._until_next = stack

    def close(self) -> None:
        self._day = None
        self._until_next.close()
