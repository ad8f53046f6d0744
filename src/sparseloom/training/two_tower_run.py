"""What a run with --user and --item keeps besides its rows, and how it is examined and ends."""

from collections.abc import Sequence

from sparseloom.config import defaults, two_tower
from sparseloom.config.job import Job
from sparseloom.config.tower_columns import columns_to_remember, tower_features
from sparseloom.data.dataset import IndexedDataset
from sparseloom.errors import InputError
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.store.backend import RowReader
from sparseloom.training.inputs.cataloguing import catalogue_of, without_evicted
from sparseloom.training.inputs.prepare import PreparedData
from sparseloom.training.inputs.rereading import Rejoined
from sparseloom.training.scoring import Examiner, Scorer
from sparseloom.training.state import RunState


def examiner_of(scorer: Scorer, state: RunState) -> Examiner:
    """Return what scores a run's model. Only a two-tower model's run loads the kernels that rank."""
    if state.encoding.retrieval is None:
        return scorer
    from sparseloom.training.ranking_scorer import RankingScorer

    return RankingScorer(scorer, state)


def remember(state: RunState, dataset: IndexedDataset, joined: Sequence[Rejoined], days: float = 0.0) -> None:
    """Add a log's items and users to the state's, whose counts decay by the `days` that have passed."""
    schema = state.encoding
    if schema.retrieval is None:
        return
    earlier = state.catalogue
    if earlier is not None and days:
        earlier = earlier.decayed((state.job.decay or 0.0) ** days)
    joined_items = [file.file_keys for file in joined if file.join.key == schema.retrieval.item]
    state.catalogue = catalogue_of(dataset, schema, columns_to_remember(schema, "item"), joined_items, earlier)

    user_columns = columns_to_remember(schema, "user")
    if len(user_columns) > 1:
        state.user_profiles = catalogue_of(dataset, schema, user_columns, earlier=state.user_profiles)


def inherit(state: RunState, old: RunState | None) -> None:
    """Begin with the items and the users of the run that this one starts from, if it had the same columns for them."""
    if old is None or state.job.item is None:
        return
    if old.job.item == state.job.item:
        state.catalogue = old.catalogue
    if old.job.user == state.job.user and len(columns_to_remember(state.encoding, "user")) > 1:
        state.user_profiles = old.user_profiles


def forget_evicted(state: RunState, rows: RowReader) -> None:
    """After a day, drop the items that have lost their rows, and the users who have lost their histories."""
    job = state.job
    schema = state.encoding
    if schema.retrieval is None or state.catalogue is None:
        return
    item = schema.retrieval.item
    if job.min_show is not None or job.max_idle_days is not None or job.max_rows or job.columns[item].max_rows:
        state.catalogue = without_evicted(state.catalogue, schema, rows, [job.columns[item].table or item])
    if state.user_profiles is not None and job.max_idle_days is not None:
        [history] = schema.histories
        state.user_profiles = state.user_profiles.only(history.recent(state.user_profiles.ids).lengths > 0)


def sized_for_log(job: Job, prepared: PreparedData, catalogue: Catalogue, has_valid: bool) -> Job:
    """Return a new run's job with the defaults that follow from its log, or refuse a log that can teach nothing."""
    assert prepared.dataset is not None
    source = prepared.dataset.source.name
    if catalogue.size < 2:
        raise InputError(f'"{job.item}" has just one value in {source}, so there is nothing to choose. Check --item.')

    features = tower_features(prepared.schema)
    if not (len(prepared.newest_examples) or len(features["user"]) > 1 or job.init_from):
        raise InputError(
            f'No "{job.user}" in {source} has a second event, so nothing shows which items go together. Check that '
            "--user names who did something."
        )
    if not (catalogue.counts.max() > 1 or len(features["item"]) > 1 or job.init_from):
        raise InputError(
            f'No "{job.item}" in {source} has a second event, so nothing shows who else would choose one. Check that '
            "--item names what is to be recommended."
        )
    if job.batch_size is None:
        events = two_tower.events_for_batch_size(
            rows=prepared.surveyed_rows, num_users=len(prepared.newest_examples), num_items=catalogue.size
        )
        job = job.model_copy(update={"batch_size": defaults.batch_size_for(events)})
    return two_tower.sized_for_log(
        job,
        rows=len(prepared.dataset),
        newest_events=len(prepared.newest_examples),
        num_items=catalogue.size,
        has_valid=has_valid,
    )
