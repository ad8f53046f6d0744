"""`predict`, `serve` and the export under the example give one answer, and what an export holds."""

import ast
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import assert_same_bits, click_table, command, train, write_csv
from support.served import predict, serving

import sparseloom as sl
from sparseloom.export.exporter import export
from sparseloom.models.catalog import BUILT_IN
from sparseloom.tools import ranges

EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_predict.py"
Exported = runpy.run_path(str(EXAMPLE))["Model"]

SHOPS = ["007", "True", 260, -4, 2**53, 2**53 + 1, 2**64 - 1, -(2**63), "é☃", 1.5, 10**10, "1e10", 2**64, "a:b"]
SPELLINGS = [" 007\t", True, "TRUE", "260.0", 260.0, "260,0", str(2**53 + 1), -1, "1e+10", "1.0E10", "nan", "", "new"]


class Own(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        width = sum(shape[-1] for shape in shapes.values())
        self.norm, self.recurrent = sl.nn.GlobalNorm(width), torch.nn.Linear(4, 4)
        self.top = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(width, 6), torch.nn.GELU())
        self.out = torch.nn.Linear(6, 1)
        self.register_buffer("fading", 0.7 ** torch.arange(float(shapes["history"][0]))[:, None])

    def forward(self, features):
        history = self.recurrent((features["history"] * self.fading).sum(1)) / (
            1 + features.lengths["history"][:, None]
        )
        others = [each for name, each in features.items() if name != "history"]
        return self.out(self.top(self.norm(torch.cat([history, *others], dim=1))))


def rows_of(count, seed):
    """Generated rows with a column of every role."""
    rng, rows = np.random.default_rng(seed), click_table(count, seed).to_pylist()
    for row in rows:
        row["spend"] = round(100 + 40 * row["click"] + rng.normal(0, 9), 2)
        row["shop"] = SHOPS[rng.integers(len(SHOPS))]
        row["age"], row["gain"], row["rank"] = int(rng.integers(90)), rng.normal(0, 50), int(rng.integers(-9, 900))
        row["history"] = [f"item-{each}" for each in rng.integers(40, size=rng.integers(9))]
        row["tags"] = ";".join(map(str, rng.integers(8, size=rng.integers(4))))
        row["words"] = [f"w:{each}:{rng.normal(0, 30):.2f}" for each in rng.integers(9, size=rng.integers(4))]
    return rows


def strange_rows():
    rows = rows_of(150, seed=1)
    for row, shop in zip(rows, SPELLINGS, strict=False):
        row["shop"] = shop
    rows[20] = dict.fromkeys(rows[20])
    rows[21] = {"user": str(rows[21]["user"])}
    rows[22] |= {"user": 2**63 + 12345, "item": "unseen", "history": ["unseen", None, "", "item-3"], "tags": "99;;1"}
    rows[23] |= {"price": "NA", "age": "41", "gain": None, "rank": "1,234.5", "words": ["w:1:", "plain", ":3"]}
    rows[24] |= {"price": 1e15, "age": -5, "site": "3", "history": [], "gain": "-1,5"}
    return rows


def as_lines(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    items = [
        {
            "item": f"item-{n}",
            "brand": n % 5 or None,
            "size": n / 3,
            "colours": "r|g|b"[: n % 6],
            "notes": f"n{n % 3}:{n}",
        }
        for n in range(35)
    ]
    write_csv(pa.Table.from_pylist(items), folder / "items.csv")
    pq.write_table(pa.table({"brand": [1, 2, 3], "country": ["fr", None, "jp"]}), folder / "brands.parquet")
    columns = {"gain": {"transform": "log"}, "rank": {"transform": "log"}, "history": {"length": 5}}
    columns |= {"tags": {"separator": ";"}, "user": {"dtype": "float16", "admit_after": 3}}
    return {
        "data": as_lines(rows_of(900, seed=0), folder / "train.jsonl"),
        "join": [f"{folder / 'items.csv'}:item", f"{folder / 'brands.parquet'}:brand"],
        "columns": columns,
        "numeric": "age,rank",
        "multi": "tags,colours",
        "weighted": "words,notes",
        "sequence": "history:item",
        "label": "click",
        "ignore": "spend",
        "counts": "item,age",
        "epochs": 2,
        "slice_size": 64,
        "dim": 4,
        "batch_size": 128,
    }


CASES = {name: {"model": name, **({"hidden": "8,4"} if each.hidden else {})} for name, each in BUILT_IN.items()}
CASES["lr"] |= {"dim": 1}
CASES["fm"] |= {"label": "spend", "ignore": "click", "counts": ()}
CASES["mmoe"] |= {"label": "click,spend", "ignore": ()}
CASES["deepfm"] |= {"negative_rate": 0.5}
CASES["own"] = {"model": Own}


@pytest.mark.parametrize("case", CASES)
def test_predict_serve_and_the_export_agree(case, job, tmp_path):
    rows, own = strange_rows(), Own if case == "own" else None
    model = train(**job | CASES[case], out=tmp_path / "run")
    expected = model.predict(as_lines(rows, tmp_path / "rows.jsonl")).reshape(len(rows), -1)
    assert len(np.unique(expected[:, 0])) > 140

    with serving(tmp_path / "run", own) as client:
        together, alone = predict(client, rows)["predictions"], predict(client, rows[22:23])["predictions"]
    if case == "mmoe":
        assert list(together[0]) == ["prediction_click", "prediction_spend"]
        together, alone = ([list(each.values()) for each in answers] for answers in (together, alone))
    assert_same_bits(np.float32(together).reshape(expected.shape), expected)
    # Beyond 1, the tolerance is relative, since float32 holds 100 only to 8e-6.
    scale = np.maximum(np.abs(expected), 1)
    assert (np.abs(np.ravel(alone) - expected[22]) / scale[22]).max() < 1e-5

    export(tmp_path / "run", tmp_path / "out", model_fn=own)
    exported = Exported(tmp_path / "out")
    assert (np.abs(exported.predict(rows) - expected) / scale).max() < 1e-5
    assert (np.abs(exported.predict(rows[:1]) - expected[:1]) / scale[:1]).max() < 1e-5
    assert str(Path(sl.__file__).parent).encode() not in (tmp_path / "out" / "model.onnx").read_bytes()


@pytest.fixture(scope="module")
def run(clicks, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain") / "run"
    train(clicks.rename_columns({"site": "../s/ite"}), out=out, epochs=1)
    return out


def test_the_example_runs_on_its_four_packages(run, tmp_path):
    imports = [
        node for node in ast.walk(ast.parse(EXAMPLE.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    names = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports}
    assert names - sys.stdlib_module_names == {"numpy", "onnxruntime", "pyarrow", "xxhash"}

    data = write_csv(click_table(50, seed=5).rename_columns({"site": "../s/ite"}), tmp_path / "rows.csv")
    assert "rows in 4 table(s)" in command("export", run, "--out", tmp_path / "out")
    printed = subprocess.run([sys.executable, EXAMPLE, tmp_path / "out", data], capture_output=True, text=True)
    header, *lines = printed.stdout.splitlines()
    assert header == "prediction", printed.stderr
    np.testing.assert_allclose(np.float32(lines), sl.load(run).predict(data), rtol=0, atol=1e-5)


def test_nested_columns_other_letter_case_and_the_ids_at_the_edges(tmp_path):
    edges = [0, 1, 2**63 - 1, 2**63, 2**64 - 3, 2**64 - 2, 2**64 - 1]
    users = pa.StructArray.from_arrays([pa.array(edges * 40, pa.uint64())], ["id"])
    table = click_table(280).select(["click", "item"]).append_column("user", users)
    expected = train(table, epochs=2, out=tmp_path / "run").predict(table[:7].set_column(1, "item", [["item-1"] * 7]))
    assert len(set(expected)) == 7

    rows = [{"ITEM": "item-1", "User": {"id": each}} for each in edges]
    with serving(tmp_path / "run") as client:
        assert_same_bits(np.float32(predict(client, rows)["predictions"]), expected)
    export(tmp_path / "run", tmp_path / "out")
    np.testing.assert_allclose(Exported(tmp_path / "out").predict(rows)[:, 0], expected, rtol=0, atol=1e-5)

    for path in (tmp_path / "run").rglob("*.arrow"):
        path.unlink()
    assert "is missing" in command("export", tmp_path / "run", "--out", tmp_path / "empty", code=2)
    assert not (tmp_path / "empty").exists()


@pytest.mark.parametrize(("dtype", "step"), [("float16", 2**-10), ("int8", 1 / 127)])
def test_narrow_tables_are_within_half_a_step(run, dtype, step, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 4000)
    about, model = export(run, tmp_path, dtype), sl.load(run)
    for name, table in Exported(tmp_path).tables.items():
        stored = pq.read_schema(tmp_path / about["tables"][name]["file"])
        assert stored.field("embedding").type.value_type == pa.from_numpy_dtype(np.dtype(dtype))
        assert len(np.unique(table.ids)) == len(model.store[name]) == about["tables"][name]["rows"]
        exact = model.store[name].pull(table.ids)
        assert (np.abs(table.rows[:-1] - exact) <= 0.501 * step * np.abs(exact).max(axis=1, keepdims=True)).all()


class Branching(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layer = torch.nn.Linear(16, 1)

    def forward(self, features):
        outputs = self.layer(features["user"])
        return outputs if outputs.mean() > 0 else 2 * outputs


def test_a_failed_export_says_why_and_leaves_nothing(run, clicks, tmp_path):
    out = tmp_path / "out"
    assert 'Did you mean "float16"' in command("export", run, "--out", out, "--dtype", "flaot16", code=2)
    assert "not an empty folder" in command("export", run, "--out", run, code=2)

    train(clicks[:500], model=Branching, out=tmp_path / "own", epochs=1)
    assert "Give that function again" in command("export", tmp_path / "own", "--out", out, code=2)
    with pytest.raises(sl.InputError, match="Branching can't be written as ONNX"):
        export(tmp_path / "own", out, model_fn=Branching)

    pq.write_table(pa.table({"id": [1], "embedding": [[1e6] * 16]}), tmp_path / "large.parquet")
    command("table", "import", tmp_path / "large.parquet", "--table=item", "--into", run, "--out", tmp_path / "large")
    assert "too large for float16" in command("export", tmp_path / "large", "--out", out, "--dtype=float16", code=2)
    assert not out.exists()


def test_criteo(real_data, tmp_path):
    model = train(real_data / "criteo" / "train.tsv", model="deepfm", max_steps=20, out=tmp_path / "run")
    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    lines = (real_data / "criteo" / "test.tsv").read_text().splitlines()[:600]
    rows = [dict(zip(names, line.split("\t"), strict=True)) for line in lines]
    expected = model.predict(real_data / "criteo" / "test.tsv")[:600]
    with serving(tmp_path / "run") as client:
        np.testing.assert_allclose(predict(client, rows)["predictions"], expected, rtol=0, atol=1e-5)
    export(tmp_path / "run", tmp_path / "out")
    np.testing.assert_allclose(Exported(tmp_path / "out").predict(rows)[:, 0], expected, rtol=0, atol=1e-5)
