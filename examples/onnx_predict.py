"""Predictions from `sparseloom export`, with only onnxruntime, PyArrow, NumPy and xxhash.

    sparseloom export runs/a --out exported
    python onnx_predict.py exported rows.csv

The rows may be CSV or TSV with a header, JSON Lines or Parquet. This works for any model, as it follows the rules in
model.json. It goes a row at a time to be easy to port, and trusts its input more than `sparseloom serve` does.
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
from datetime import datetime, time
from decimal import Decimal
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash


def to_text(cell):
    if isinstance(cell, list):
        [cell] = cell or [None]
    if isinstance(cell, datetime | time):
        cell = re.sub(r"(?:\.0+|(\.\d*[1-9])0+)(\D.*)?$", r"\1\2", pa.scalar(cell).cast(pa.string()).as_py())
    elif isinstance(cell, float) and cell == cell:
        cell = pa.scalar(cell).cast(pa.string()).as_py()
    elif isinstance(cell, bytes):
        cell = cell.decode(errors="surrogateescape")
    return "" if cell is None else str(cell).strip(" \t\r")


def to_word(cell):
    """The cell as it is compared with the words for a missing value."""
    return to_text(cell).encode(errors="surrogateescape").strip().lower().decode(errors="surrogateescape")


def numbers_among(words):
    return [word for word in words if re.fullmatch(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)", word)]


def unquoted(literal):
    for read in (json.loads, ast.literal_eval) if "\\" in literal else ():
        with suppress(ValueError, SyntaxError):
            return read(literal)
    return literal[1:-1]


def hashed(text):
    """The id of text that has its one spelling, or None for a blank."""
    if text in ("", "nan", "NaN"):
        return None
    if (plain := re.fullmatch(r"(-?(0|[1-9][0-9]{0,19}))(\.0+|,00?)?", text)) and -(2**63) <= int(plain[1]) < 2**64:
        return int(plain[1]) % 2**64
    if re.fullmatch(r"-?[0-9]([.,][0-9]+[eE]\+?|[.,]?[eE]\+)[0-9]{1,3}", text):
        value = Decimal(text.replace(",", "."))
        if abs(value) > 2**53:
            raise ValueError(f"The id {text} has been rounded.")
        if value == int(value):
            return int(value) % 2**64
    if text in ("True", "TRUE", "False", "FALSE"):
        text = text.lower()
    return xxhash.xxh64_intdigest(text.encode(errors="surrogateescape"))


def named(row, names, prefix=""):
    """The cells of the columns in `names`, which has each under its folded name."""
    found = {}
    for key, cell in row.items():
        if name := names.get((prefix + key).casefold()):
            found[name] = cell
        elif isinstance(cell, dict):
            found |= named(cell, names, f"{prefix}{key}.")
    return found


def transformed(value, column):
    return math.copysign(math.log1p(abs(value)), value) if column["transform"] == "log" else value


def bucket(value, parts):
    fraction, exponent = math.frexp(max(value, 1))
    return int(parts * (exponent - 1) + parts * (2 * fraction - 1))


class Table:
    def __init__(self, path, dim):
        stored = pq.read_table(path).sort_by("id")
        self.ids, self.dim = stored["id"].to_numpy(), dim
        rows = stored["embedding"].combine_chunks().flatten().to_numpy().astype(np.float32).reshape(-1, dim)
        if "scale" in stored.column_names:
            rows *= stored["scale"].to_numpy()[:, None]
        # Ids that the table doesn't have read one more row, of zeros.
        self.rows = np.vstack([rows, np.zeros((1, dim), np.float32)])
        self.counts = {key: np.append(stored[key], 0) for key in ("show", "click") if key in stored.column_names}

    def find(self, ids):
        ids = np.array(ids, np.uint64)
        places, beyond = self.ids.searchsorted(ids), self.ids.searchsorted(ids, "right")
        return np.where(places < beyond, places, -1)


class Model:
    def __init__(self, folder):
        folder = Path(folder)
        self.about = about = json.loads((folder / "model.json").read_text())
        if about["export_version"] != 2:
            raise ValueError(f"This reads exports of version 2, not {about['export_version']}.")
        self.patterns = {name: re.compile(each, re.ASCII | re.DOTALL) for name, each in about["patterns"].items()}
        self.names = {name.casefold(): name for name in about["needs"]}
        self.session = onnxruntime.InferenceSession(folder / about["graph"], providers=["CPUExecutionProvider"])
        self.tables = {name: Table(folder / each["file"], each["dim"]) for name, each in about["tables"].items()}
        self.joins = [
            (join, {line.pop(join["key"]): line for line in pq.read_table(folder / join["file"]).to_pylist()})
            for join in about["joins"]
        ]

    def spelled(self, cell, rules):
        text = to_text(cell)
        if rules["normalize"]:
            text = self.patterns["timestamp"].sub(r"\1 \2\3\4\5", text)
            text = self.patterns["decimal_zero"].sub("0", text)
            text = unicodedata.normalize("NFC", re.sub("[\xa0\u202f]", " ", text)).strip(" ")
        if rules["whole_numbers"] and self.patterns["thousands"].match(text):
            text = re.sub(r"[^-0-9]", "", text)
        if rules["fold"]:
            text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
            text = text.rstrip(" .,;:!?") or text
        return text

    def id(self, cell, rules):
        """None for a blank."""
        if isinstance(cell, uuid.UUID) and not rules["normalize"]:
            cell = cell.bytes
        if to_word(cell) in rules["missing_ids"]:
            return None
        key = hashed(self.spelled(cell, rules))
        dropped = [hashed(self.spelled(word, rules)) for word in (*numbers_among(rules["missing_ids"]), rules["pad"])]
        return None if key in dropped else key

    def items(self, cell, column):
        if isinstance(cell, dict):
            return list(cell.items())
        if isinstance(cell, list):
            return cell
        text, brackets = to_text(cell).strip(), column["rules"]["brackets"]
        if len(text) < 2 or text[0] + text[-1] != brackets:
            return to_text(cell).split(column["separator"])
        if self.patterns["numbers"].fullmatch(text[1:-1]):
            return [item.removesuffix(".") for item in text[1:-1].replace(",", " ").split()]
        return [
            unquoted(literal) if literal else scalar or (None if bare.rstrip() in ("None", "null", "NULL") else bare)
            for literal, scalar, bare in self.patterns["item"].findall(text[1:-1])
        ]

    def number(self, cell, rules):
        """None if it is missing."""
        text = to_word(cell)
        if text in rules["missing_numbers"]:
            return None
        if unit := "|".join(map(re.escape, rules["units"])):
            text = re.sub(rf"^([+-]?)(?:{unit})\s?|\s?(?:{unit})$", r"\1", text)
        text = re.sub("[ ']", "", unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-"))
        unclear = re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text)
        if re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text) and not (unclear and self.about["decimal"] == ","):
            text = text.replace(",", "")
        elif "," in text:
            text = text.replace(".", "").replace(",", ".")
        value = np.float32(float(text))
        return None if value in np.float32(numbers_among(rules["missing_numbers"])) else value

    def bucketed(self, cell, column, edges):
        """A number's id and weight."""
        if (value := self.number(cell, column["rules"])) is None:
            return 0, 1
        key = 1 + int(np.array(edges, np.float32).searchsorted(value))
        return key, 1 if column["transform"] == "buckets" else transformed(value, column)

    def vector(self, items, column):
        size, bag = len(column["vector_edges"]), []
        for position, edges in enumerate(column["vector_edges"]):
            key, weight = self.bucketed(items[position] if len(items) == size else None, column, edges)
            bag.append((1000 * position + key, weight / math.sqrt(size)))
        return bag

    def bag(self, cell, column):
        """A cell's ids, each with its weight."""
        rules = column["rules"]
        if column["role"] == "categorical":
            return [] if (key := self.id(cell, rules)) is None else [(key, 1)]
        if "edges" in column:
            return [self.bucketed(cell, column, column["edges"])]
        items = self.items(cell, column)
        if "vector_edges" in column:
            return self.vector(items, column)
        if column["role"] == "weighted":
            pairs = [(self.id(key, rules), self.number(weight, rules)) for key, weight in map(to_pair, items)]
            return [(key, transformed(1 if w is None else w, column)) for key, w in pairs if key is not None]
        ids = [key for item in items if (key := self.id(item, rules)) is not None][-(column["length"] or 0) :]
        return [(key, 1 / len(ids)) for key in ids]

    def bags(self, row):
        row = named(row, self.names)
        for join, lines in self.joins:
            row |= lines.get(self.id(row.get(join["key"]), join["rules"])) or dict.fromkeys(join["columns"])
        bags = {column["name"]: self.bag(row.get(column["name"]), column) for column in self.about["columns"]}
        for each in self.about["counts"]:
            table = self.tables[each["table"]]
            places = table.find([key for key, _ in bags[each["column"]]])
            show, click = (table.counts[key][places].sum() for key in ("show", "click"))
            bags[each["show"]] = [(bucket(show + 1, 2), 1)]
            bags[each["rate"]] = [(bucket((show + 2) / (click + 1), 4), 1)]
        return bags

    def predict(self, rows):
        """From a list of dicts of raw values to [rows, outputs]."""
        embedded, lengths = np.zeros((len(rows), self.about["width"]), np.float32), []
        for target, bags in zip(embedded, map(self.bags, rows), strict=True):
            for each in self.about["inputs"]:
                table, bag = self.tables[each["table"]], bags[each["column"]]
                values = table.rows[table.find([key for key, _ in bag])]
                if each["length"] is None:
                    values = np.array([weight for _, weight in bag], np.float32) @ values
                else:
                    lengths.append(len(bag))
                target[each["start"] : each["start"] + values.size] = values.reshape(-1)
        feed = {"lengths": np.array(lengths, np.int64).reshape(len(rows), -1)} if lengths else {}
        return self.session.run(["predictions"], {"embedded": embedded, **feed})[0]


def to_pair(item):
    if isinstance(item, dict):
        return tuple(item.values())
    if isinstance(item, list | tuple):
        return item
    return to_text(item).rsplit(":", 1) if ":" in to_text(item) else (item, None)


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(newline="", encoding="utf-8-sig") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line, parse_float=str) for line in file if line.strip()]
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def main(folder, data):
    model, rows = Model(folder), read(Path(data))
    if absent := set(model.about["needs"]).difference(*(named(row, model.names) for row in rows)):
        sys.exit(f"{data} has no column {', '.join(sorted(absent))}.")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(output["name"] for output in model.about["outputs"])
    for start in range(0, len(rows), 1024):
        writer.writerows(model.predict(rows[start : start + 1024]))


if __name__ == "__main__":
    main(*sys.argv[1:])
