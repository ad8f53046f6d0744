"""Which columns are labels and features, and of what kind: by the settings where they say, else by the data."""

import difflib
from collections.abc import Iterator, Mapping, Sequence

from sparseloom.data import criteo
from sparseloom.data.base import LABEL_NAMES, UNNAMED, Options, Role
from sparseloom.data.cells import SEPARATOR
from sparseloom.data.facts import Facts
from sparseloom.data.joins import Join, SideFile, parse_join
from sparseloom.data.numerals import word
from sparseloom.data.schema import Feature, Label, Schema, Transform
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices
from sparseloom.training.job import ColumnSettings, Job, LabelSettings

_SEQUENCE_LENGTH = 50
_LISTS = ("multi", "weighted", "sequence")


def options_of(job: Job) -> Options:
    """How a job's files are opened."""
    named = [*job.label, *job.labels, job.weight, job.group, *(job.features or ()), *job.ignore, *job.columns]
    named += job.column_names or ()
    named += [name for names in _flagged(job).values() for name in names]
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


def _flagged(job: Job) -> dict[Role, Sequence[str]]:
    return {
        "categorical": job.categorical,
        "numeric": job.numeric,
        "multi": job.multi,
        "weighted": job.weighted,
        "sequence": [each.partition(":")[0] for each in job.sequence],
    }


class Roles:
    def __init__(self, job: Job, source: Source, sides: Sequence[SideFile], needs_label: bool = True) -> None:
        self._job, self._source, self._sides = job, source, sides
        self.ignored = {*job.ignore, *(name for name, column in job.columns.items() if column.role == "ignore")}
        self._joined = self._joined_columns()
        self.everything = [*source.columns, *self._joined]
        inputs = [each for owner in (*(side.source for side in sides), source) for each in owner.inputs]
        spelled = {name.casefold(): name for name in self.everything}
        hints = {spelled.get(name.casefold(), name): role for each in inputs for name, role in each.roles.items()}
        self._tables = source.inputs[0].tables

        self.labels = list(job.label or job.labels or self._find_label(needs_label))
        flagged = {name: role for role, names in _flagged(job).items() for name in names}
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
        if needs_label or not source.inputs[0].is_nameless:
            unwanted |= {name for name in self.everything if name.startswith(UNNAMED)}
        offered = [name for name in self.everything if name not in unwanted]
        self.features = [n for n in (offered if job.features is None else job.features) if n not in self.ignored]
        if not self.features:
            raise InputError(f"{source.name} has no column left to learn from. Check --features and --ignore.")
        self._require(self.features, f"which {source.inputs[0].name} has")
        self._require(self.labels, "which is the label")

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
        named = [name for name in source.columns if name.lower() == "label"]
        named = named or [name for name in source.columns if name.lower() in LABEL_NAMES]
        if needed and source.inputs[0].is_nameless:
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
        exclusive = {**targets, **{f"--{role}": names for role, names in _flagged(job).items()}}
        _each_once({**exclusive, "--ignore": job.ignore})
        _each_once({**targets, "--features": job.features or ()})
        others = {"--features": job.features or (), "--group": list(filter(None, [job.group]))}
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
            if self._positive(name) is not None and (job.task or self._label(name).task) == "regression":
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
        return [name for name in self.features if name not in self.given]

    def _column(self, name: str) -> ColumnSettings:
        return self._job.columns.get(name, ColumnSettings())

    def _label(self, name: str) -> LabelSettings:
        return self._job.labels.get(name, LabelSettings())

    def _positive(self, label: str) -> str | None:
        given = self._job.positive or self._label(label).positive
        return None if given is None else word(given)

    def _separator(self, name: str) -> str:
        return self._column(name).separator or self._job.separator or SEPARATOR

    def _sequences(self) -> dict[str, str]:
        """What follows each --sequence's colon. If that is a column, it is spelled as the column is."""
        spelled = {name.casefold(): name for name in self.features}
        pairs = (each.partition(":")[::2] for each in self._job.sequence)
        return {name: to if to in self.features else spelled.get(to.casefold(), to) for name, to in pairs}

    def doubts(self) -> Iterator[str]:
        """A sequence may have a table of its own, so a misspelled column can't be refused."""
        sequences = self._sequences()
        meant = {*self.everything, *self._tables.values(), *(each.table for each in self._job.columns.values())}
        others = [name for name in self.features if name not in sequences]
        for name, table in sequences.items():
            if table not in meant and (near := difflib.get_close_matches(table, others, n=1, cutoff=0.7)):
                yield (
                    f'There is no column "{table}", so --sequence gives "{name}" a new table of that name. To share '
                    f'the table of "{near[0]}", write {name}:{near[0]}.'
                )

    def questions(self) -> dict[str, Facts]:
        """What a survey is to find out."""
        facts = {name: Facts("undecided") for name in self.undecided}
        for name in self.features:
            if self.given.get(name) in ("numeric", "weighted"):
                facts[name] = Facts("numbers" if self.given[name] == "numeric" else "weighted", self._separator(name))
        facts |= {name: Facts("label" if self._positive(name) is None else "words") for name in self.labels}
        return facts | ({self.weight: Facts("numbers")} if self.weight else {})

    def schema(self, facts: Mapping[str, Facts], joins: Sequence[Join]) -> Schema:
        job, features, labels = self._job, [], []
        for name in self.features:
            own, role = self._column(name), self.given.get(name) or facts[name].role
            transform: Transform | None = (own.transform or "buckets") if role == "numeric" else None
            if role == "weighted":
                if own.transform == "buckets":
                    raise InputError(f'[columns.{name}] transform must be "log" or "none" for weighted ids.')
                transform = own.transform or ("log" if facts[name]["large weight"] else "none")
            length = (own.length or _SEQUENCE_LENGTH) if role == "sequence" else None
            separator = self._separator(name) if role in _LISTS else SEPARATOR
            features.append(Feature(name=name, role=role, transform=transform, length=length, separator=separator))
        for name in self.labels:
            task, positive = job.task or self._label(name).task or facts[name].task, self._positive(name)
            labels.append(Label(name=name, task=task, only_if=self._label(name).only_if, positive=positive))
        others = {"weight": self.weight, "group": job.group, "joins": joins, "decimal": job.decimal}
        return Schema.model_validate({"features": features, "labels": labels, **others})

    def settle(self, schema: Schema) -> Job:
        """The job with the flags and the data's verdicts folded into its columns and labels."""
        job, columns, sequences = self._job, {}, self._sequences()
        for feature in schema.features:
            own, shared = self._column(feature.name), sequences.get(feature.name)
            table = (self._column(shared).table or shared) if shared else own.table or self._tables.get(feature.name)
            found = feature.model_dump(include={"role", "transform", "length"})
            separator = None if feature.separator == SEPARATOR else feature.separator
            columns[feature.name] = own.model_copy(update={**found, "table": table, "separator": separator})
        labels = {
            label.name: self._label(label.name).model_copy(update=label.model_dump(include={"task", "positive"}))
            for label in schema.labels
        }
        folded_in = dict.fromkeys((*_flagged(job), "ignore"), ()) | dict.fromkeys(("task", "positive", "separator"))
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
