"""Which files a path means, and in what order: plain folders, and tables with a log."""

import json
import struct
import sys
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from support import train

import sparseloom as sl
from sparseloom.data import discovery
from sparseloom.data.formats.options import Options
from sparseloom.data.source import Source
from sparseloom.fs import files


def rows_of(data, **options):
    source = Source(data, Options(**options))
    return [row for chunk in source.chunks(source.columns) for row in chunk.batch.to_pylist()]


def users_of(data, **options):
    return [int(row["user"]) for row in rows_of(data, **options)]


def test_numbers_in_names_sort_as_numbers(tmp_path):
    for number, name in enumerate(["day_2/part-2", "day_2/part-10", "day_10/part-01", "day_10/part-1"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"label,user\n1,{number}\n")
    assert users_of(tmp_path) == users_of(tmp_path / "day_*") == users_of(tmp_path / "*" / "part-*") == [0, 1, 2, 3]
    assert users_of(tmp_path, file_order="alphabetical") == [2, 3, 1, 0]
    assert users_of([tmp_path / "day_10", tmp_path / "day_2"]) == [2, 3, 0, 1]


def test_a_listing_that_fails_is_not_an_empty_one(tmp_path, monkeypatch):
    for day in ("a", "b"):
        (tmp_path / day).mkdir()
        (tmp_path / day / "rows.csv").write_text("label,user\n1,1\n")
    children = files.children

    def failing(path):
        if path.name == "b":
            raise ConnectionResetError(104, "Connection reset by peer")
        return children(path)

    monkeypatch.setattr(files, "children", failing)
    for data in (tmp_path, tmp_path / "*"):
        with pytest.raises(sl.StorageError, match="Connection reset"):
            discovery.find(data)
    with pytest.raises(discovery.NoFilesError):
        discovery.find(tmp_path / "c*")


def clicks(users, site):
    return pa.table({"label": [user % 2 for user in users], "user": users, "site": [site] * len(users)})


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """A table that was overwritten, added to and deleted from. Its live users are 10, 12 to 15, 20 and 21."""
    table = tmp_path_factory.mktemp("lake") / "shop" / "clicks"
    write_deltalake(table, clicks([1, 2, 3], "gone"), partition_by=["site"])
    write_deltalake(table, clicks([10, 11, 12], "a b%"), partition_by=["site"], mode="overwrite")
    DeltaTable(table).delete("user = 11")
    for users, site in (([13], "a b%"), ([14], "a b%"), ([15], "a b%"), ([20, 21], "c")):
        write_deltalake(table, clicks(users, site), partition_by=["site"], mode="append")
    return table


LIVE = [10, 12, 13, 14, 15, 20, 21]


def test_a_delta_table_gives_the_model_of_its_live_rows_in_order_of_writing(lake):
    live = pa.concat_tables([clicks(LIVE[:5], "a b%"), clicks(LIVE[5:], "c")])
    assert rows_of(lake) == live.to_pylist()
    assert train(lake, epochs=1).fingerprint == train(live, epochs=1).fingerprint


def test_a_delta_table_is_followed_however_it_is_reached(lake, tmp_path):
    (tmp_path / "link").symlink_to(lake / "site=a%20b%25")
    assert users_of(lake.parent.parent) == users_of(lake.parent / "cl*") == users_of(lake / "*") == LIVE
    assert sorted(users_of(lake / "*" / "*.parquet")) == LIVE
    assert sorted(users_of(list(lake.glob("site=*/*.parquet")))) == LIVE
    assert users_of(lake / "site=a%20b%25") == users_of(tmp_path) == LIVE[:5]
    assert Source(lake / "site=c").columns == ["label", "user"]
    for removed in (lake / "site=gone", next(lake.glob("site=gone/*"))):
        with pytest.raises(discovery.NoFilesError, match="Delta Lake table whose log lists no rows there"):
            Source(removed)


def test_a_delta_table_names_its_extra_and_a_damaged_log(lake, tmp_path, monkeypatch):
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "_delta_log" / f"{0:020}.json").write_text("{")
    with pytest.raises(sl.InputError, match="Can't read the log of the Delta Lake table"):
        Source(tmp_path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(sl.InputError, match=r"is a Delta Lake table.*sparseloom\[delta\]"):
        Source(lake)


def test_a_column_that_a_delta_table_gained_is_blank_in_its_older_files(tmp_path):
    write_deltalake(tmp_path, pa.table({"label": [1], "user": [1]}))
    write_deltalake(tmp_path, clicks([2], "new"), mode="append", schema_mode="merge")
    assert rows_of(tmp_path) == [{"label": 1, "user": 1, "site": None}, {"label": 0, "user": 2, "site": "new"}]


def deletion_vector(rows):
    """The content of a deletion vector's file, as the Delta protocol defines it, and the size of its bitmap."""
    roaring = struct.pack(f"<IIHHI{len(rows)}H", 12346, 1, 0, len(rows) - 1, 16, *rows)
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + roaring
    return b"\x01" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap)), len(bitmap)


def test_deletion_vectors_and_renamed_columns_are_applied(tmp_path):
    """deltalake can't write either, so the log is written as Spark would."""
    names = {"label": "col-1", "user": "col-2", "site": "col-3"}
    (tmp_path / "xY").mkdir()
    pq.write_table(pa.table({"col-1": [0, 1, 0, 1, 0], "col-2": [0, 1, 2, 3, 4]}), tmp_path / "xY" / "part 0.parquet")
    content, size = deletion_vector([1, 2])
    (tmp_path / "deletion_vector_0.bin").write_bytes(content)
    fields = [
        {
            "name": name,
            "type": "long",
            "nullable": True,
            "metadata": {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": physical},
        }
        for number, (name, physical) in enumerate(names.items(), 1)
    ]
    features = ["deletionVectors", "columnMapping"]
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features}
    metadata = {
        "id": "0",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": ["site"],
        "configuration": {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "3"},
    }
    vector = {"storageType": "p", "offset": 1, "sizeInBytes": size, "cardinality": 2}
    add = {
        "path": "xY/part%200.parquet",
        "partitionValues": {"col-3": "7"},
        "size": (tmp_path / "xY" / "part 0.parquet").stat().st_size,
        "modificationTime": 0,
        "dataChange": True,
        "stats": '{"numRecords": 5}',
        "deletionVector": vector | {"pathOrInlineDv": (tmp_path / "deletion_vector_0.bin").as_uri()},
    }
    (tmp_path / "_delta_log").mkdir()
    actions = [{"protocol": protocol}, {"metaData": metadata}, {"add": add}]
    (tmp_path / "_delta_log" / f"{0:020}.json").write_text("\n".join(map(json.dumps, actions)))

    expected = [{"label": user % 2, "user": user, "site": "7"} for user in (0, 3, 4)]
    assert rows_of(tmp_path) == rows_of(tmp_path / "*") == expected


@pytest.mark.parametrize(
    ("name", "mark"), [("Iceberg", "metadata/00001-9c12.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")]
)
def test_iceberg_and_hudi_are_refused_by_name(name, mark, tmp_path):
    table = tmp_path / "clicks"
    for file in (table / mark, table / "data" / "day=1" / "0.parquet"):
        file.parent.mkdir(parents=True)
        pq.write_table(clicks([1], "a"), file)
    for data in (tmp_path, table, table / "data", table / "data" / "*" / "*.parquet", file):
        with pytest.raises(sl.InputError, match=f"clicks is an Apache {name} table"):
            Source(data)


def test_a_folder_called_metadata_is_not_iceberg(tmp_path):
    (tmp_path / "metadata").mkdir()
    pq.write_table(clicks([1], "a"), tmp_path / "metadata" / "0.parquet")
    assert users_of(tmp_path) == [1]
