"""`predict`, `serve` and an export read cells by the rules that the model was trained with."""

import json
import runpy
import unicodedata
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from support import STORED_RUNS, assert_same_bits, train, write_csv
from support.served import predict, serving

from sparseloom.checkpoint.migration import migrate
from sparseloom.data.cells import ids
from sparseloom.data.features.feature import Feature
from sparseloom.export.exporter import export

Exported = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "onnx_predict.py"))["Model"]

CLEAN = {
    "user": None,
    "shop": 1013,
    "city": "málaga",
    "name": "São Paulo",
    "mass": 1212.5,
    "age": None,
    "profit": -123456.5,
    "fee": None,
    "seen": [4, 8],
    "tags": ["it's", "é"],
    "vector": [0.5, -1.0],
    "scores": [None, 0.25, 2.0],
    "since": "2026-01-01 10:00:00",
    "born": "1965-06-01",
    "joined": "2026-01-21",
    "c1": 250,
    "c2": None,
}
MESSY = {
    "user": ["NULL", -999, "Unknown"],
    "shop": ["1,013", "1\N{NO-BREAK SPACE}013"],
    "city": ["MÁLAGA.", unicodedata.normalize("NFD", "Málaga")],
    "name": [unicodedata.normalize("NFD", "São\N{NO-BREAK SPACE}Paulo")],
    "mass": ["1212.5 kg", "1 212,5KG", "\N{FULLWIDTH DIGIT ONE}212.5"],
    "age": ["\N{EM DASH}", -999.0, "unknown"],
    "profit": ["($123,456.50)", " $(123,456.50)", "$ 123 456,5-", "-$1,23,456.50", "-123\u2019456.5"],
    "fee": [" $-  ", "$ -"],
    "seen": ["[4, 8, 0, 0]", "[4. 8. 0.]", [4, 8, 0], "4|NULL|8", "[np.int64(4), np.int64(8)]"],
    "tags": ["[\"it's\", 'é', None]", '["it\'s", "\\u00e9"]', "it's|é"],
    "vector": ["[ 0.5 -1. ]", "[0.5, -1]"],
    "scores": ["[nan, 0.25, 2]", "[None, 0.25, 2.0]", "|0.25|2"],
    "since": ["2026-01-01T10:00:00.000Z", "2026-01-01 10:00:00+00:00"],
    "born": ["1965-06-01T02:00:00+02:00", 19650601],
    "joined": ["2026-01-21T00:00:00.000Z", "2026-01-21 00:00:00"],
    "c1": ["250", 250.0, "2.5E2"],
    "c2": ["guest", "1e30", "NULL"],
}


def training_rows(count):
    rng = np.random.default_rng(0)
    return [
        {
            "label": int(rng.integers(2)),
            "user": int(rng.integers(9)),
            "shop": int(rng.integers(1010, 1015)),
            "city": rng.choice(["Málaga", "Oslo"]),
            "name": rng.choice(["São Paulo", "Lima"]),
            "mass": f"{rng.uniform(0, 2000):.1f} kg",
            "age": rng.uniform(0, 90),
            "profit": f"$({row * 997.25:,.2f})" if row % 2 else f"${row * 997.25:,.2f}",
            "fee": "$ -" if row % 3 else f"$ {row}.50",
            "scores": [None if rng.random() < 0.2 else score for score in rng.normal(size=3)],
            "c1": 10 * (row % 50),  # These are read both as ids and as quantities.
            "c2": row % 40,
            "seen": [*rng.integers(1, 9, size=row % 5).tolist(), 0, 0, 0, 0, 0][:5],
            "tags": rng.choice(["it's", "é", "x"], size=2).tolist(),
            "vector": rng.normal(size=2).tolist(),
            "born": f"{1940 + row % 60}-03-15",
            "joined": f"2026-0{1 + row % 2}-{1 + row % 27:02}",  # Ids, and quantities too.
            "since": f"2026-01-01 1{row % 2}:00:00",
        }
        for row in range(count)
    ]


def test_every_spelling_gives_the_clean_row_s_prediction_everywhere(tmp_path):
    sizes = pa.table({"city": ["MÁLAGA", "oslo"], "size": ["[0.5, 2.5]", "[1.5, 3.5]"], "area": ["3.5 km", "9.5 km"]})
    sizes = sizes.append_column("founded", [["25/03/1801", "03/04/1924"]])
    model = train(
        pa.Table.from_pylist(training_rows(200)),
        join=f"{write_csv(sizes, tmp_path / 'cities.csv')}:city",
        missing="unknown,-999",
        fold="city",
        categorical="since",
        numeric="born,founded",
        model="lr",
        epochs=2,
        publish_anyway=True,
        out=tmp_path / "run",
    )
    rows = [CLEAN, *(CLEAN | {name: cell} for name, spellings in MESSY.items() for cell in spellings)]
    rows += [CLEAN | {name: None} for name, cell in CLEAN.items() if cell is not None]
    alike = 1 + sum(map(len, MESSY.values()))

    expected = []
    for row in rows:
        (tmp_path / "row.jsonl").write_text(json.dumps(row))
        expected += model.predict(tmp_path / "row.jsonl").tolist()
    assert set(expected[:alike]) == {expected[0]}
    assert expected[0] not in expected[alike:]

    with serving(tmp_path / "run") as client:
        assert_same_bits(np.float32(predict(client, rows)["predictions"]), np.float32(expected))
    export(tmp_path / "run", tmp_path / "out")
    np.testing.assert_allclose(Exported(tmp_path / "out").predict(rows)[:, 0], expected, rtol=0, atol=1e-6)


def test_a_model_of_format_1_keeps_its_rules():
    manifest = json.loads(next((STORED_RUNS / "v1").rglob("manifest.json")).read_text())
    migrate(manifest)
    rules = Feature(**manifest["run"]["encoding"]["features"][0]).rules

    texts = ["NULL", "Cafe\N{COMBINING ACUTE ACCENT}", "0E-10", "2026-01-01T10:00:00Z", "1,013", "[4", "8]"]
    hashes = [xxhash.xxh64_intdigest(text.encode()) for text in texts]
    assert ids.to_bags(pa.array([*texts[:-2], "[4|8]"]), "|", rules).ids.tolist() == hashes
    key = uuid.UUID(int=7).bytes
    assert ids.to_id(pa.array([key], pa.binary(16)).cast(pa.uuid()), rules).ids == [xxhash.xxh64_intdigest(key)]
    with pytest.raises(ids.BadCell):
        Feature(name="x", role="numeric", transform="log", rules=rules).encode(pa.array(["\N{EM DASH}"]))
