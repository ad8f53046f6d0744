"""Warnings about columns that can be read, but perhaps not as their owner means them."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.data.base import Chunk, is_list
from sparseloom.data.cells import items_of, to_id
from sparseloom.data.facts import Facts
from sparseloom.data.faults import reading
from sparseloom.data.numerals import as_text, buffers, is_text
from sparseloom.data.schema import Feature, Schema
from sparseloom.data.source import Source
from sparseloom.data.survey import SAMPLE_ROWS, Survey
from sparseloom.kernels.jit import Ids

_GLANCE_ROWS = 1024
_TOO_FEW = 100
_NEARLY_ALL = 0.8


def doubts(schema: Schema, survey: Survey, undecided: Collection[str], seed: int) -> Iterator[str]:
    chunks = list(survey.sample([each.name for each in schema.features], _GLANCE_ROWS, seed, "glance"))
    largest = max(chunks, key=lambda chunk: len(chunk.rows))
    for feature in schema.features:
        name, cells = feature.name, largest.batch[feature.name]
        if feature.role in ("multi", "sequence"):
            with reading("column", name, largest, survey.locate):
                yield from _of_lists(feature, cells)
        elif name in undecided and feature.role == "numeric":
            facts = survey.facts[name]
            if 0 < 100 * facts["fraction"] < facts["number"]:
                yield (
                    f'"{name}" is taken as numeric for only {facts["fraction"]:,} fraction(s), the first at '
                    f"{survey.locate(facts.firsts['fraction'])}. Say which it is with --numeric or --categorical."
                )
        elif name in undecided and feature.role == "categorical":
            facts = survey.facts[name]
            if (
                facts["fraction"] > facts["text"]
                or _share(cells, r"^\s*([$€£] ?[\d,]+\.\d+|[\d.,]*\d[.,]\d+ ?\D{1,4})$") > 0.5
            ):
                yield (
                    f'"{name}" is read as ids, since some or all of its numbers are text, the first at '
                    f"{survey.locate(facts.firsts['text'])}. Remove any units and words, or name it in --categorical."
                )
            elif not (facts["number"] or facts["text"]):
                yield (
                    f'"{name}" is blank in the {survey.rows:,} rows that were looked at, and any later values are read '
                    "as ids. Name it in --numeric, --categorical or --ignore."
                )
            elif _share(cells, r"[^|^][|^][^|^]") > 0.2:
                yield f'"{name}" is one id a row, but looks like lists. Name it in --multi or --categorical.'

    suspects = _nearly_all_distinct([each for each in schema.features if each.role == "categorical"], chunks, survey)
    if suspects:  # The glance clears most columns, and a large sample judges the rest.
        suspects = _nearly_all_distinct(
            suspects, survey.sample([each.name for each in suspects], SAMPLE_ROWS, seed), survey
        )
    if names := ", ".join(f'"{each.name}"' for each in suspects):
        yield (
            f"The values of {names} are nearly all distinct, as row numbers and times are, so little can be learned "
            "from them as ids. Name such a column in --ignore, or in --numeric if it is a quantity."
        )


class LateFractions:
    """Warns of fractions in columns that became ids because the surveyed rows held only whole numbers."""

    def __init__(self, source: Source, survey: Survey, undecided: Collection[str]) -> None:
        self._source, self._rows = source, survey.rows
        self.columns = [
            name
            for name, facts in survey.facts.items()
            if name in undecided and source.has(name) and facts.role == "categorical"
            if facts["number"] and not facts["fraction"] and 100 * facts["text"] <= facts["number"]
        ]
        """Those that have had none so far."""

    def look(self, chunk: Chunk) -> None:
        for name in self.columns:
            if name in chunk.batch.schema.names and _may_have_fractions(cells := chunk.batch[name]):
                facts = Facts("numbers")
                facts.add(cells, chunk.rows)
                if facts["fraction"]:
                    self.columns = [each for each in self.columns if each != name]
                    self._source.warn(
                        f'"{name}" is read as ids, since it is whole in the first {self._rows:,} rows, but it has a '
                        f"fraction at {self._source.locate(facts.firsts['fraction'])}. Say which it is with --numeric "
                        "or --categorical."
                    )


def _may_have_fractions(cells: pa.Array) -> bool:
    """Much quicker than reading the numbers."""
    if not is_text(cells.type):
        return bool(pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type) or is_list(cells.type))
    content, bounds = buffers(cells)
    text = content[bounds[0] : bounds[-1]].tobytes()
    return any(mark in text for mark in (b".", b",", b"e", b"E"))


def _nearly_all_distinct(features: list[Feature], chunks: Iterable[Chunk], survey: Survey) -> list[Feature]:
    parts: list[list[Ids]] = [[] for _ in features]
    for chunk in chunks:
        for feature, own in zip(features, parts, strict=True):
            with reading("column", feature.name, chunk, survey.locate) as array:
                own.append(to_id(array).ids)
    ids = (np.sort(np.concatenate(own)) for own in parts)
    return [
        feature
        for feature, own in zip(features, ids, strict=True)
        if len(own) >= _TOO_FEW and np.count_nonzero(np.diff(own)) >= _NEARLY_ALL * len(own)
    ]


def _of_lists(feature: Feature, cells: pa.Array) -> Iterator[str]:
    name, (lengths, items) = feature.name, items_of(cells, feature.separator)
    if pa.types.is_floating(items.type) and pc.any(pc.not_equal(items, pc.floor(items))).as_py():
        yield f'"{name}" holds lists of fractions, which are read as ids. Give each a column, or name it in --ignore.'
    elif _share(items, r"^[^:]+:-?\d+(\.\d+)?$") > _NEARLY_ALL:
        yield f'"{name}" looks like pairs of an id and a weight. If it is, name it in --weighted.'
    elif is_text(cells.type) and lengths.max() <= 1 and _share(cells, r"[,;^|] *\w|\d \d") > 0.2:
        yield f'No cell of "{name}" has a "{feature.separator}". If its ids are joined otherwise, pass --separator.'


def _share(cells: pa.Array, pattern: str) -> float:
    """Of the cells with any text, those that match."""
    if not is_text(cells.type):
        return 0.0
    text = as_text(cells)
    filled = int(np.count_nonzero(pc.binary_length(text)))
    return int(np.count_nonzero(pc.match_substring_regex(text, pattern))) / max(filled, 1)
