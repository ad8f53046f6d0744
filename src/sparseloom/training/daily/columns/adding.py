"""A run's settings and schema with further columns. A day is surveyed for them as a run's first day is."""

from collections.abc import Sequence
from typing import Any

from sparseloom import notices
from sparseloom.config import defaults, derived, schedules
from sparseloom.config.column_changes import ColumnChange
from sparseloom.config.histories import items_by_history
from sparseloom.config.job import ColumnSettings, Job
from sparseloom.config.reading import history_flags, sequence_readings
from sparseloom.config.resolved import InputConfig
from sparseloom.config.whole_numbers import BUCKETS
from sparseloom.data.features.crosses import cross_name
from sparseloom.data.features.feature import Feature
from sparseloom.data.joins import Join
from sparseloom.data.retrieval import Retrieval
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices
from sparseloom.fs.files import Location
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.daily.columns.dropping import with_features
from sparseloom.training.daily.columns.flags import STORED_LISTS
from sparseloom.training.inputs import rereading
from sparseloom.training.inputs.prepare import DataPreparer, PreparedData
from sparseloom.training.resume import merged_optimizer
from sparseloom.training.state import RunState


class Addition:
    """The columns that one change adds to a run, and the flags that say how they are read."""

    def __init__(self, state: RunState, change: ColumnChange, source: Source) -> None:
        """`source` is the day with which they begin."""
        self._state = state
        self._day = change.day
        self._flags = Job.of(change.settings)
        defaults.refuse_unused(state.job.model, self._flags)

        job = state.job
        flags = self._flags
        settings: dict[str, Any] = {
            key: tuple(dict.fromkeys([*getattr(job, key), *getattr(flags, key)]))
            for key in (*STORED_LISTS, "join", "history")
        }
        settings |= {"time": job.time or flags.time, "date_order": job.date_order or flags.date_order}
        self._job = job.model_copy(update=settings)
        """The run's job with what the flags add to its lists."""

        self._crosses = [parts for parts in flags.cross if parts not in job.cross]
        self._names: list[str] = []
        """The features to survey, which are all but the crosses."""
        source.discover()
        joined = [name for side in rereading.joined_files(self._job) for name in side.columns]
        for name in change.added:
            self._ask_for(name, [*source.columns, *joined], [*change.added, *job.columns])

    def _ask_for(self, name: str, columns: Sequence[str], crossable: Sequence[str]) -> None:
        job = self._job
        if name in (*job.label, job.weight):
            raise InputError(f'--add-columns names "{name}", which is a label or the weight, and so can be no feature.')
        offered = [*columns, *derived.time_parts(job), *items_by_history(job, job.label)]
        spellings = {column.casefold(): column for column in offered}
        parts = tuple(name.split("*"))
        if name == job.time and not self._has_role(name):
            self._names += derived.time_parts(job)
        elif name.casefold() in spellings or name.removesuffix(BUCKETS).casefold() in spellings:
            self._names.append(name)
        elif name in map(cross_name, self._crosses):
            return
        elif len(parts) > 1 and all(part in crossable for part in parts):
            self._crosses.append(parts)
        else:
            unused = [column for column in offered if column not in (*job.columns, *job.label)]
            raise InputError(
                f'{self._day} has no column "{name}", which --add-columns names. {choices(name, unused or offered)} If '
                f"it begins on a later day, write {name}@DAY."
            )

    def _has_role(self, name: str) -> bool:
        return name in (*self._flags.categorical, *self._flags.numeric, *self._flags.columns)

    def apply(self, data: list[str], folder: Location, callbacks: Callbacks, taken_tables: set[str]) -> RunState:
        """Survey the day's files, and return the state with the columns. Its joined files are yet to be read again."""
        state = self._state
        job = self._job
        schema = state.encoding
        columns = dict(job.columns)
        guesses = state.guesses
        if self._names:
            preparer = DataPreparer(self._job_for_survey(), data, valid=None)
            with preparer.prepare(folder, callbacks, streams=job.no_shuffle) as prepared:
                new = self._new_features(prepared.schema)
                schema = self._with_surveyed(new, prepared)
            for feature in new:
                columns[feature.name] = self._section(feature.name, prepared.job.columns[feature.name])
            names = {feature.name for feature in new}
            guesses = guesses.model_copy(
                update={
                    "roles": [*guesses.roles, *(name for name in prepared.guessed if name in names)],
                    "unsettled": [*guesses.unsettled, *(name for name in prepared.unsettled if name in names)],
                }
            )

        schema = derived.crossed(schema, self._crosses)
        for feature in schema.features[len(columns) :]:
            section = self._flags.columns.get(feature.name, ColumnSettings())
            columns[feature.name] = self._section(feature.name, section.model_copy(update={"role": feature.role}))
            if schema.retrieval is not None:
                schema = schema.model_copy(update={"retrieval": _with_cross(schema.retrieval, feature)})

        for name in columns.keys() - job.columns.keys():
            columns[name] = self._with_own_table(name, columns[name], taken_tables)
        job = schedules.resolve(job.model_copy(update={"columns": columns}), last_step=None, previous=state.job)
        return with_features(state.model_copy(update={"guesses": guesses}), job, schema)

    def _job_for_survey(self) -> Job:
        """Return the job of a new run that has the added columns, and only those of the others that they refer to."""
        job = self._job
        histories = tuple(text for text in job.history if job.item or self._is_added_history(text))
        job = job.model_copy(update={"history": histories})

        plain = [feature.name for feature in self._state.encoding.column_features if _is_plain(feature, self._state)]
        referred_to = {*plain[:1], job.item, *(name.removesuffix(BUCKETS) for name in self._names)}
        referred_to |= {name for columns in history_flags(job) for name in columns}
        referred_to |= {reading.table for text in self._flags.sequence for reading in sequence_readings(text)}
        support = [name for name in plain if name in referred_to]

        features = (*support, *self._names)
        sections = {name: job.columns[name] for name in support} | self._flags.columns
        if job.pad is not None:  # A --pad that no column follows is refused, and none of these may be a list.
            for name in features:
                section = sections.get(name, ColumnSettings())
                sections[name] = section.model_copy(update={"pad": section.pad or job.pad})

        keys = {*(join.key for join in self._state.encoding.joins), *referred_to}
        has_time = histories or any(name in self._names for name in derived.time_parts(job))
        settings = {name: getattr(self._flags, name) for name in self._flags.model_fields_set} | {
            "features": features,
            "columns": {name: section for name, section in sections.items() if name in features or "*" not in name},
            "join": job.join,
            "history": histories,
            "time": job.time if has_time else None,
            "fold": tuple(name for name in job.fold if name in features or name in keys),
            "user_features": self._flags.user_features,
            "item_features": self._flags.item_features,
            "counts": self._flags.counts,
            "cross": (),
            "frozen": (),
            "pad": None,
            "decimal": self._state.encoding.decimal,
        }
        return job.model_copy(update=settings)

    def _is_added_history(self, text: str) -> bool:
        names = items_by_history(self._job.model_copy(update={"history": (text,)}), self._job.label)
        return any(name in self._names for name in names)

    def _new_features(self, surveyed: Schema) -> list[Feature]:
        new = [
            feature
            for feature in surveyed.features
            if feature.name not in self._job.columns and (feature.name in self._names or feature.column in self._names)
        ]
        for name in self._names:
            if name not in [feature.name for feature in surveyed.features]:
                advice = " Name it in --user-features or --item-features." if surveyed.retrieval else ""
                raise InputError(f'--add-columns names "{name}", of which {self._day} gives no feature.{advice}')
        return new

    def _with_surveyed(self, new: Sequence[Feature], prepared: PreparedData) -> Schema:
        """Return the run's schema with the new features before its crosses, and with all that those are made from."""
        schema = self._state.encoding
        surveyed = prepared.schema
        crosses = [feature for feature in schema.features if feature.crossed]
        known_histories = {history.name for history in schema.histories}
        new_histories = [history for history in surveyed.histories if history.name not in known_histories]
        time = schema.time or surveyed.time
        changes: dict[str, Any] = {
            "features": (*schema.column_features, *new, *crosses),
            "histories": (*schema.histories, *(history.model_copy(update={"time": time}) for history in new_histories)),
            "time": time,
            "joins": self._joins_with(surveyed.joins),
            "decimal": schema.decimal or surveyed.decimal,
        }
        if schema.retrieval and surveyed.retrieval:
            of_item = [feature.name for feature in new if feature.name in surveyed.retrieval.item_features]
            item_features = (*schema.retrieval.item_features, *of_item)
            changes["retrieval"] = schema.retrieval.model_copy(update={"item_features": item_features})
        return schema.model_copy(update=changes)

    def _joins_with(self, surveyed: Sequence[Join]) -> tuple[Join, ...]:
        """Return one join for each file, with the columns that the run had of it and those that the survey took."""
        sides = rereading.joined_files(self._job)
        by_file: dict[int, Join] = {}
        for join in (*self._state.encoding.joins, *surveyed):
            index = sides.index(rereading.file_of(join, sides))
            earlier = by_file.get(index, join)
            columns = tuple(dict.fromkeys([*earlier.columns, *join.columns]))
            by_file[index] = earlier.model_copy(update={"columns": columns})
        return tuple(by_file[index] for index in sorted(by_file))

    def _section(self, name: str, section: ColumnSettings) -> ColumnSettings:
        given = self._flags.columns.get(name, ColumnSettings())
        optimizer = given.optimizer and merged_optimizer(self._job.optimizer, given.optimizer)
        return section.model_copy(update={"added": True, "pad": given.pad, "optimizer": optimizer})

    def _with_own_table(self, name: str, section: ColumnSettings, taken: set[str]) -> ColumnSettings:
        """Give a column an empty table. Rows that are trained already would count at once, except under `din`."""
        table = section.table or name
        if table not in taken or section.role == "position":
            return section
        if section.role == "sequence" and section.table and self._job.model == "din":
            return section
        if section.table:
            notices.note(f'"{name}" gets a table of its own, as the rows of "{table}" would move the scores at once.')
        return section.model_copy(update={"table": f"{name}@{self._day}" if name in taken else None})


def tables_of(job: Job) -> set[str]:
    """Return the names of a job's tables."""
    return set(InputConfig.of(job).tables)


def _is_plain(feature: Feature, state: RunState) -> bool:
    is_history = any(history.name == feature.name for history in state.encoding.histories)
    return feature.source is None and feature.role != "position" and not is_history


def _with_cross(retrieval: Retrieval, cross: Feature) -> Retrieval:
    of_item = [name in (retrieval.item, *retrieval.item_features) for name in cross.crossed]
    if all(of_item):
        return retrieval.model_copy(update={"item_features": (*retrieval.item_features, cross.name)})
    if any(of_item):
        raise InputError(
            f"--cross {','.join(cross.crossed)} must be of the user's features alone, or of the item's: the towers "
            "meet only in a dot product."
        )
    return retrieval
