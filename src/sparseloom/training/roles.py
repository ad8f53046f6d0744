"""Which columns are labels and features, and of what kind: by the settings where they say, else by the data."""

from collections.abc import Mapping, Sequence

from sparseloom.data import criteo
from sparseloom.data.schema import Feature, Label, Role, Schema
from sparseloom.data.source import Source
from sparseloom.data.survey import Facts
from sparseloom.data.text import UNNAMED
from sparseloom.errors import InputError, choices
from sparseloom.training.job import ColumnSettings, Job, LabelSettings

_LABEL_NAMES = ("click", "clicked", "is_click", "target", "rating")
_SEQUENCE_LENGTH = 50


class Roles:
    def __init__(self, job: Job, source: Source) -> None:
        self._job = job
        self.labels = list(job.label or job.labels or [_find_label(source)])
        self.targets = [*self.labels, *([job.weight] if job.weight is not None else [])]
        self._group = [] if job.group is None else [job.group]
        self._check_names(source)
        self.given: dict[str, Role | None] = dict.fromkeys(criteo.counts_among(source.columns), "numeric")
        """The roles that don't wait on the data."""
        ignored = set(job.ignore)
        for name, column in job.columns.items():
            if column.role == "ignore":
                ignored.add(name)
            elif column.role or column.transform:
                self.given[name] = column.role or "numeric"
        self._sequences = {column: table for column, _, table in (each.partition(":") for each in job.sequence)}
        flagged: tuple[tuple[Role, tuple[str, ...]], ...] = (
            ("categorical", job.categorical),
            ("numeric", job.numeric),
            ("multi", job.multi),
            ("sequence", tuple(self._sequences)),
        )
        self.given |= {name: role for role, names in flagged for name in names}
        offered = [name for name in source.columns if not name.startswith(UNNAMED) and name not in self.targets]
        self.features = [name for name in (offered if job.features is None else job.features) if name not in ignored]
        if not self.features:
            raise InputError(f"{source.name} has no column left to learn from. Check --features and --ignore.")
        source.require(self.features, f"which {source.inputs[0].name} has")

    def _check_names(self, source: Source) -> None:
        job = self._job
        exclusive = {
            "--label": self.labels,
            "--weight": self.targets[len(self.labels) :],
            "--categorical": job.categorical,
            "--numeric": job.numeric,
            "--multi": job.multi,
            "--sequence": [each.partition(":")[0] for each in job.sequence],
        }
        _each_once({**exclusive, "--ignore": job.ignore})
        _each_once({"--label": self.labels, "--weight": exclusive["--weight"], "--features": job.features or ()})
        for option, names in {**exclusive, "--features": job.features or (), "--group": self._group}.items():
            source.require(names, f"which {option} names")
        for option, names in {"--ignore": job.ignore, "[columns]": tuple(job.columns)}.items():
            for name in names:
                if not source.has(name):
                    source.require([name], f"which {option} names")
        for name in job.labels.keys() - self.labels:
            raise InputError(f"[labels.{name}] is not among the labels. {choices(name, self.labels)}")
        for name, label in job.labels.items():
            if label.only_if is not None and label.only_if not in self.labels[: self.labels.index(name)]:
                raise InputError(f'[labels.{name}] only_if is "{label.only_if}", which must come before it in --label.')

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.features, *self.targets, *self._group]))

    @property
    def undecided(self) -> list[str]:
        return [name for name in self.features if name not in self.given]

    @property
    def surveyed(self) -> list[str]:
        return [name for name in (*self.features, *self.targets) if self.given.get(name, "numeric") == "numeric"]

    def schema(self, facts: Mapping[str, Facts]) -> Schema:
        job, features = self._job, []
        for name in self.features:
            own, role = job.columns.get(name, ColumnSettings()), self.given.get(name) or facts[name].role
            transform = (own.transform or "buckets") if role == "numeric" else None
            length = (own.length or _SEQUENCE_LENGTH) if role == "sequence" else None
            features.append(Feature(name=name, role=role, transform=transform, length=length))
        given = {name: job.labels.get(name, LabelSettings()) for name in self.labels}
        labels = tuple(
            Label(name=name, task=job.task or own.task or facts[name].task, only_if=own.only_if)
            for name, own in given.items()
        )
        return Schema(features=tuple(features), labels=labels, weight=job.weight, group=job.group)

    def settle(self, schema: Schema) -> Job:
        """The job with the flags and the data's verdicts folded into its columns and labels."""
        job, columns = self._job, {}
        for feature in schema.features:
            own = job.columns.get(feature.name, ColumnSettings())
            shared = self._sequences.get(feature.name)
            table = (job.columns.get(shared, ColumnSettings()).table or shared) if shared else own.table
            found = {"role": feature.role, "transform": feature.transform, "length": feature.length, "table": table}
            columns[feature.name] = own.model_copy(update=found)
        labels = {
            label.name: job.labels.get(label.name, LabelSettings()).model_copy(update={"task": label.task})
            for label in schema.labels
        }
        folded_in = dict.fromkeys(("categorical", "numeric", "multi", "sequence", "ignore"), ())
        chosen = {"label": tuple(labels), "labels": labels, "features": tuple(columns), "columns": columns}
        return job.model_copy(update={**folded_in, **chosen, "task": None})


def _find_label(source: Source) -> str:
    named = [name for name in source.columns if name.lower() == "label"]
    named = named or [name for name in source.columns if name.lower() in _LABEL_NAMES]
    if len(named) != 1:
        raise InputError(
            f"Say which column of {source.name} to predict with --label, and if it has no header, name its columns "
            f"with --columns. {choices('', source.columns)}"
        )
    return named[0]


def _each_once(lists: Mapping[str, Sequence[str]]) -> None:
    owners: dict[str, str] = {}
    for option, names in lists.items():
        for name in names:
            if name in owners:
                where = f"twice in {option}" if owners[name] == option else f"in both {owners[name]} and {option}"
                raise InputError(f'The column "{name}" is {where}. Name it once.')
            owners[name] = option
