"""What the settings say of whole numbers: that they are ids, or that they are read as a quantity too.

A column with both readings is the feature `NAME`, of its ids, and the feature `NAME:buckets`.
"""

from collections.abc import Collection

from sparseloom.config.job import Job
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.features.feature import Feature
from sparseloom.data.features.time import TimeColumn
from sparseloom.data.formats import criteo
from sparseloom.data.profiling.quantities import Reading

BUCKETS = ":buckets"


def buckets_of(feature: Feature, dates: TimeColumn | None) -> Feature:
    """Return the second reading of a column of ids, which are numbers or else `dates`. It still lacks its edges."""
    rules = CellRules(missing_numbers=feature.rules.missing_numbers)
    return Feature(
        name=feature.name + BUCKETS, source=feature.name, role="numeric", transform="buckets", rules=rules, dates=dates
    )


def wanted_buckets(job: Job) -> list[str]:
    """Return the names that end in `BUCKETS`, and that some setting has a use for."""
    names = [*job.numeric, *(job.features or ()), *job.columns, *job.counts, *job.frozen]
    names += [name for cross in job.cross for name in cross]
    unwanted = ignored_buckets(job)
    return [name for name in dict.fromkeys(names) if name.endswith(BUCKETS) and name not in unwanted]


def ignored_buckets(job: Job) -> list[str]:
    """Return the names that end in `BUCKETS`, and that the settings leave out."""
    names = [*job.ignore, *(name for name, section in job.columns.items() if section.role == "ignore")]
    return [name for name in names if name.endswith(BUCKETS)]


def declared_readings(
    job: Job, features: Collection[str], columns: Collection[str], join_keys: Collection[str]
) -> dict[str, Reading]:
    """Return the readings that the settings give or imply, for those of the data's `columns` that are `features`."""
    tables = [section.table for section in job.columns.values() if section.table]
    tables += [text.rpartition(":")[2] for text in job.sequence]
    uses_as_ids = {
        "one of Criteo's tokens": criteo.TOKENS if criteo.counts_among(columns) else [],
        "a join's key": join_keys,
        "the groups of GAUC": [job.group] if job.group else [],
        "folded": job.fold,
        "counted": job.counts,
        "frozen": [*job.frozen, *(name for name, section in job.columns.items() if section.frozen)],
        "its table is shared": [*tables, *(name for name, section in job.columns.items() if section.table)],
        "its buckets are left out": [name.removesuffix(BUCKETS) for name in ignored_buckets(job)],
    }
    reasons = {name.casefold(): reason for reason, names in uses_as_ids.items() for name in names}
    wanted = wanted_buckets(job)

    readings = {}
    for name in features:
        if name + BUCKETS in features:
            readings[name] = Reading("ids", "another column has the name of its buckets")
        elif name + BUCKETS in wanted:
            readings[name] = Reading("both", "its buckets are asked for")
        elif name.casefold() in reasons:
            readings[name] = Reading("ids", reasons[name.casefold()])
    return readings
