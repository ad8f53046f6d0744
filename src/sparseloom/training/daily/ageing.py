"""What the passing of a day does to the tables."""

from sparseloom.config.job import Job
from sparseloom.store.backend import Backend
from sparseloom.store.eviction import EvictionThreshold, ageing
from sparseloom.store.spec import DENSE, WAITING, WIDE
from sparseloom.training.daily.calendar import Period
from sparseloom.training.state import Day


def age_and_evict(backend: Backend, job: Job, day: Day, period: Period) -> int:
    """Let a day pass in the tables that it has used and that aren't frozen. Return how many rows that evicts."""
    specs = backend.specs
    idle = _idle_tables(job, day)
    names = []
    for name in specs:
        table = name.removeprefix(WAITING)
        if not (name.startswith(DENSE) or specs[table].frozen or table in idle):
            names.append(name)

    backend.age(names, ageing(period.days, job.decay or 0.0))
    if job.min_show is None and job.max_idle_days is None:
        return 0
    threshold = EvictionThreshold.of(job.min_show, job.max_idle_days, job.evict_both)
    evicted = backend.evict(names, threshold)
    return sum(count for name, count in zip(names, evicted, strict=True) if not name.startswith(WAITING))


def _idle_tables(job: Job, day: Day) -> set[str]:
    """Return the tables all of whose columns were blank. Such a day says nothing of which ids are still in use."""
    table_of = {name: column.table or name for name, column in job.columns.items()}
    used = {table for name, table in table_of.items() if name not in day.blank_columns}
    idle = set(table_of.values()) - used
    return idle | {table + WIDE for table in idle}
