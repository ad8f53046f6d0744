"""Columns that can be read, but perhaps not as their owner means them.

What would give a wrong model is refused. What only the user can judge draws a warning.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.arrays import Ids
from sparseloom.data.bad_rows import column_errors, without_bad_cells
from sparseloom.data.cells import numbers
from sparseloom.data.cells.ids import to_id
from sparseloom.data.cells.numbers import buffers, is_text, to_numbers
from sparseloom.data.cells.spellings import fold, has_only_digits
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.profiling import list_guesses
from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.data.profiling.profiler import SAMPLE_ROWS, Profiler
from sparseloom.data.profiling.sample import ColumnSample, commonest, count_distinct, quoted, share
from sparseloom.data.schema import Feature, Label, Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError

_TOO_FEW = 100
_NEARLY_ALL = 0.8
_FEW_NUMBERS = 20
_FEW_WORDS = 8
_MOST_WORDS_COMPARED = 500


def check_label(label: Label, facts: ColumnStats, rows: str) -> None:
    """Refuse a label that nothing can be learned from, or whose task is unclear. `rows` says which were counted."""
    if label.positive is None:
        values = {facts.lowest, facts.highest} if facts["number"] else set()
        only = f"{facts.lowest:g}" if len(values) == 1 else None
    else:
        words = [word for word in facts.words if word == label.negative or word not in label.rules.missing_numbers]
        words = [word for word in words if word]
        only = f'"{words[0]}"' if len(words) == 1 else None
    if only is not None:
        raise InputError(
            f'The label "{label.name}" has only one value, {only}, in {rows}, so there is nothing to tell apart. '
            "Training needs negatives as well as positives: add the missing kind of rows, such as items that were "
            f"shown and not chosen. To train on one value all the same, pass --task {label.task}."
        )
    if label.positive is None and label.task == "regression" and _is_binary_with_strays(facts):
        raise InputError(
            f'The label "{label.name}" is binary in most rows, but {facts.strays:,} of {facts["number"]:,} have other '
            "numbers. If those are faults, fix them, or pass --task binary with --on-bad-rows skip. To predict the "
            "number, pass --task regression."
        )


def _is_binary_with_strays(facts: ColumnStats) -> bool:
    """An amount that is mostly 0 is now and then 1 by chance, so ones must be common beside the strays."""
    has_negatives = facts["zero"] or facts["minus one"]
    return bool(has_negatives and 2 * facts.strays < facts["number"] and 10 * facts["one"] >= facts.strays)


def check_features(
    schema: Schema, survey: Profiler, samples: Mapping[str, ColumnSample], guessed: Collection[str], seed: int
) -> None:
    """Refuse or warn of each feature that may be misread. `guessed` names those whose role came from the data."""
    for feature in schema.features:
        sample = samples[feature.name]
        if feature.role in ("multi", "sequence"):
            _check_lists(feature, sample, feature.name in guessed)
        elif feature.name in guessed and feature.role == "numeric":
            _check_numeric(feature, sample, survey)
        elif feature.name in guessed and feature.role == "categorical":
            _check_categorical(feature, sample, survey)
        if feature.role == "categorical" and sample.has_text:
            _check_spellings(feature, sample.cells)

    suspects = [
        feature
        for feature in schema.features
        if feature.role == "categorical" and feature.name in guessed
        if _are_nearly_all_distinct(len(samples[feature.name].cells), count_distinct(samples[feature.name].cells))
    ]
    if suspects:  # The small sample clears most columns, and a large one judges the rest.
        chunks = survey.sample([feature.name for feature in suspects], SAMPLE_ROWS, seed)
        suspects = _nearly_all_distinct(suspects, chunks, survey)
    if suspects:
        notices.warn(
            f"The values of {quoted(feature.name for feature in suspects)} are nearly all distinct, so little can be "
            "learned from them as ids. Name such a column in --ignore, in --numeric if it is a quantity, or in "
            "--categorical if its ids will come again."
        )


def _check_numeric(feature: Feature, sample: ColumnSample, survey: Profiler) -> None:
    facts = survey.stats.get(feature.name)
    if facts is None or facts.read_as != "undecided":
        return
    others_have_commas = any(other["decimal comma"] for other in survey.stats.values() if other.role(None) == "numeric")
    if others_have_commas and sample.has_text and share(sample.cells, r"^-?([1-9]\d{0,2}\.\d{3}|\d{1,3})$") == 1:
        raise InputError(
            f'{survey.locate(facts.firsts["number"])}: the points in column "{feature.name}" may mark thousands, as '
            "other columns have decimal commas. Save the numbers without thousands marks, or if these are fractions, "
            "name the column in --numeric."
        )
    if 0 < 100 * facts["fraction"] < facts["number"]:
        notices.warn(
            f'"{feature.name}" is taken as numeric for only {facts["fraction"]:,} fraction(s), the first at '
            f"{survey.locate(facts.firsts['fraction'])}. Say which it is with --numeric or --categorical."
        )


def _check_categorical(feature: Feature, sample: ColumnSample, survey: Profiler) -> None:
    name, facts = feature.name, survey.stats[feature.name]
    if not (facts["number"] or facts["text"]):
        notices.warn(
            f'"{name}" is blank in the {survey.rows:,} rows that were looked at, so nothing is learned from it yet.'
        )
    elif facts["fraction"] and facts["text"]:
        _check_words_among_fractions(feature, sample.cells, survey.locate(facts.firsts["text"]))
    elif facts["text"] and _may_be_lists_of_words(feature, sample):
        notices.warn(
            f'Each cell of "{name}" is read as one id, but its words may be lists. If they are, name it in --multi '
            "and pass --separator ' '. If not, name it in --categorical."
        )


def _may_be_lists_of_words(feature: Feature, sample: ColumnSample) -> bool:
    """Tags make many cells of few words. Names and titles have more words than there are cells."""
    if not share(sample.cells, " ") or not list_guesses.looks_like_lists(sample, " ", feature.rules):
        return False
    words = sample.lists(" ", feature.rules).items
    return count_distinct(words) <= count_distinct(sample.cells) or share(words, r"^[A-Za-z]*\d") > _NEARLY_ALL


def _check_words_among_fractions(feature: Feature, cells: pa.Array, where: str) -> None:
    """Many different fractions are quantities, of which a model would learn nothing as ids."""
    values, styles = to_numbers(cells, rules=feature.rules)
    words = cells[:0] if styles is None else cells.filter(styles == numbers.TEXT)
    fractions = values[values > np.floor(values)]
    if share(words, r"^\d+\.\d+\.\d") > 0.5:  # These are versions.
        return
    common = commonest(words, _FEW_WORDS + 1)
    are_quantities = len(np.unique(fractions)) > min(_FEW_NUMBERS, max(_NEARLY_ALL * len(fractions), _FEW_WORDS))
    if are_quantities and (len(common) <= _FEW_WORDS or len(words) < 0.1 * len(fractions)):
        such_as = f", such as {quoted(common[:3])}" if common else ""
        raise InputError(
            f'{where}: column "{feature.name}" has text among its numbers{such_as}. Name words that mean "no value" '
            "in --missing. To have such rows reported or skipped, name the column in --numeric, or to read it as ids, "
            "in --categorical."
        )
    if len(fractions) > len(words):
        notices.warn(
            f'"{feature.name}" is read as ids, since some of its numbers are text, the first at {where}. Say which it '
            "is with --numeric or --categorical."
        )


def _check_lists(feature: Feature, sample: ColumnSample, is_guessed: bool) -> None:
    name, lists = feature.name, sample.lists(feature.separator, feature.rules)
    if share(lists.items, list_guesses.PAIR) > _NEARLY_ALL:
        notices.warn(f'"{name}" looks like pairs of an id and a weight. If it is, name it in --weighted.')
    elif not is_guessed and lists.lengths.max(initial=0) <= 1 and share(sample.cells, r"[,;^|] *\w|\w \w") > 0.2:
        notices.warn(
            f'No cell of "{name}" has a "{feature.separator}". If its ids are joined otherwise, pass --separator.'
        )
    _check_spellings(feature, lists.items)


def _check_spellings(feature: Feature, cells: pa.Array) -> None:
    """Name words that --fold would make one. They stay apart, as hashes and codes differ by case."""
    if feature.rules.fold or not 1 < count_distinct(cells) <= _MOST_WORDS_COMPARED:
        return
    if has_only_digits(cells) or not share(cells, "[^-_a-z0-9]"):
        return
    spellings = defaultdict(list)
    for word in commonest(cells, _MOST_WORDS_COMPARED):
        spellings[fold(word)].append(word)
    # True and TRUE, for one, are a single id already.
    groups = [words for words in spellings.values() if len(words) > 1 and _count_ids(words, feature) > 1]
    if groups:
        examples = "; ".join(quoted(words[:4]) for words in groups[:5])
        notices.warn(
            f'In "{feature.name}", {len(groups):,} word(s) are spelled in several ways, each of which is an id of its '
            f"own: {examples}. To make them one, pass --fold {feature.name}."
        )


def _count_ids(words: list[str], feature: Feature) -> int:
    return len(np.unique(without_bad_cells(partial(to_id, rules=feature.rules), pa.array(words)).ids))


def _nearly_all_distinct(features: list[Feature], chunks: Iterable[Chunk], survey: Profiler) -> list[Feature]:
    parts: dict[str, list[Ids]] = {feature.name: [] for feature in features}
    for chunk in chunks:
        for feature in features:
            with column_errors("column", feature.name, chunk, survey.locate) as array:
                parts[feature.name].append(to_id(array, feature.rules).ids)
    suspects = []
    for feature in features:
        ids = np.sort(np.concatenate(parts[feature.name]))
        if _are_nearly_all_distinct(len(ids), int(np.count_nonzero(np.diff(ids)))):
            suspects.append(feature)
    return suspects


def _are_nearly_all_distinct(cells: int, distinct: int) -> bool:
    return cells >= _TOO_FEW and distinct >= _NEARLY_ALL * cells


class LateFractions:
    """Refuses fractions in columns that became ids because the surveyed rows held no other numbers than whole ones."""

    def __init__(self, source: Source, survey: Profiler, guessed: Collection[str]) -> None:
        self._source, self._rows = source, survey.rows
        self._rules = {
            name: facts.rules
            for name, facts in survey.stats.items()
            if name in guessed and source.has(name) and facts.read_as == "undecided"
            if facts.role(survey.decimal_separator(None)) == "categorical" and not facts["fraction"]
            if 100 * facts["text"] <= facts["number"]
        }
        self.columns = list(self._rules)

    def check(self, chunk: Chunk) -> None:
        for name, rules in self._rules.items():
            if name in chunk.batch.schema.names and _may_have_fractions(cells := chunk.batch[name]):
                facts = ColumnStats("numbers", rules=rules)
                facts.add(cells, chunk.rows)
                if facts["fraction"] > facts["text"]:
                    raise InputError(
                        f'{self._source.locate(facts.firsts["fraction"])}: column "{name}" has a fraction, but it is '
                        f"read as ids, since the first {self._rows:,} rows have none. Say which it is with --numeric "
                        "or --categorical."
                    )


def _may_have_fractions(cells: pa.Array) -> bool:
    """Rule out most columns much more quickly than reading their numbers would."""
    if not is_text(cells.type):
        return bool(pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type) or is_list(cells.type))
    content, bounds = buffers(cells)
    text = content[bounds[0] : bounds[-1]].tobytes()
    return any(mark in text for mark in (b".", b",", b"e", b"E"))
