"""Which columns are labels and features, and of what kind: by the settings where they say, else by the data."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from sparseloom import notices
from sparseloom.config.features import NO_PADDING, declared_form, missing_words
from sparseloom.config.job import ColumnSettings, Job, LabelSettings
from sparseloom.data.cells.ids import SEPARATOR
from sparseloom.data.cells.numbers import word
from sparseloom.data.cells.rules import MISSING, CellRules, numbers_among
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.formats import criteo
from sparseloom.data.formats.base import LABEL_NAMES, UNNAMED
from sparseloom.data.formats.options import Options
from sparseloom.data.joins import Join, SideFile, parse_join
from sparseloom.data.options import Role, Task
from sparseloom.data.profiling.cell_forms import Form
from sparseloom.data.profiling.column_names import plain_name
from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.data.profiling.left_out import find_left_out
from sparseloom.data.schema import Feature, Label, Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices

_SECOND_LABEL = "a label's name"


def options_of(job: Job) -> Options:
    """How a job's files are opened."""
    named = [*job.label, *job.labels, job.weight, job.group, *(job.features or ()), *job.ignore, *job.columns]
    named += job.column_names or ()
    named += [*job.categorical, *job.numeric, *job.multi, *job.weighted, *job.fold]
    named += [column for given in job.sequence for column, _ in _cuts(given)]
    named += [parse_join(each).key for each in job.join]
    return Options(
        format=job.format,
        names=job.column_names,
        known=list(filter(None, named)),
        skip_bad_rows=job.on_bad_rows == "skip",
        encoding=job.encoding,
        legacy_encoding=job.legacy_encoding,
        escape=job.escape,
        file_order=job.file_order or "natural",
        int96_unit=job.int96_unit or "us",
    )


def _cuts(given: str) -> list[tuple[str, str]]:
    """Return each way to read COLUMN or COLUMN:TABLE, with the longest column first. Either name may have colons."""
    colons = [place for place, letter in enumerate(given) if letter == ":"]
    return [(given, ""), *((given[:place], given[place + 1 :]) for place in reversed(colons))]


def _column_and_table(given: str, is_column: Callable[[str], bool]) -> tuple[str, str]:
    cuts = _cuts(given)
    return next((cut for cut in cuts if is_column(cut[0])), cuts[-1])


class Roles:
    def __init__(self, job: Job, source: Source, sides: Sequence[SideFile], needs_label: bool = True) -> None:
        self._job, self._source, self._sides = job, source, sides
        self.ignored = {*job.ignore, *(name for name, column in job.columns.items() if column.role == "ignore")}
        self._joined = self._joined_columns()
        self.everything = [*source.columns, *self._joined]
        inputs = [each for owner in (*(side.source for side in sides), source) for each in owner.readers]
        spelled = {name.casefold(): name for name in self.everything}
        hints = {spelled.get(name.casefold(), name): role for each in inputs for name, role in each.roles.items()}
        self._tables = source.readers[0].tables

        sequences = [_column_and_table(given, self._is_column) for given in job.sequence]
        self._flagged: dict[Role, Sequence[str]] = {
            "categorical": job.categorical,
            "numeric": job.numeric,
            "multi": job.multi,
            "weighted": job.weighted,
            "sequence": [name for name, _ in sequences],
        }
        self._shared_tables = {
            name: table if table in self.everything else spelled.get(table.casefold(), table)
            for name, table in sequences
            if table
        }
        """What follows each --sequence's colon. If that is a column, it is spelled as the column is."""

        self.labels = list(job.label or job.labels or self._find_label(needs_label))
        flagged = {name: role for role, names in self._flagged.items() for name in names}
        taken = {*self.ignored, *self.labels, *flagged, *(job.features or ())}
        self.weight = job.weight or next((n for n, role in hints.items() if role == "weight" and n not in taken), None)
        self.targets = [*self.labels, *filter(None, [self.weight])]
        self._check_names()

        self.given: dict[str, Role] = dict.fromkeys(criteo.counts_among(source.columns), "numeric")
        """The roles that don't wait on the data."""
        self.given |= {name: role for name, role in hints.items() if role != "ignore" and role != "weight"}
        for name, column in job.columns.items():
            if column.role != "ignore" and (column.role or (column.transform and name not in self.given)):
                self.given[name] = column.role or "numeric"
        self.given |= flagged
        unwanted = {
            *self.targets,
            *(name for name, role in hints.items() if role == "ignore" and name not in self.given),
        }
        if self.labels or not source.readers[0].is_nameless:
            unwanted |= {name for name in self.everything if name.startswith(UNNAMED)}
        offered = [name for name in self.everything if name not in unwanted]
        self.features = [n for n in (offered if job.features is None else job.features) if n not in self.ignored]
        self.left_out: dict[str, str] = {}
        """The columns that are no features only because nothing names them, each with what it holds."""
        if self.labels:
            self._leave_out({name: _SECOND_LABEL for name in self._unnamed() if plain_name(name) in LABEL_NAMES})
        if not self.features:
            raise InputError(f"{source.name} has no column left to learn from. {self._why_no_features()}")
        self._require(self.features, f"which {source.readers[0].name} has")
        self._require(self.labels, "which is the label")
        self._check_shared_tables()
        self._leave_out(self._times_and_row_numbers())

    def _is_column(self, name: str) -> bool:
        return name in self._joined or self._source.has(name)

    def _why_no_features(self) -> str:
        if self.left_out:
            return f"To learn from {next(iter(self.left_out))}, though it has a label's name, name it in --features."
        if any(name.startswith(UNNAMED) for name in self.everything) and self._job.features is None:
            return "Columns without a name are left out: name them all with --columns."
        return "Check --features and --ignore."

    def _unnamed(self) -> list[str]:
        """Return the features that no setting names."""
        job = self._job
        named = {*self.given, *job.columns, *job.fold, *job.counts, *job.frozen, *self._shared_tables.values()}
        return [name for name in self.features if name not in named] if job.features is None else []

    def _times_and_row_numbers(self) -> dict[str, str]:
        """Go by the first rows, so that `peek` and every kind of run leave out the same columns.

        A joined file's times and numbers belong to its keys, and so do come again.
        """
        names = [name for name in self._unnamed() if name not in self._joined]
        if not names:
            return {}
        partitions = {name.casefold() for each in self._source.readers for name in each.partitions}
        contents = find_left_out(partial(IndexedDataset.head, self._source), names, partitions)
        # With nothing else to learn from, they must be meant.
        return contents if len(contents) < len(self.features) else {}

    def _leave_out(self, contents: Mapping[str, str]) -> None:
        self.left_out |= contents
        self.features = [name for name in self.features if name not in contents]

    def note_choices(self) -> None:
        """Say which columns are left out, and which tables are new."""
        for name, content in self.left_out.items():
            reason = f"it holds {content}, which later rows won't have"
            if content == _SECOND_LABEL:
                reason = "it has a label's name, and may give the label away"
            notices.note(
                f'"{name}" is left out, as {reason}. To learn from it, name it in --numeric, --categorical or '
                "--features."
            )
        for name, table in self._new_tables().items():
            notices.note(f'There is no column "{table}", so --sequence gives "{name}" a new table of that name.')

    def _new_tables(self) -> dict[str, str]:
        """Return the tables that only --sequence names, by their columns."""
        known = {*self.everything, *self._tables.values(), *(column.table for column in self._job.columns.values())}
        return {name: table for name, table in self._shared_tables.items() if table not in known}

    def _check_shared_tables(self) -> None:
        """A sequence may have a table of its own, but one that is nearly a column's is a slip."""
        others = [name for name in self.features if name not in self._flagged["sequence"]]
        for name, table in self._new_tables().items():
            near = difflib.get_close_matches(table, others, n=1, cutoff=0.6)
            near += [other for other in others if other.casefold().startswith(table.casefold())]
            if near:
                raise InputError(
                    f'There is no column "{table}", which --sequence names. To share the table of "{near[0]}", write '
                    f'{name}:{near[0]}. For a new table of that name, set table = "{table}" under [columns.{name}].'
                )

    def _joined_columns(self) -> list[str]:
        joined: list[str] = []
        for side in self._sides:
            if side.key not in joined:
                self._source.require([side.key], "which --join names")
            for name in side.columns:
                wanted = name not in self.ignored and (self._job.features is None or name in self._job.features)
                if not (self._source.has(name) or name in joined):
                    joined.append(name)
                elif wanted and not name.startswith(UNNAMED):
                    raise InputError(
                        f'{side.source.name} has a column "{name}", and so has the data. Rename one, or name it in '
                        "--ignore."
                    )
        return joined

    def _require(self, names: Sequence[str], why: str) -> None:
        for name in names:
            if self._joined and name not in self._joined and not self._source.has(name):
                where = f"{self._source.name} and its --join files have"
                raise InputError(f'{where} no column "{name}", {why}. {choices(name, self.everything)}')
        self._source.require([name for name in names if name not in self._joined], why)

    def _find_label(self, needed: bool) -> list[str]:
        source = self._source
        named = [name for name in source.columns if plain_name(name) == "label"]
        named = named or [name for name in source.columns if plain_name(name) in LABEL_NAMES]
        if needed and source.readers[0].is_nameless:
            raise InputError(f"{source.name} has no header. Name its columns with --columns, and one with --label.")
        if needed and not named and len(source.columns) == 1:
            raise InputError(
                f"{source.name} reads as one column, so it has no --label to predict. Separate its cells with commas "
                f"or tabs, or if it is libsvm or the like, pass --format. {choices('', source.columns)}"
            )
        if needed and len(named) != 1:
            raise InputError(
                f"Say which column of {source.name} to predict with --label, and if it has no header, name its columns "
                f"with --columns. {choices('', source.columns)}"
            )
        return named if len(named) == 1 else []

    def _check_names(self) -> None:
        job, targets = self._job, {"--label": self.labels, "--weight": self.targets[len(self.labels) :]}
        exclusive = {**targets, **{f"--{role}": names for role, names in self._flagged.items()}}
        _each_once({**exclusive, "--ignore": job.ignore})
        _each_once({**targets, "--features": job.features or ()})
        others = {"--features": job.features or (), "--group": list(filter(None, [job.group])), "--fold": job.fold}
        for option, names in {**exclusive, **others}.items():
            self._require(names, f"which {option} names")
        for option, names in {"--ignore": job.ignore, "[columns]": tuple(job.columns)}.items():
            self._require([name for name in names if not self._source.has(name)], f"which {option} names")
        for name in job.labels.keys() - self.labels:
            raise InputError(f"[labels.{name}] is not among the labels. {choices(name, self.labels)}")
        for name, label in job.labels.items():
            if label.only_if is not None and label.only_if not in self.labels[: self.labels.index(name)]:
                raise InputError(f'[labels.{name}] only_if is "{label.only_if}", which must come before it in --label.')
        for name in self.labels:
            if self._positive(name) is not None and self.declared_task(name) == "regression":
                raise InputError(f'--positive makes the label "{name}" binary, so its --task can\'t be regression.')

    @property
    def columns(self) -> list[str]:
        """All that are used, joined ones included."""
        return list(dict.fromkeys([*self.features, *self.targets, *filter(None, [self._job.group])]))

    def brought_by(self, side: SideFile) -> list[str]:
        used = {*self.columns, *(each.key for each in self._sides)}
        return [name for name in side.columns if name in used and name in self._joined]

    @property
    def undecided(self) -> list[str]:
        """The features whose role comes from the data."""
        return [name for name in self.features if name not in self.given]

    def _column(self, name: str) -> ColumnSettings:
        return self._job.columns.get(name, ColumnSettings())

    def _label(self, name: str) -> LabelSettings:
        return self._job.labels.get(name, LabelSettings())

    def _positive(self, label: str) -> str | None:
        given = self._job.positive or self._label(label).positive
        return None if given is None else word(given)

    def declared_task(self, label: str) -> Task | None:
        return self._job.task or self._label(label).task

    def _table(self, name: str) -> str | None:
        """Return a feature's table, unless that is simply named after it."""
        if shared := self._shared_tables.get(name):
            return self._column(shared).table or shared
        return self._column(name).table or self._tables.get(name)

    def declared_forms(self) -> list[Form]:
        tables = self._tables_of(self.features)
        return [declared_form(self._job, name, self.given.get(name), tables) for name in self.features]

    def key_rules(self, key: str) -> CellRules:
        """Return the rules by which a join's keys are compared."""
        rules = declared_form(self._job, key, "categorical", self._tables_of([key])).rules
        return rules.model_copy(update={"pad": None})

    def _tables_of(self, names: Sequence[str]) -> dict[str, str]:
        """Return the tables of these columns, and of those that are folded."""
        return {name: self._table(name) or name for name in (*names, *self._job.fold)}

    def _label_rules(self) -> CellRules:
        """A number in --missing, such as -1, is a value like any other in a label."""
        words = missing_words(self._job)
        return CellRules(missing_numbers=(*MISSING, *(each for each in words if each not in numbers_among(words))))

    def target_questions(self) -> dict[str, ColumnStats]:
        """Return what a survey is to find out about the labels and the weight."""
        facts = {
            name: ColumnStats("label" if self._positive(name) is None else "words", rules=self._label_rules())
            for name in self.labels
        }
        return facts | ({self.weight: ColumnStats("numbers")} if self.weight else {})

    def schema(self, features: Sequence[Feature], facts: Mapping[str, ColumnStats], joins: Sequence[Join]) -> Schema:
        labels = [
            Label(
                name=name,
                task=self.declared_task(name) or facts[name].task,
                only_if=self._label(name).only_if,
                positive=self._positive(name),
                rules=self._label_rules(),
            )
            for name in self.labels
        ]
        return Schema(
            features=tuple(features),
            labels=tuple(labels),
            weight=self.weight,
            group=self._job.group,
            joins=tuple(joins),
            decimal=self._job.decimal,
            is_new=True,
        )

    def check_use_of_flags(self, schema: Schema, unsettled: Sequence[str]) -> None:
        """Refuse a --fold or a --pad that no column would follow. An `unsettled` one may yet do so."""
        roles = {feature.name: feature.role for feature in schema.features}
        keys = [join.key for join in schema.joins]
        for name in self._job.fold:
            if roles.get(name, "numeric") == "numeric" and name not in keys:
                use = "read as numbers" if name in roles else "no feature"
                raise InputError(f'--fold names "{name}", which is {use}. Only ids can be folded.')
        has_lists = unsettled or {"multi", "sequence"} & set(roles.values())
        if (self._job.pad or NO_PADDING).lower() != NO_PADDING and not has_lists:
            raise InputError("--pad is given, but no column holds lists of ids. Name one in --multi or --sequence.")

    def settle(self, schema: Schema) -> Job:
        """The job with the flags and the data's verdicts folded into its columns and labels."""
        job, columns = self._job, {}
        for feature in schema.features:
            found = feature.model_dump(include={"role", "transform", "length"})
            found["table"] = self._table(feature.name)
            found["separator"] = None if feature.separator == SEPARATOR else feature.separator
            columns[feature.name] = self._column(feature.name).model_copy(update=found)
        labels = {
            label.name: self._label(label.name).model_copy(update=label.model_dump(include={"task", "positive"}))
            for label in schema.labels
        }
        folded_in = dict.fromkeys((*self._flagged, "ignore"), ()) | dict.fromkeys(("task", "positive", "separator"))
        chosen = {"label": tuple(labels), "labels": labels, "features": tuple(columns), "columns": columns}
        read = {"weight": self.weight, "join": tuple(side.absolute for side in self._sides)}
        read["on_bad_rows"] = "skip" if job.on_bad_rows == "skip" else None
        return job.model_copy(update={**folded_in, **chosen, **read})


def _each_once(lists: Mapping[str, Sequence[str]]) -> None:
    owners: dict[str, str] = {}
    for option, names in lists.items():
        for name in names:
            if name in owners:
                where = f"twice in {option}" if owners[name] == option else f"in both {owners[name]} and {option}"
                raise InputError(f'The column "{name}" is {where}. Name it once.')
            owners[name] = option
