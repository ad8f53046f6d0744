"""Which columns are labels and features, and in which role: by the settings where they say, else by the data."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from sparseloom import notices
from sparseloom.config.derived import crossed_names, derived_names
from sparseloom.config.features import LIST_ROLES, NO_PADDING, PADDED_ROLES, column_section, declared_form
from sparseloom.config.histories import items_by_history
from sparseloom.config.job import ColumnSettings, Job
from sparseloom.config.label_copies import find_copies, has_a_labels_name
from sparseloom.config.labels import (
    check_label_settings,
    find_label,
    find_label_units,
    label_of,
    settled_section,
    stats_for_label,
)
from sparseloom.config.reading import SequenceFlag, history_flags, sequence_readings
from sparseloom.config.tower_columns import OF_ONE_USER, OF_THE_EVENT, event_flag
from sparseloom.config.whole_numbers import BUCKETS, ignored_buckets, wanted_buckets
from sparseloom.data.cells.ids import SEPARATOR
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.features.feature import Feature
from sparseloom.data.formats import criteo
from sparseloom.data.formats.base import UNNAMED
from sparseloom.data.join_files import SideFile
from sparseloom.data.joins import Join
from sparseloom.data.options import Role
from sparseloom.data.packing import Portable
from sparseloom.data.profiling.cell_forms import Form
from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.data.profiling.left_out import DATES, FIRST_EXAMPLES, TIMESTAMPS, find_left_out
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices

ROLES: tuple[Role, ...] = get_args(Role)
"""Each is also a setting, which lists the columns that have it."""

_SCALES = ("log", "none")
_SECOND_LABEL = "a label's name"
_COPY_OF_LABEL = "a copy of the label"
_RATING = "a rating"
_REASONS = {
    _SECOND_LABEL: "it has a label's name, and may give the label away",
    _COPY_OF_LABEL: "it says just what the label says in the first rows, and so gives the label away",
}


def named_roles(flags: Mapping[str, Any]) -> dict[str, str]:
    """Return the role of each column that the flags or a config's `[columns]` give one."""
    roles = {name: section["role"] for name, section in flags.get("columns", {}).items() if section.get("role")}
    for role in ROLES:
        for text in flags.get(role, ()):
            name = text.partition(":")[0] if role == "sequence" else text
            roles[name] = role
    return roles


class Roles(Portable):
    """The use of each column of a job's data and joined files, as far as their names and first examples tell.

    With the columns click, user, price and ts, and the flag `--numeric price`:

        labels      ["click"]               by its name
        features    ["user", "price"]
        declared    {"price": "numeric"}    so the survey decides only the role of user
        left_out    {"ts": "timestamps"}
    """

    all_columns: list[str]
    """The data's columns, and then the joined ones."""
    labels: list[str]
    weight: str | None
    features: list[str]
    declared: dict[str, Role]
    """The roles that don't wait on the survey."""
    left_out: dict[str, str]
    """The columns that are no features only because nothing names them, each with what it holds."""

    def __init__(self, job: Job, source: Source, sides: Sequence[SideFile], needs_label: bool = True) -> None:
        self._job = job
        self._source = source
        self._sides = sides
        self._ignored = {*job.ignore, *(name for name, section in job.columns.items() if section.role == "ignore")}
        self._joined = self._joined_columns()
        self.all_columns = [*source.columns, *self._joined]
        self._spellings = {name.casefold(): name for name in self.all_columns}

        self._derived = derived_names(job)
        """The features that settings may name, though they are no columns."""
        self._second_readings = self._among_second_readings(wanted_buckets(job))
        self._derived += [*self._second_readings, *self._among_second_readings(ignored_buckets(job))]

        sequences = [self._read_sequence_flag(text) for text in job.sequence]
        self._flagged: dict[Role, Sequence[str]] = {role: getattr(job, role) for role in ROLES}
        self._flagged["sequence"] = [sequence.column for sequence in sequences]
        self._flagged["numeric"] = [name for name in job.numeric if name not in self._second_readings]
        self._shared_tables = {column: self._as_spelled(table) for column, table in sequences if table}
        """What follows each --sequence's colon. If that is a column, it is spelled as the column is."""
        self._format_tables = source.readers[0].tables

        format_roles = self._format_roles()
        self.labels = [] if job.item else list(job.label or job.labels or find_label(source, needs_label))
        self.weight = job.weight or self._find_weight(format_roles)
        self._history_columns = [name for flag in history_flags(job) for name in flag]
        for name, item in items_by_history(job, self.labels).items():
            self._derived.append(name)
            # In a linear model, an item's one weight can't also say what having had it means.
            if column_section(job, name).table is None and job.model != "lr":
                self._shared_tables[name] = item
        self._check_names()
        check_label_settings(job, self.labels)

        self.declared = self._declared_roles(format_roles)
        self.features = self._wanted_features(format_roles)
        self.left_out = {}
        self._leave_out(self._second_labels())
        self._check_features()
        self._label_units: dict[str, tuple[str, ...]] = {}
        self._read_first_examples()

    @property
    def targets(self) -> list[str]:
        """The labels and the weight."""
        return [*self.labels, *_if_any(self.weight)]

    @property
    def used_columns(self) -> list[str]:
        """All that training reads, joined ones included."""
        others = [*_if_any(self._job.group), *_if_any(self._job.time), *self._history_columns]
        return list(dict.fromkeys([*self.features, *self.targets, *others]))

    @property
    def undecided(self) -> list[str]:
        """The features whose role comes from the survey."""
        return [name for name in self.features if name not in self.declared]

    def brought_by(self, side: SideFile) -> list[str]:
        """Return the columns of a joined file that are used, if only as another join's key."""
        used = {*self.used_columns, *(other.key for other in self._sides)}
        return [name for name in side.columns if name in used and name in self._joined]

    # What a survey needs, and what is made of its results.

    def declared_forms(self) -> list[Form]:
        """Return what the settings say of each feature's cells."""
        tables = self._tables_of(self.features)
        return [declared_form(self._job, name, self.declared.get(name), tables) for name in self.features]

    def key_rules(self, key: str) -> CellRules:
        """Return the rules by which a join's keys are compared, or the ids of another column that is no feature."""
        form = declared_form(self._job, key, "categorical", self._tables_of([key]))
        return form.rules.model_copy(update={"pad": None})

    def target_stats(self) -> dict[str, ColumnStats]:
        """Return the empty statistics that a survey is to collect of the labels and the weight."""
        stats = {name: stats_for_label(self._job, name, self._label_units.get(name, ())) for name in self.labels}
        if self.weight:
            stats[self.weight] = ColumnStats("numbers")
        return stats

    def schema(self, features: Sequence[Feature], stats: Mapping[str, ColumnStats], joins: Sequence[Join]) -> Schema:
        """Return the schema of the surveyed features and labels. Nothing in it is fitted yet."""
        return Schema(
            features=tuple(features),
            labels=tuple(label_of(self._job, name, stats[name]) for name in self.labels),
            weight=self.weight,
            group=self._job.group or self._job.user,
            joins=tuple(joins),
            decimal=self._job.decimal,
            is_new=True,
        )

    def check_use_of_flags(self, schema: Schema, unsettled: Sequence[str]) -> None:
        """Refuse a --fold, --pad or --separator that no column would follow. An `unsettled` one may yet do so."""
        job = self._job
        roles = {feature.name: feature.role for feature in schema.features}
        keys = [*(join.key for join in schema.joins), *self._history_columns]
        for name in job.fold:
            holds_ids = name in keys or (name in roles and roles[name] != "numeric")
            if not holds_ids:
                use = "read as numbers" if name in roles else "no feature"
                raise InputError(f'--fold names "{name}", which is {use}. Only ids can be folded.')

        if unsettled:
            return
        is_padded = job.pad is not None and job.pad.lower() != NO_PADDING
        if is_padded and not any(role in PADDED_ROLES for role in roles.values()):
            raise InputError("--pad is given, but no column holds lists of ids. Name one in --multi or --sequence.")
        has_lists = any(feature.role in LIST_ROLES or feature.vector_size for feature in schema.features)
        if job.separator is not None and not has_lists:
            raise InputError(
                "--separator is given, but no column holds lists. Name one in --multi, --weighted or --sequence. What "
                "separates a file's columns is told from its content."
            )

    def note_choices(self) -> None:
        """Say which columns are left out, and which tables are new."""
        for name, content in self.left_out.items():
            notices.note(f'"{name}" is left out, as {self._why_left_out(content)}')
        for name, spellings in self._label_units.items():
            notices.note(f'The label "{name}" is read as numbers in "{spellings[0]}".')
        if self._job.item is not None and self.weight != self._job.weight:
            notices.note(f'Only the rows in which "{self.weight}" is above 0 count as events.')
        for name, table in self._new_tables().items():
            notices.note(f'There is no column "{table}", so --sequence gives "{name}" a new table of that name.')

    def _why_left_out(self, content: str) -> str:
        """Return the rest of a note, with what the user can do about it."""
        if content == _RATING:
            return "every row counts as an event, whatever its rating. To weigh events by it, name it in --weight."
        if content == OF_THE_EVENT:
            return (
                "it isn't shown to belong to the user or to the item, and may be known only after the event. To learn "
                "from it, name it in --user-features or --item-features."
            )
        if content == OF_ONE_USER:
            return (
                "each of its values belongs to one user, as a session or an order does, so the model would learn their "
                "events by heart. To learn from it, name it in --user-features."
            )
        reason = _REASONS.get(content, f"it holds {content}, which later rows won't have")
        if self._job.item is not None and self._job.time is None:
            return f"{reason}. The rows' order is taken for the time, unless --time names a column."
        if content in (DATES, TIMESTAMPS) and self._job.time is None:
            return (
                f"{reason}. Name it in --time to validate on the newest rows and learn from its weekday and hour, or "
                "in --numeric, --categorical or --features to learn from it as it is."
            )
        return f"{reason}. To learn from it, name it in --numeric, --categorical or --features."

    def leave_out_of_towers(self, reasons: dict[str, str]) -> None:
        """Leave out the features that a survey has given to neither tower, and say so."""
        self._leave_out(reasons)
        for name, reason in reasons.items():
            notices.note(f'"{name}" is left out, as {self._why_left_out(reason)}')

    def settled_job(self, schema: Schema) -> Job:
        """Return the job with all that the flags and the survey say of columns and labels moved into their sections."""
        job = self._job
        columns = {feature.name: self._settled_section(feature) for feature in schema.features}
        labels = {label.name: settled_section(job, label) for label in schema.labels}
        moved: dict[str, Any] = dict.fromkeys((*ROLES, "ignore"), ())
        moved |= dict.fromkeys(("task", "positive", "separator"), None)
        settled = {
            "label": tuple(labels),
            "labels": labels,
            "features": tuple(columns),
            "columns": columns,
            "weight": self.weight,
            "join": tuple(side.absolute for side in self._sides),
            "on_bad_rows": "skip" if job.on_bad_rows == "skip" else None,
        }
        return job.model_copy(update=moved | settled)

    def _settled_section(self, feature: Feature) -> ColumnSettings:
        settled = {
            "role": feature.role,
            "transform": feature.transform,
            "length": feature.length,
            "table": self._table(feature.name),
            "separator": None if feature.separator == SEPARATOR else feature.separator,
        }
        return column_section(self._job, feature.name).model_copy(update=settled)

    # Choosing the columns.

    def _joined_columns(self) -> list[str]:
        joined: list[str] = []
        for side in self._sides:
            if side.key not in joined:
                self._source.require([side.key], "which --join names")
            for name in side.columns:
                is_new = not self._source.has(name) and name not in joined
                if is_new:
                    joined.append(name)
                elif self._may_be_feature(name) and not name.startswith(UNNAMED):
                    raise InputError(
                        f'{side.source.name} has a column "{name}", and so has the data. Rename one, or name it in '
                        "--ignore."
                    )
        return joined

    def _may_be_feature(self, name: str) -> bool:
        return name not in self._ignored and (self._job.features is None or name in self._job.features)

    def _is_column(self, name: str) -> bool:
        return name in self._joined or self._source.has(name)

    def _among_second_readings(self, names: Sequence[str]) -> list[str]:
        """Return the names that stand for a column's buckets, and aren't a column's own."""
        return [name for name in names if not self._is_column(name) and self._is_column(name.removesuffix(BUCKETS))]

    def _as_spelled(self, name: str) -> str:
        """Return a name as the data spells it, if it is a column's in any case of letters."""
        if name in self.all_columns:
            return name
        return self._spellings.get(name.casefold(), name)

    def _read_sequence_flag(self, text: str) -> SequenceFlag:
        readings = sequence_readings(text)
        return next((reading for reading in readings if self._is_column(reading.column)), readings[-1])

    def _format_roles(self) -> dict[str, Any]:
        """Return what the formats say of columns: a role, "weight" or "ignore". The data's has the last word."""
        roles = {}
        for source in (*(side.source for side in self._sides), self._source):
            for reader in source.readers:
                for name, role in reader.roles.items():
                    roles[self._spellings.get(name.casefold(), name)] = role
        return roles

    def _flagged_roles(self) -> dict[str, Role]:
        return {name: role for role, names in self._flagged.items() for name in names}

    def _find_weight(self, format_roles: Mapping[str, Any]) -> str | None:
        """Return the column that the format has as a weight, unless a setting has another use for it."""
        taken = {*self._ignored, *self.labels, *self._flagged_roles(), *(self._job.features or ())}
        weight = next((name for name, role in format_roles.items() if role == "weight" and name not in taken), None)
        job = self._job
        if job.item is None or weight is not None:
            return weight
        return event_flag(self._source, {*taken, *job.user_features, *job.item_features, job.item, *_if_any(job.user)})

    def _declared_roles(self, format_roles: Mapping[str, Any]) -> dict[str, Role]:
        """Return the roles by the flags, or else by `[columns]`, the format, or the names of Criteo's counts."""
        roles: dict[str, Role] = dict.fromkeys(criteo.counts_among(self._source.columns), "numeric")
        roles |= {name: role for name, role in format_roles.items() if role in ROLES}
        roles |= dict.fromkeys(self._history_columns, "categorical")
        roles |= {name.removesuffix(BUCKETS): "categorical" for name in self._second_readings}
        for name, section in self._job.columns.items():
            if section.role is None:
                if section.transform:
                    roles.setdefault(name, "numeric")
            elif section.role != "ignore":
                roles[name] = section.role
        return roles | self._flagged_roles()

    def _wanted_features(self, format_roles: Mapping[str, Any]) -> list[str]:
        """Return those that the flags ask for, or without --features all that have no other use, less the ignored."""
        if self._job.features is not None:
            added = [name for name, role in self.declared.items() if role == "position"]
            wanted = dict.fromkeys([*self._job.features, *self._job.text, *self._job.vector, *added])
            return [name for name in wanted if name not in self._ignored and name not in self._derived]
        unwanted = {*self._ignored, *self.targets, *_if_any(self._job.user)}
        unwanted |= {name for name in _if_any(self._job.time) if name not in self._flagged_roles()}
        unwanted |= {name for name, role in format_roles.items() if role == "ignore" and name not in self.declared}
        if self.labels or not self._source.readers[0].is_nameless:
            unwanted |= {name for name in self.all_columns if name.startswith(UNNAMED)}
        return [name for name in self.all_columns if name not in unwanted]

    # Leaving out the columns that would do harm.

    def _leave_out(self, contents: Mapping[str, str]) -> None:
        self.left_out |= contents
        self.features = [name for name in self.features if name not in contents]

    def _unmentioned_features(self) -> list[str]:
        """Return the features that no setting names."""
        job = self._job
        if job.features is not None:
            return []
        named = {*self.declared, *job.columns, *job.fold, *job.counts, *job.frozen, *self._shared_tables.values()}
        named |= crossed_names(job)
        named |= {*job.user_features, *job.item_features}
        return [name for name in self.features if name not in named]

    def _second_labels(self) -> dict[str, str]:
        if self._job.item is not None:
            names = [name for name in self._unmentioned_features() if name not in self._joined]
            return {name: _RATING for name in names if has_a_labels_name(name, [])}
        if not self.labels:
            return {}
        return {name: _SECOND_LABEL for name in self._unmentioned_features() if has_a_labels_name(name, self.labels)}

    def _read_first_examples(self) -> None:
        """Settle what goes by the first examples, and so is the same for `peek` and every kind of run.

        A joined file's columns are never left out. Its times and numbers belong to its keys, and so do come again.
        """
        names = [name for name in self._unmentioned_features() if name not in self._joined]
        labels = [name for name in self.labels if name not in self._joined]
        if not (names or labels):
            return
        first_examples = IndexedDataset.head(self._source, [*labels, *names], FIRST_EXAMPLES)
        if labels:
            self._label_units = find_label_units(self._job, first_examples, labels)
        if names:
            self._leave_out_by_content(first_examples, names, labels)

    def _leave_out_by_content(self, first_examples: IndexedDataset, names: list[str], labels: list[str]) -> None:
        """Leave out the copies of a label, and the columns that say only when or where an example was logged."""
        copies = find_copies(first_examples, names, labels)
        self._leave_out(self._unless_all(dict.fromkeys(copies, _COPY_OF_LABEL)))

        def head(columns: Sequence[str], count: int) -> IndexedDataset:
            return first_examples if count == FIRST_EXAMPLES else IndexedDataset.head(self._source, columns, count)

        remaining = [name for name in names if name not in self.left_out]
        partitions = {name.casefold() for reader in self._source.readers for name in reader.partitions}
        if remaining:
            self._leave_out(self._unless_all(find_left_out(head, remaining, partitions)))

    def _unless_all(self, contents: dict[str, str]) -> dict[str, str]:
        """Return the columns to leave out, or none if nothing else is there to learn from: then they must be meant."""
        return contents if len(contents) < len(self.features) else {}

    # Tables.

    def _table(self, name: str) -> str | None:
        """Return a feature's table, unless that is simply named after it."""
        shared = self._shared_tables.get(name)
        if shared:
            return column_section(self._job, shared).table or shared
        return column_section(self._job, name).table or self._format_tables.get(name)

    def _tables_of(self, names: Sequence[str]) -> dict[str, str]:
        """Return the tables of these columns, and of those that are folded."""
        return {name: self._table(name) or name for name in (*names, *self._job.fold)}

    def _new_tables(self) -> dict[str, str]:
        """Return the tables that only --sequence names, by their columns."""
        known = {*self.all_columns, *self._format_tables.values()}
        known |= {section.table for section in self._job.columns.values() if section.table}
        return {name: table for name, table in self._shared_tables.items() if table not in known}

    # Checks.

    def _check_names(self) -> None:
        """Refuse a column that the flags give two uses, or that the data doesn't have."""
        job = self._job
        targets = {"--label": self.labels, "--weight": _if_any(self.weight)}
        exclusive = {**targets, **{f"--{role}": names for role, names in self._flagged.items()}}
        _check_each_once({**exclusive, "--ignore": job.ignore})
        _check_each_once({**targets, "--features": job.features or ()})
        _check_each_once({**targets, "--time": _if_any(job.time)})
        _check_each_once({**targets, "--time": _if_any(job.time), "--history": sorted(set(self._history_columns))})
        self._check_derived_names()

        others = {"--features": job.features or (), "--group": _if_any(job.group), "--fold": job.fold}
        others["--time"] = _if_any(job.time)
        others["--user"] = _if_any(job.user)
        others["--item"] = _if_any(job.item)
        others["--history"] = self._history_columns
        for option, names in {**exclusive, **others}.items():
            self._require(names, f"which {option} names")
        # It is enough that some file has these.
        for option, names in {"--ignore": job.ignore, "[columns]": tuple(job.columns)}.items():
            self._require([name for name in names if not self._source.has(name)], f"which {option} names")

    def _check_derived_names(self) -> None:
        flagged = self._flagged_roles()
        for name in self._derived:
            if self._is_column(name) and name not in self._ignored:
                raise InputError(
                    f'--time, --cross or --history needs the name "{name}" for itself. Rename that column.'
                )
            if name in flagged:
                raise InputError(f'--{flagged[name]} names "{name}", which is made from other columns. Leave it out.')

    def _check_features(self) -> None:
        source = self._source
        if all(self.declared.get(name) == "position" for name in self.features):
            raise InputError(f"{source.name} has no column left to learn from. {self._why_no_features()}")
        self._require(self.features, f"which {source.readers[0].name} has")
        self._require(self.labels, "which is the label")
        self._check_shared_tables()
        self._check_second_readings()
        for name in self._history_columns:
            if self.declared[name] != "categorical":
                raise InputError(f'--history needs one id a row in "{name}", which is given as {self.declared[name]}.')

    def _check_second_readings(self) -> None:
        for name in self._second_readings:
            column = name.removesuffix(BUCKETS)
            role = self.declared[column] if column in self.features else "no feature"
            if role != "categorical":
                raise InputError(
                    f'"{name}" is the second reading of a column of ids, but "{column}" is {role}. For buckets alone, '
                    f"name only {column} in --numeric."
                )
            if self.declared.get(name, "numeric") != "numeric" or column_section(self._job, name).transform in _SCALES:
                raise InputError(f'"{name}" is always numeric, with buckets. Give it no other role or transform.')

    def _why_no_features(self) -> str:
        if self.left_out:
            return f"To learn from {next(iter(self.left_out))}, though it has a label's name, name it in --features."
        if self._job.features is None and any(name.startswith(UNNAMED) for name in self.all_columns):
            return "Columns without a name are left out: name them all with --columns."
        return "Check --features and --ignore."

    def _check_shared_tables(self) -> None:
        """Refuse a sequence's new table whose name is nearly a column's, since that is a slip."""
        others = [name for name in self.features if name not in self._flagged["sequence"]]
        for name, table in self._new_tables().items():
            near = difflib.get_close_matches(table, others, n=1, cutoff=0.6)
            near += [other for other in others if other.casefold().startswith(table.casefold())]
            if near:
                raise InputError(
                    f'There is no column "{table}", which --sequence names. To share the table of "{near[0]}", write '
                    f'{name}:{near[0]}. For a new table of that name, set table = "{table}" under [columns.{name}].'
                )

    def _require(self, names: Sequence[str], why: str) -> None:
        """Refuse a name that is neither derived, nor a joined column, nor in every file of the data."""
        names = [name for name in names if name not in self._derived]
        for name in names:
            if self._joined and not self._is_column(name):
                where = f"{self._source.name} and its --join files have"
                raise InputError(f'{where} no column "{name}", {why}. {choices(name, self.all_columns)}')
        self._source.require([name for name in names if name not in self._joined], why)


def _if_any(name: str | None) -> list[str]:
    return [name] if name else []


def _check_each_once(lists: Mapping[str, Sequence[str]]) -> None:
    """Refuse a column that is named twice in these flags."""
    options: dict[str, str] = {}
    for option, names in lists.items():
        for name in names:
            if name in options:
                where = f"twice in {option}" if options[name] == option else f"in both {options[name]} and {option}"
                raise InputError(f'The column "{name}" is {where}. Name it once.')
            options[name] = option
