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


class Roles:
    def __init__(self, job: Job, source: Source) -> None:
        self._job = job
        self.labels = list(job.label or job.labels or [_find_label(source)])
        self.targets = [*self.labels, *([job.weight] if job.weight is not None else [])]
        self._check_names(source)
        self.given: dict[str, Role | None] = dict.fromkeys(criteo.counts_among(source.columns), "numeric")
        """The roles that don't wait on the data."""
        ignored = set(job.ignore)
        for name, column in job.columns.items():
            if column.role == "ignore":
                ignored.add(name)
            elif column.role or column.transform:
                self.given[name] = column.role or "numeric"
        flagged: tuple[tuple[Role, tuple[str, ...]], ...] = (
            ("categorical", job.categorical),
            ("numeric", job.numeric),
            ("multi", job.multi),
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
        }
        _each_once({**exclusive, "--ignore": job.ignore})
        _each_once({"--label": self.labels, "--weight": exclusive["--weight"], "--features": job.features or ()})
        for option, names in {**exclusive, "--features": job.features or ()}.items():
            source.require(names, f"which {option} names")
        for option, names in {"--ignore": job.ignore, "[columns]": tuple(job.columns)}.items():
            for name in names:
                if not source.has(name):
                    source.require([name], f"which {option} names")
        for name in job.labels.keys() - self.labels:
            raise InputError(f"[labels.{name}] is not among the labels. {choices(name, self.labels)}")

    @property
    def columns(self) -> list[str]:
        return [*self.features, *self.targets]

    @property
    def undecided(self) -> list[str]:
        return [name for name in self.features if name not in self.given]

    @property
    def surveyed(self) -> list[str]:
        return [name for name in self.columns if self.given.get(name, "numeric") == "numeric"]

    def schema(self, facts: Mapping[str, Facts]) -> Schema:
        job, features = self._job, []
        for name in self.features:
            role, transform = (
                self.given.get(name) or facts[name].role,
                job.columns.get(name, ColumnSettings()).transform,
            )
            features.append(
                Feature(name=name, role=role, transform=(transform or "buckets") if role == "numeric" else None)
            )
        tasks = {
            name: job.task or job.labels.get(name, LabelSettings()).task or facts[name].task for name in self.labels
        }
        labels = tuple(Label(name=name, task=task) for name, task in tasks.items())
        return Schema(features=tuple(features), labels=labels, weight=job.weight)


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
