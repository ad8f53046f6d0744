"""The catalogue of a log: its items as they were written, their counts and their newest values."""

from collections import Counter

import numpy as np
import pyarrow as pa

import sparseloom as sl
from sparseloom.data import indexing
from sparseloom.data.features.feature import Feature
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.store.store import backend_of
from sparseloom.training.inputs.cataloguing import catalogue_of, without_evicted

SCHEMA = Schema(
    features=(Feature(name="item", role="categorical"), Feature(name="brand", role="categorical")), labels=()
)


def catalogue(data, columns=("item",), **options):
    return catalogue_of(indexing.index(Source(data), list(columns)), SCHEMA, columns, **options)


def counts_by_item(catalogue):
    return dict(zip(catalogue.items.to_pylist(), catalogue.counts.tolist(), strict=True))


def test_text_stays_as_it_was_written(tmp_path):
    written = ["007", "7", "18446744073709551615", "123456789012345678901234567890", "Café", "-4", "7"]
    (tmp_path / "log.csv").write_text("user,item\n" + "".join(f"u,{item}\n" for item in [*written, ""]))
    found = catalogue(tmp_path / "log.csv")

    assert counts_by_item(found) == Counter(written)
    assert found.ids.tolist() == sorted(sl.ids(list(set(written))).tolist())


def test_a_long_log_gives_each_items_count_and_last_value():
    rng = np.random.default_rng(0)
    items = rng.zipf(1.3, 150_000) % 5000
    brands = pa.array(rng.integers(100, size=len(items)), mask=rng.random(len(items)) < 0.5)
    found = catalogue(pa.table({"item": items, "brand": brands}), ("item", "brand"))

    last = {item: brand for item, brand in zip(items.tolist(), brands.to_pylist(), strict=True) if brand is not None}
    assert counts_by_item(found) == Counter(items.tolist())
    assert found.cells["brand"].to_pylist() == [last.get(item) for item in found.items.to_pylist()]


def test_later_days_add_to_it_in_any_type():
    first = catalogue(pa.table({"item": [1, 2, 2], "brand": [5, 6, 6]}), ("item", "brand"))
    day = pa.table({"item": ["2", "3"], "brand": ["acme", None]})
    second = catalogue(day, ("item", "brand"), earlier=first.decayed(0.5))
    third = catalogue(pa.table({"item": ["03"]}), earlier=second)

    assert counts_by_item(second) == {1: 0.5, 2: 2, 3: 1}
    assert second.cells["brand"].to_pylist() == ["5", "acme", None]
    assert counts_by_item(third) == {"1": 0.5, "2": 2, "3": 1, "03": 1}


def test_an_item_without_a_row_is_evicted():
    store = sl.Store()
    store.table("item", 4).assign(sl.ids([1, 3]), np.ones((2, 4), np.float32))
    kept = without_evicted(catalogue(pa.table({"item": [1, 2, 3]})), SCHEMA, backend_of(store), ["item"])

    assert kept.items.to_pylist() == [1, 3]


def test_a_row_of_weight_0_is_no_event():
    dataset = indexing.index(Source(pa.table({"item": [1, 2, 2, 3], "click": [1, 0, 1, 0]})), ["item", "click"])
    found = catalogue_of(dataset, SCHEMA.model_copy(update={"weight": "click"}), ["item"])

    assert counts_by_item(found) == {1: 1, 2: 1}
