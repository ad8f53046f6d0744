"""One of our checkpoints in TensorNet's text layout."""

import json
import tempfile
from collections.abc import Iterable
from datetime import UTC, datetime

import numpy as np

from sparseloom import notices
from sparseloom.arrays import Array
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import InputError, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location, Uri
from sparseloom.kernels.table import optimizers
from sparseloom.kernels.table.gather_update import MINUTES_A_DAY
from sparseloom.store.running_stats import Statistics
from sparseloom.store.settings import check_int
from sparseloom.store.spec import DENSE, TableSpec, describe
from sparseloom.store.store import Store, backend_of
from sparseloom.tools.exporting import rows_in_hash_order
from sparseloom.tools.ranges import Checkpoint, ranges_for
from sparseloom.tools.tensornet import dense, layout, norms, text, variables
from sparseloom.tools.tensornet.layout import BLOCKS
from sparseloom.tools.tensornet.sparse import NAMES

_KINDS = {optimizers.ADAM: "adam", optimizers.TENSORNET_ADAM: "adam", optimizers.FTRL: "ftrl"}
_LOT_BYTES = 32 << 20


def export(uri: Uri, out: Uri, ranks: int, day: str | None) -> tuple[Location, int]:
    """Returns the day's folder and its number of rows. `_checkpoint` comes last, and a failure leaves nothing."""
    place, root, ranks = files.locate(uri), files.locate(out), check_int("--ranks", ranks, 1, 65536)
    source = Checkpoint.open(layout.day_folder(place))
    day = layout.checked_day(day or source.manifest.day or datetime.now(UTC).date().isoformat())
    folder, existed = root / day, root.exists()
    if root.is_file() or folder.exists():
        raise InputError(f"{root if root.is_file() else folder} exists. Choose another --out or --dt.")
    targets = {name: layout.table_folder(folder, name) for name in source.tables}
    with writing(str(folder)):
        try:
            folder.mkdir(parents=True)
            for name, target in targets.items():
                own = source.only([name])
                chunks = (
                    rows for arena in own.read_ranges(ranges_for(own.size)) for rows in rows_in_hash_order(arena, name)
                )
                write_table(target, source.specs[name], chunks, ranks)
            _write_dense(source, folder, ranks)
            layout.set_last_day(root, day)
        except BaseException:
            files.remove_tree(folder if existed else root)
            raise
    for name in targets:
        _note_lost_state(name, source.specs[name])
    return folder, sum(source.manifest.tables[name].rows for name in targets)


def _note_lost_state(name: str, spec: TableSpec) -> None:
    if spec.rule.code not in (*_KINDS, optimizers.ROWWISE_ADAGRAD):
        notices.note(
            f"TensorNet lacks the optimizer of {describe(name)}, so it is written for TensorNet's AdaGrad, with its "
            "weights exact and without its full optimizer state."
        )


def write_table(folder: Location, spec: TableSpec, chunks: Iterable[Rows], ranks: int) -> None:
    """Rows wait on disk in lots, each sorted by block, so that one block is written at a time."""
    kind = _KINDS.get(spec.rule.code, "adagrad")
    record = np.dtype([(name, *form) for name, form in spec.columns.items()])
    lots, held, clicks = list[Array](), list[Array](), False
    with tempfile.TemporaryFile() as waiting:

        def put_away() -> None:
            records = np.concatenate([np.zeros(0, record), *held])
            blocks = records["ids"] % np.uint64(ranks) * np.uint64(BLOCKS) + (records["ids"] >> np.uint64(32)) % BLOCKS
            order = np.argsort(blocks, kind="stable")
            starts = np.searchsorted(blocks[order], np.arange(ranks * BLOCKS + 1, dtype=np.uint64))
            lots.append(waiting.tell() + record.itemsize * starts)
            waiting.write(records[order].tobytes())
            held.clear()

        for rows in chunks:
            held.append(np.empty(len(rows), record))
            for name, array in zip(spec.columns, rows.arrays, strict=True):
                held[-1][name] = array
            clicks = clicks or bool(rows.counts[:, 1].any())
            if sum(each.nbytes for each in held) > _LOT_BYTES:
                put_away()
        put_away()
        for block in range(ranks * BLOCKS):
            with layout.zipped(folder / f"rank_{block // BLOCKS}" / f"block_{block % BLOCKS}.gz") as file:
                file.write(f"opt_name:{NAMES[kind]}\ndim:{spec.dim}\n".encode())
                for lot in lots:
                    waiting.seek(lot[block])
                    records = np.frombuffer(waiting.read(lot[block + 1] - lot[block]), record)
                    file.write(_lines(Rows(*(records[name] for name in spec.columns)), spec, kind, clicks))
                file.write(b"\n")


def _lines(rows: Rows, spec: TableSpec, kind: str, clicks: bool) -> bytes:
    weights, dim = rows.weights.astype(np.float32), spec.dim
    if kind != "adagrad":
        triples = (array[:, k] for k in range(dim) for array in (weights, rows.state, rows.state[:, dim:]))
        return text.lines([rows.ids, *triples, rows.shows])
    squares = np.zeros(len(rows), np.float32)
    if spec.rule.code in (optimizers.ADAGRAD, optimizers.ROWWISE_ADAGRAD):
        squares[:] = rows.state.mean(axis=1, dtype=np.float64)
    columns = [rows.ids, np.full(len(rows), dim), *weights.T, squares, rows.shows, rows.idle_minutes // MINUTES_A_DAY]
    return text.lines([*columns, rows.counts[:, 1]]) if clicks else text.lines(columns, "\t\n")


def _write_dense(source: Checkpoint, folder: Location, ranks: int) -> None:
    """Only what came from TensorNet or its API: it has no use for another model's parameters."""
    statistics = {name: match for name in source.specs if (match := norms.NAME.fullmatch(name.removeprefix(DENSE)))}
    kinds = {optimizers.TENSORNET_DENSE_ADAM: "adam", optimizers.TENSORNET_DENSE_ADAGRAD: "adagrad"}
    trained = {name: spec for name, spec in source.specs.items() if spec.rule.code in kinds and not spec.frozen}
    if not trained and (left_out := sum(name.startswith(DENSE) and name not in statistics for name in source.specs)):
        notices.note(f"{left_out:,} dense parameter(s) are left out, as TensorNet's optimizers didn't train them.")
    if not (statistics or trained):
        return
    store = Store()
    for arena in source.only([name for name in source.specs if name.startswith(DENSE)]).read_ranges(1):
        stored = {name: arena.read(name) for name in arena.specs}
    for name, match in statistics.items():
        backend_of(store).create({name: source.specs[name]}, {name: stored[name].weights})
        backend_of(store).replace(name, stored[name])
        norms.write(folder / layout.NORMS / match[1], Statistics(store, match[0]).read(), bool(match[2]))
    if trained:
        kind = kinds[next(iter(trained.values())).rule.code]
        prefix = dense.trained_name(kind, "")
        names = dense.in_table_order(name.removeprefix(prefix) for name in trained if name.startswith(prefix))
        table = dense.DenseTable.join(kind, [stored[prefix + name] for name in names])
        table.write(folder / layout.DENSE_TABLE / "0", ranks)
        shapes = {name: trained[prefix + name].shape for name in names}
        others = {
            name.removeprefix(DENSE): rows.weights[np.argsort(rows.ids)].reshape(source.specs[name].shape).tolist()
            for name, rows in stored.items()
            if source.specs[name].rule.code == optimizers.SGD and name.removeprefix(DENSE) not in shapes
        }
        with files.create(folder / variables.LISTING) as file:
            file.write(json.dumps({"shapes": shapes, "others": others}).encode())
