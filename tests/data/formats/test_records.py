"""The formats whose records name their own columns, against independent readers and writers."""

import gzip
import json
import random
import struct
import zlib

import numpy as np
import pyarrow as pa
import pytest
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from support import assert_same_bits, train, writers

import sparseloom as sl
from sparseloom.data.formats.blocks import BlockReader
from sparseloom.data.formats.options import Options
from sparseloom.data.source import Source
from sparseloom.inference.model import scorer_of


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(BlockReader, "_block_size", 3001)


def read(path, columns=None, **options):
    source = Source(path, Options(**options))
    source.discover()
    return [row for chunk in source.chunks(columns or source.columns) for row in chunk.batch.to_pylist()]


def pairs(*items):
    return [{"id": key, "weight": weight} for key, weight in items]


@pytest.mark.parametrize("options", [{}, {"ensure_ascii": False, "separators": (",", ":")}], ids=["escaped", "compact"])
def test_json_values_are_what_python_wrote(options, save):
    rng = random.Random(0)

    def scalar():
        text = "".join(rng.choices('ab"\\/\n\t\0é€😀\u2028{[,', k=rng.randint(0, 12)))
        return rng.choice([text, rng.getrandbits(64), -rng.random() * 1e-7, True, False])

    def as_text(value):
        return value if isinstance(value, str) else json.dumps(value)

    rows = [
        {"a": scalar(), 'é"\n': [scalar() for _ in range(rng.randint(0, 3))], "o": {"p": {"q": scalar()}}}
        for _ in range(500)
    ]
    expected = [
        {"a": as_text(r["a"]), 'é"\n': list(map(as_text, r['é"\n'])), "o.p.q": as_text(r["o"]["p"]["q"])} for r in rows
    ]
    assert read(save(writers.json_lines(rows, **options))) == expected


def test_nested_json_is_the_same_as_structs_and_a_key_may_come_late(save):
    rows = [{"label": n % 2, "user": {"id": n % 9, "tags": ["a", f"t{n % 4}"]} if n % 5 else None} for n in range(4000)]
    rows.append({"label": 1, "user": {"id": 2, "tags": []}, "late": 2.5})
    table = pa.Table.from_struct_array(pa.array(rows))
    model = train(save(writers.json_lines(rows)), epochs=1)
    assert [(feature.name, feature.role) for feature in scorer_of(model).schema.features] == [
        ("user.id", "categorical"),
        ("user.tags", "multi"),
        ("late", "numeric"),
    ]
    assert model.fingerprint == train(table, epochs=1).fingerprint


def test_a_null_keeps_its_place_among_values_but_makes_no_column_among_objects(save):
    rows = [{"ads": [{"id": 7}, None], "scores": [1, None, 2], "none": [None]}]
    assert read(save(writers.json_lines(rows))) == [{"ads.id": ["7"], "scores": ["1", "", "2"], "none": [""]}]


def test_a_key_that_no_row_has_is_refused_unless_the_format_is_sparse(save, caplog):
    model = train({"label": [0, 1], "a": [1, 2], "b": [1, 2]}, epochs=1)
    with pytest.raises(sl.InputError, match='no column "b", which the model was trained on'):
        model.predict(save('{"A": 2}\n'))
    late = save('{"A": 2}\n' * 20_000 + '{"b": null}\n')
    assert_same_bits(model.predict(late)[:1], model.predict({"a": [2], "b": [None]}))

    model = train(save("1 |a x |b y\n0 |a z |b y\n"), epochs=1)
    assert len(model.predict(save("1 |a x\n"))) == 1
    assert 'has "b", which the model was trained on. That is read as blank' in caplog.text


def test_libsvm_is_what_scikit_learn_reads(tmp_path):
    rng, path = np.random.default_rng(0), str(tmp_path / "a")
    dense = rng.normal(size=(300, 40)) * 10.0 ** rng.integers(-9, 9, (300, 40)) * (rng.random((300, 40)) < 0.1)
    dump_svmlight_file(dense, rng.choice([-1, 1], 300), path, query_id=np.arange(300) // 7, comment="made up")
    matrix, labels, queries = load_svmlight_file(path, dtype=np.float32, zero_based=True, query_id=True)
    assert read(path) == [
        {"label": f"{label:g}", "qid": str(query), "features": pairs(*zip(row.indices, row.data, strict=True))}
        for row, label, query in zip(matrix, labels, queries, strict=True)
    ]


def test_fm_crosses_the_user_and_item_of_a_libfm_file(save):
    rng = np.random.default_rng(0)
    picks = rng.integers(20, size=(4000, 2))
    path = save("".join(f"{(user + item) % 2} {user}:1 {20 + item}:1\n" for user, item in picks))
    model = train(path, epochs=4)
    assert (list(model.store), len(model.store["features"])) == (["features"], 40)
    assert model.evaluate(path)["auc"] > 0.99  # Neither tells anything alone.
    assert read(save("1 1:1 2:2 3:3\n0 4:4\n"), ["f1", "f2+"]) == [
        {"f1": pairs((1, 1)), "f2+": pairs((2, 2), (3, 3))},
        {"f1": pairs((4, 4)), "f2+": []},
    ]
    assert_same_bits(model.predict(save("3:1 24:1\n")), model.predict(save("+1 3:1 24:1 # A note\n")))


def test_values_that_were_never_scaled_still_train(save):
    path = save("".join(f"{n % 2} 1:{n * 1e5} {2 + n % 2}:{1e6 + n}{' 9:1' * (n % 3 == 0)}\n" for n in range(600)))
    assert train(path, epochs=3).evaluate(path)["auc"] > 0.99


def test_libffm(save):
    assert read(save(f"1 10:7:0.5 2:{2**64 - 1}:1 10:8:2\r\n\r\n0 2:3:-1e0\r\n")) == [
        {"label": "1", "field2": pairs((2**64 - 1, 1)), "field10": pairs((7, 0.5), (8, 2))},
        {"label": "0", "field2": pairs((3, -1)), "field10": []},
    ]


def test_vowpal_wabbit(save):
    lines = [
        "1 2.5 'first |user:2 a b:0.25 |item 7 |user c",
        "-1 second| x:3|label y",
        "1 |item 8",
        "'only |item 9",
        "| z",
    ]
    blank = {"label": None, "weight": "1", "tag": None, "user": [], "item": [], "features": [], "|label": []}
    assert read(save("\n".join(lines))) == [
        blank
        | {
            "label": "1",
            "weight": "2.5",
            "tag": "first",
            "user": pairs(("a", 2), ("b", 0.5), ("c", 1)),
            "item": pairs(("7", 1)),
        },
        blank | {"label": "-1", "tag": "second", "features": pairs(("x", 3)), "|label": pairs(("y", 1))},
        blank | {"label": "1", "item": pairs(("8", 1))},
        blank | {"tag": "only", "item": pairs(("9", 1))},
        blank | {"features": pairs(("z", 1))},
    ]


def test_vowpal_wabbit_gives_the_model_of_the_same_rows_in_a_table(save):
    rows = [(n % 2, 1 + n % 3, f"u{n % 7}", n % 4 / 4) for n in range(400)]
    path = save("".join(f"{2 * y - 1} {w} row|a {user}:{value} bias\n" for y, w, user, value in rows))
    table = pa.Table.from_pylist([{"label": y, "w": w, "a": f"{user}:{value}|bias"} for y, w, user, value in rows])
    assert train(path, epochs=1).fingerprint == train(table, weight="w", weighted="a", epochs=1).fingerprint


def test_the_tests_own_checksum_is_crc32c():
    assert writers.crc32c(b"123456789") == 0xE3069283


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "unpacked"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress], ids=["plain", "gzip", "zlib"])
def test_tfrecord_values_are_what_protobuf_wrote(packed, compress, save):
    rng = random.Random(0)
    rows = [
        {
            "label": n % 2,
            "uniq_id": rng.randbytes(rng.randint(0, 200)),
            "1": rng.choice([None, [], [rng.getrandbits(64) - 2**63 for _ in range(rng.randint(1, 30))]]),
            "price": rng.choice([None, float(np.float32(rng.random()))]),
        }
        for n in range(150)
    ]
    assert read(save(compress(writers.tfrecord(rows, packed)))) == [row | {"1": row["1"] or []} for row in rows]


def test_tfrecord_files_may_lack_a_slot_or_disagree_on_its_type(save):
    rows = [
        {"label": n % 2, "1": [n % 5] if n < 200 else [n % 5, 9], "2": None if n < 200 else 3 if n % 3 else "x"}
        for n in range(400)
    ]
    parts = [save(writers.tfrecord(rows[start : start + 200]), f"tf-{start}") for start in (0, 200)]
    table = pa.Table.from_pylist([row | {"2": row["2"] and str(row["2"])} for row in rows])
    model = train(parts, epochs=1)
    assert model.fingerprint == train(table, epochs=1).fingerprint
    assert_same_bits(model.predict(parts), model.predict(table))


def test_no_cut_or_flipped_bit_of_a_tfrecord_file_goes_unnoticed(save):
    one = writers.tfrecord([{"label": 1, "a": "x"}])
    for size in range(len(one) + 1, 2 * len(one)):
        with pytest.raises(sl.InputError, match="record 2 is cut off"):
            read(save((2 * one)[:size]), skip_bad_rows=True)
    for at in range(len(one)):
        with pytest.raises(sl.InputError, match="record 2 is damaged"):
            read(save(one + one[:at] + bytes([one[at] ^ 1 << at % 8]) + one[at + 1 :] + one))


JSON, SVM, VW = '{"label": 1, "a": 2}\n\n', "1 1:1 2:1\n\n", "1 |a b\n\n"
RECORD = writers.tfrecord([{"label": 1, "a": 2}])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSON + '{"label": 1, "a": 2', "line 3 is not valid JSON at byte 20"),
        (JSON + '{"label": 1, "a": tru}', "line 3 is not valid JSON at byte 19"),
        (JSON + '{"label": 1, "label": 0}', "line 3 has the same name twice"),
        (JSON + '{"a": ' + "[" * 100, "line 3 is nested deeper"),
        (JSON + '{"label": "maybe", "a": 2}', 'line 3: label "label" is "maybe"'),
        (JSON + '{"a": 2}', 'line 3: label "label" is blank'),
        (JSON + '{"a": [' + "1," * 1_000_001 + "1]}", "line 3 has more than the limit of 1,000,000 values"),
        (JSON + json.dumps(dict.fromkeys(range(5000), 1)), "over 4,096 columns"),
        ('[{"label": 1, "a": 2}]', "line 1 is not a JSON object.*no array"),
        (2 * SVM + "1 1:1 2", 'line 5: "2" is not index:value'),
        (2 * SVM + "1 1:1 2:nan", 'line 5: the value in "2:nan"'),
        (2 * SVM + f"1 {2**64}:1", "line 5: .* is not index:value"),
        (2 * SVM + "1,2 1:1", 'line 5: "1,2" is not a single label'),
        ("1 1:1:1\n0 1:2:1\n1 1:1", 'line 3: "1:1" is not field:index:value'),
        (2 * VW + "1 2", r"line 5 has no \| before"),
        (2 * VW + "1 a b", r'line 5: "a" is not a single label, and ids come after a \|'),
        (2 * VW + "1 |a b:NaN", 'line 5: the value in "b:NaN"'),
        (2 * VW + "1 |a b:0,5", 'line 5: the value in "b:0,5"'),
        (2 * VW + "1 -2 |a b", 'line 5: weight "weight" is "-2"'),
        (RECORD + writers.record(b"\x12\x00"), "record 2 is not a tf.train.Example"),
        (RECORD + writers.tfrecord([{"label": [1, 0], "a": 2}]), 'record 2: label "label" is "1 0", a list'),
        (RECORD + writers.checked(struct.pack("<Q", 1 << 60)), "record 2 is longer than the limit"),
        (gzip.compress(RECORD * 500)[:-9], "is cut off"),
        (pa.compress(JSON.encode() * 500, "zstd", asbytes=True)[:-3], "is cut off"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_bad_records_are_named(content, message, save):
    with pytest.raises(sl.InputError, match=message):
        train(save(content))


def test_a_format_can_be_named_and_is_remembered(save):
    path = save("1|a\n0|b\n")  # Namespaces without features, or two columns?
    assert Source(path).readers[0].format.startswith("text")
    path = save("1|a x|b\n0|a y|b\n")
    model = train(path, format="vw", epochs=1)
    assert (list(model.store), len(model.predict(path))) == (["a"], 2)
    with pytest.raises(sl.InputError, match="doesn't start as parquet does"):
        train(path, format="parquet")


def test_an_arrow_file_s_offsets_are_not_trusted(save):
    stream, table = pa.BufferOutputStream(), pa.table({"label": [1, 0], "a": ["abc", "defg"]})
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    content = stream.getvalue().to_pybytes().replace(struct.pack("<3i", 0, 3, 7), struct.pack("<3i", 0, 1 << 30, 7))
    with pytest.raises(sl.InputError, match="damaged"):
        train(save(content))
