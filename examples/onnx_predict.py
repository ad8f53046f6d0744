"""Predictions from `sparseloom export`, with only onnxruntime, PyArrow, NumPy and xxhash.

    sparseloom export runs/a --out exported
    python onnx_predict.py exported rows.csv

The rows may be CSV or TSV with a header, JSON Lines or Parquet. This works for any model, as it follows the `rules` in
model.json. It goes an example at a time to be easy to port, and trusts its input more than `sparseloom serve` does.

`Encoder` turns each cell into a bag: a list of (id, weight). `Model` pools the bags' rows and runs the ONNX graph.
"""

import ast
import csv
import json
import math
import re
import sys
import unicodedata
import uuid
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from functools import reduce
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

BATCH_SIZE = 1024
IDS_PER_POSITION = 1000  # Of a numeric column's lists.
MOST_DEVIATIONS = 8
MOST_PAIRS = 256
LONGEST_SIDE = 16
SERIAL_DAYS = range(32_874, 58_441)  # A spreadsheet's.

NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)")
INTEGER = re.compile(r"(-?(0|[1-9][0-9]{0,19}))(\.0+|,00?)?")
SCIENTIFIC = re.compile(r"-?[0-9]([.,][0-9]+[eE]\+?|[.,]?[eE]\+)[0-9]{1,3}")
COMMAS_AS_THOUSANDS = re.compile(r"[+-]?([1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d+)?")
AMBIGUOUS_COMMA = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
TRAILING_ZEROS_OF_SECONDS = re.compile(r"(?:\.0+|(\.\d*[1-9])0+)(\D.*)?$")


def to_text(cell):
    """Return a cell of any type as a CSV file would have it."""
    if isinstance(cell, list):
        [cell] = cell or [None]
    if cell is None:
        return ""
    if isinstance(cell, datetime | time):
        text = TRAILING_ZEROS_OF_SECONDS.sub(r"\1\2", pa.scalar(cell).cast(pa.string()).as_py())
    elif isinstance(cell, float) and not math.isnan(cell):
        text = pa.scalar(cell).cast(pa.string()).as_py()
    elif isinstance(cell, bytes):
        text = cell.decode(errors="surrogateescape")
    else:
        text = str(cell)
    return text.strip(" \t\r")


def to_word(cell):
    """Return a cell as it is compared with the words for a missing value. As bytes, only ASCII changes its case."""
    return to_text(cell).encode(errors="surrogateescape").strip().lower().decode(errors="surrogateescape")


def to_pair(item):
    """Return the id and the weight of an item of a weighted column."""
    if isinstance(item, dict):
        return tuple(item.values())
    if isinstance(item, list | tuple):
        return item
    if ":" in to_text(item):
        return to_text(item).rsplit(":", 1)
    return item, None


def numbers_among(words):
    return [word for word in words if NUMBER.fullmatch(word)]


def unquote(literal):
    """Return the text of a string literal of JSON or Python."""
    if "\\" in literal:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):
                return parse(literal)
    return literal[1:-1]


def text_to_id(text):
    """Return the id of text that has its one spelling, or None for a blank."""
    if text in ("", "nan", "NaN"):
        return None
    integer = INTEGER.fullmatch(text)
    if integer and -(2**63) <= int(integer[1]) < 2**64:
        return int(integer[1]) % 2**64
    if SCIENTIFIC.fullmatch(text):
        value = Decimal(text.replace(",", "."))
        if abs(value) > 2**53:
            raise ValueError(f"The id {text} has been rounded.")
        if value == int(value):
            return int(value) % 2**64
    if text in ("True", "TRUE", "False", "FALSE"):
        text = text.lower()
    return xxhash.xxh64_intdigest(text.encode(errors="surrogateescape"))


def transform(value, column):
    if column["transform"] == "log":
        return math.copysign(math.log1p(abs(value)), value)
    return value


def log_bucket(value, parts):
    """Return the bucket of a count, where each doubling has so many parts."""
    fraction, exponent = math.frexp(max(value, 1))
    return int(parts * (exponent - 1) + parts * (2 * fraction - 1))


def mix(word):
    word %= 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def pair(left, right):
    return mix(mix(left + 0x9E3779B97F4A7C15) + right)


def cross(left, right):
    """Return the bag of all the pairs from two bags, which are cut short if they are long."""
    if not (left and right):
        return []
    left_kept = left[-(MOST_PAIRS // min(len(right), LONGEST_SIDE)) :]
    right_kept = right[-(MOST_PAIRS // min(len(left), LONGEST_SIDE)) :]
    return [(pair(a, b), a_weight * b_weight) for a, a_weight in left_kept for b, b_weight in right_kept]


def to_time(cell, digits):
    """Return a time that is stored, in ISO 8601, or a number. If you write dates otherwise, parse them first."""
    text = to_text(cell)
    if not NUMBER.fullmatch(text):
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment
    number = int(Decimal(text))
    if digits and 0 < number < 10 ** len(digits):
        with_century = ("20" + str(number).zfill(len(digits)))[-len(digits.lstrip("Y")) - 4 :]
        return datetime.strptime(with_century.ljust(14, "0"), "%Y%m%d%H%M%S")
    if number in SERIAL_DAYS:
        return datetime(1899, 12, 30) + timedelta(seconds=round(Decimal(text) * 86_400))
    if len(str(number)) in (8, 12, 14) and "1900" <= str(number) < "2200":
        return datetime.strptime(str(number).ljust(14, "0"), "%Y%m%d%H%M%S")
    while abs(number) >= 10**11:
        number //= 1000
    return datetime.fromtimestamp(number, UTC)


def to_days(cell, dates):
    """Return a time as the days since 1970, or None if it is missing."""
    if to_word(cell) in (*dates["rules"]["missing_numbers"], "nat"):
        return None
    seconds = to_time(cell, dates["digits"]).replace(tzinfo=UTC, microsecond=0).timestamp()
    return np.float32(seconds / 86_400)


def character_class(ranges):
    return "".join(rf"\U{first:08x}-\U{last:08x}" for first, last in ranges)


class Encoder:
    """Turns cells into ids. `rules` are always those of the cell's column or join."""

    def __init__(self, description):
        self.decimal_separator = description["decimal"]
        self.patterns = {name: re.compile(text, re.ASCII | re.DOTALL) for name, text in description["patterns"].items()}
        self.time = description["time"]
        self.folds = str.maketrans(description["text"]["folds"])
        whole_words = character_class(description["text"]["whole_words"])
        self.word = re.compile(f"[{whole_words}]|[^{whole_words}{character_class(description['text']['gaps'])}]+")

    def to_bag(self, cell, column):
        """Return a cell's ids, each with its weight."""
        rules = column["rules"]
        if "time_part" in column:
            return self.time_bag(cell, column["time_part"])
        if column["role"] == "text":
            return self.text_bag(cell, rules)
        if column["role"] == "categorical":
            cell_id = self.to_id(cell, rules)
            return [] if cell_id is None else [(cell_id, 1)]
        if "edges" in column:
            return [self.to_bucket(cell, column, column["edges"])]

        items = self.to_items(cell, column)
        if "vector_edges" in column:
            return self.buckets_bag(items, column)
        if column["role"] == "vector":
            return self.vector_bag(items, column)
        if column["role"] == "weighted":
            return self.weighted_bag(items, column)
        return self.mean_bag(items, column)

    def time_bag(self, cell, part):
        if to_word(cell) in (*self.time["rules"]["missing_numbers"], "nat"):
            return []
        moment = to_time(cell, self.time["digits"])
        return [(moment.hour if part == "hour" else moment.weekday(), 1)]

    def text_bag(self, cell, rules):
        text = " ".join(map(to_text, cell)) if isinstance(cell, list) else to_text(cell)
        if to_word(text) in rules["missing_ids"]:
            return []
        text = unicodedata.normalize("NFKD", text).lower().translate(self.folds)
        words = [xxhash.xxh64_intdigest(word.encode()) for word in self.word.findall(text)]
        ids = words[:1]
        for previous, word in pairwise(words):
            ids += [word, pair(previous, word)]
        return [(word, 1 / math.sqrt(len(ids))) for word in ids]

    def vector_bag(self, items, column):
        means = column["scaling"]["means"]
        values = [self.to_number(item, column["rules"]) for item in items]
        if all(value is None for value in values):
            return [(len(means), 1)]
        bag = []
        for value, mean, deviation in zip(values, means, column["scaling"]["deviations"], strict=True):
            standard = 0 if value is None else np.clip((value - mean) / deviation, -MOST_DEVIATIONS, MOST_DEVIATIONS)
            bag.append((len(bag), standard / math.sqrt(len(means))))
        return bag

    def buckets_bag(self, items, column):
        size = len(column["vector_edges"])
        if len(items) != size:
            items = [None] * size
        bag = []
        for position, edges in enumerate(column["vector_edges"]):
            bucket, weight = self.to_bucket(items[position], column, edges)
            bag.append((IDS_PER_POSITION * position + bucket, weight / math.sqrt(size)))
        return bag

    def weighted_bag(self, items, column):
        bag = []
        for id_cell, weight_cell in map(to_pair, items):
            item_id = self.to_id(id_cell, column["rules"])
            weight = self.to_number(weight_cell, column["rules"])
            if item_id is not None:
                bag.append((item_id, transform(1 if weight is None else weight, column)))
        return bag

    def mean_bag(self, items, column):
        ids = [self.to_id(item, column["rules"]) for item in items]
        ids = [item_id for item_id in ids if item_id is not None]
        if column["length"]:
            ids = ids[-column["length"] :]
        return [(item_id, 1 / len(ids)) for item_id in ids]

    def to_id(self, cell, rules):
        """Return a cell's id, or None if it has none."""
        if isinstance(cell, uuid.UUID) and not rules["normalize"]:
            cell = cell.bytes
        if to_word(cell) in rules["missing_ids"]:
            return None
        cell_id = text_to_id(self.spell(cell, rules))
        dropped_words = [*numbers_among(rules["missing_ids"]), rules["pad"]]
        dropped_ids = [text_to_id(self.spell(word, rules)) for word in dropped_words]
        return None if cell_id in dropped_ids else cell_id

    def spell(self, cell, rules):
        """Return the one spelling of a cell's text."""
        text = to_text(cell)
        if rules["normalize"]:
            text = self.patterns["timestamp"].sub(r"\1 \2\3\4\5", text)
            text = self.patterns["midnight"].sub(r"\1", text)
            text = self.patterns["decimal_zero"].sub("0", text)
            text = re.sub("[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]", " ", text)
            text = unicodedata.normalize("NFC", text).strip(" ")
        if rules["whole_numbers"] and self.patterns["thousands"].match(text):
            text = re.sub(r"[^-0-9]", "", text)
        if rules["fold"]:
            text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
            text = text.rstrip(" .,;:!?") or text
        return text

    def to_items(self, cell, column):
        """Return the items of a cell that holds a list."""
        if isinstance(cell, dict):
            return list(cell.items())
        if isinstance(cell, list):
            return cell
        text = to_text(cell).strip()
        if len(text) >= 2 and text[0] + text[-1] == column["rules"]["brackets"]:
            return self.printed_items(text[1:-1])
        return to_text(cell).split(column["separator"])

    def printed_items(self, inside):
        """Return the items between the brackets of a list that a program has printed."""
        if self.patterns["numbers"].fullmatch(inside):
            return [item.removesuffix(".") for item in inside.replace(",", " ").split()]
        items = []
        for literal, scalar, bare in self.patterns["item"].findall(inside):
            if literal:
                items.append(unquote(literal))
            elif scalar:
                items.append(scalar)
            elif bare.rstrip() in ("None", "null", "NULL"):
                items.append(None)
            else:
                items.append(bare)
        return items

    def to_number(self, cell, rules):
        """Return a cell as a float32, or None if it is missing."""
        text = to_word(cell)
        if text in rules["missing_numbers"]:
            return None
        text = re.sub(r"^(.*)\((.*)\)(.*)$", r"-\1\2\3", text)
        text = re.sub(r"^(.*\d)-$", r"-\1", text)
        units = "|".join(map(re.escape, rules["units"]))
        if units:
            text = re.sub(rf"^([+-]?)(?:{units})\s*|\s*(?:{units})$", r"\1", text)
        if text in rules["missing_numbers"]:
            return None
        text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
        text = re.sub("[ '\N{RIGHT SINGLE QUOTATION MARK}]", "", text)

        could_be_decimal = self.decimal_separator == "," and AMBIGUOUS_COMMA.fullmatch(text)
        if COMMAS_AS_THOUSANDS.fullmatch(text) and not could_be_decimal:
            text = text.replace(",", "")
        elif "," in text:
            text = text.replace(".", "").replace(",", ".")

        value = np.float32(float(text))
        if value in np.float32(numbers_among(rules["missing_numbers"])):
            return None
        return value

    def to_bucket(self, cell, column, edges):
        """Return a number's id and weight."""
        try:
            value = to_days(cell, column["dates"]) if "dates" in column else self.to_number(cell, column["rules"])
        except ValueError:
            if "source" not in column:
                raise
            value = None
        if value is None or abs(value) > 1e19:
            return 0, 1
        bucket = 1 + int(np.array(edges, np.float32).searchsorted(value))
        weight = 1 if column["transform"] == "buckets" else transform(value, column)
        return bucket, weight


class Table:
    """An embedding table, sorted by id. It has one more row, of zeros, for the ids that it lacks."""

    def __init__(self, path, dim):
        stored = pq.read_table(path).sort_by("id")
        self.ids = stored["id"].to_numpy()
        rows = stored["embedding"].combine_chunks().flatten().to_numpy().astype(np.float32).reshape(-1, dim)
        if "scale" in stored.column_names:
            rows *= stored["scale"].to_numpy()[:, None]
        self.rows = np.vstack([rows, np.zeros((1, dim), np.float32)])
        self.counts = {name: np.append(stored[name], 0) for name in ("show", "click") if name in stored.column_names}

    def find(self, bag):
        """Return the index of the row of each id in a bag, or -1 for the row of zeros."""
        ids = np.array([bag_id for bag_id, _ in bag], np.uint64)
        indices = self.ids.searchsorted(ids)
        is_present = indices < self.ids.searchsorted(ids, "right")
        return np.where(is_present, indices, -1)


class Model:
    """The folder that `sparseloom export` wrote."""

    def __init__(self, folder):
        folder = Path(folder)
        description = json.loads((folder / "model.json").read_text())
        if description["export_version"] != 2:
            raise ValueError(f"This reads exports of version 2, not {description['export_version']}.")
        self.description = description
        self.encoder = Encoder(description)
        self.columns_by_folded_name = {name.casefold(): name for name in description["needs"]}
        self.session = onnxruntime.InferenceSession(folder / description["graph"], providers=["CPUExecutionProvider"])
        self.tables = {
            name: Table(folder / entry["file"], entry["dim"]) for name, entry in description["tables"].items()
        }
        self.joins = []
        for join in description["joins"] + description["histories"]:
            lines = pq.read_table(folder / join["file"]).to_pylist()
            self.joins.append((join, {line.pop(join["key"]): line for line in lines}))

    def predict(self, examples):
        """Return the predictions, [examples, outputs], for a list of dicts of raw values."""
        embedded = np.zeros((len(examples), self.description["width"]), np.float32)
        lengths = []
        for index, example in enumerate(examples):
            bags = self.to_bags(example)
            for entry in self.description["inputs"]:
                bag = bags[entry["column"]]
                table = self.tables[entry["table"]]
                values = table.rows[table.find(bag)]
                if entry["length"] is None:
                    weights = np.array([weight for _, weight in bag], np.float32)
                    values = weights @ values
                else:  # A sequence, which isn't pooled.
                    lengths.append(len(bag))
                embedded[index, entry["start"] : entry["start"] + values.size] = values.reshape(-1)

        inputs = {"embedded": embedded}
        if lengths:
            inputs["lengths"] = np.array(lengths, np.int64).reshape(len(examples), -1)
        [predictions] = self.session.run(["predictions"], inputs)
        return predictions

    def to_bags(self, example):
        """Return the bag of each column: the example's own, those of joined files, and those of counts."""
        cells = self.needed_cells(example)
        for join, lines_by_id in self.joins:
            key = self.encoder.to_id(cells.get(join["key"]), join["rules"])
            cells |= lines_by_id.get(key) or dict.fromkeys(join["columns"])

        bags = {}
        for column in self.description["columns"]:
            if "crossed" in column:
                bags[column["name"]] = reduce(cross, (bags[name] for name in column["crossed"]))
            else:
                bags[column["name"]] = self.encoder.to_bag(cells.get(column.get("source", column["name"])), column)
        for entry in self.description["counts"]:
            table = self.tables[entry["table"]]
            indices = table.find(bags[entry["column"]])
            shows = table.counts["show"][indices].sum()
            clicks = table.counts["click"][indices].sum()
            bags[entry["show"]] = [(log_bucket(shows + 1, parts=2), 1)]
            bags[entry["rate"]] = [(log_bucket((shows + 2) / (clicks + 1), parts=4), 1)]
        return bags

    def needed_cells(self, example, prefix=""):
        """Return the cells that the model reads, by its names for them. Field b of an object a is the column a.b."""
        cells = {}
        for key, cell in example.items():
            name = self.columns_by_folded_name.get((prefix + key).casefold())
            if name:
                cells[name] = cell
            elif isinstance(cell, dict):
                cells |= self.needed_cells(cell, f"{prefix}{key}.")
        return cells


def read_examples(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(newline="", encoding="utf-8-sig") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line, parse_float=str) for line in file if line.strip()]
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def main(folder, data):
    model = Model(folder)
    examples = read_examples(Path(data))
    absent = set(model.description["needs"])
    for example in examples:
        absent -= model.needed_cells(example).keys()
    if absent:
        sys.exit(f"{data} has no column {', '.join(sorted(absent))}.")

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(output["name"] for output in model.description["outputs"])
    for start in range(0, len(examples), BATCH_SIZE):
        writer.writerows(model.predict(examples[start : start + BATCH_SIZE]))


if __name__ == "__main__":
    main(*sys.argv[1:])
