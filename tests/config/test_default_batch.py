"""The default batch, which follows from the data's size."""

import pytest

from sparseloom.config import defaults
from sparseloom.config.job import Job
from sparseloom.data.features.feature import Feature
from sparseloom.data.label import Label
from sparseloom.data.schema import Schema

SCHEMA = Schema(features=[Feature(name="id", role="categorical")], labels=[Label(name="y", task="binary")])


def resolved(examples, **flags):
    return defaults.resolve(Job.of(flags), SCHEMA, examples, examples, has_valid=False)


@pytest.mark.parametrize("model", ["lr", "deepfm", "dcnv2"])
@pytest.mark.parametrize("examples", [34 * 10**6, 10**8, 10**9, 10**10])
def test_large_data_has_a_slice_for_each_of_64_workers_on_any_layout(examples, model):
    job = resolved(examples, model=model)
    assert job.batch_size == 64 * job.slice_size
    on_workers = resolved(examples, model=model, workers=3, shards=2, threads=1)
    assert (on_workers.batch_size, on_workers.slice_size) == (job.batch_size, job.slice_size)


def test_only_a_model_without_layers_gets_the_smallest_slices():
    assert [resolved(10**7, model=model).slice_size for model in ("lr", "fm", "deepfm")] == [128, 128, 256]


def test_smaller_data_and_a_given_batch_keep_the_usual_slice():
    assert (resolved(5 * 10**6).batch_size, resolved(5 * 10**6).slice_size) == (4096, 512)
    assert resolved(10**7, batch_size=8192).slice_size == 512
    assert resolved(10**7, slice_size=300).slice_size == 300


def test_a_day_that_is_much_larger_gets_its_slices_too():
    small = resolved(10**6, model="fm")
    grown = defaults.resized(small, SCHEMA, 10**6, 10**7, given=())
    assert (grown.batch_size, grown.slice_size) == (8192, 128)
    assert defaults.resized(small, SCHEMA, 10**6, 10**7, given=["slice_size"]).slice_size == 512
