"""Features that can be read, but perhaps not as their owner means them.

What would give a wrong model is refused. What only the user can judge draws a warning.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.arrays import Ids
from sparseloom.data.bad_rows import column_errors, without_bad_cells
from sparseloom.data.cells import numbers
from sparseloom.data.cells.arrow_text import all_bytes, is_text, matches
from sparseloom.data.cells.ids import to_id
from sparseloom.data.cells.numbers import to_numbers
from sparseloom.data.cells.spellings import fold, has_only_digits
from sparseloom.data.features.feature import Feature
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.packing import Portable
from sparseloom.data.profiling import list_guesses
from sparseloom.data.profiling.column_names import names_a_version
from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.data.profiling.profiler import SAMPLE_ROWS, Profiler
from sparseloom.data.profiling.quantity_names import named_as
from sparseloom.data.profiling.sample import ColumnSample, commonest, count_distinct, quoted, share, without_words
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError

_FEWEST_CELLS_JUDGED = 100
_NEARLY_ALL = 0.8
_FEW_NUMBERS = 20
_FEW_WORDS = 8
_MAX_WORDS_COMPARED = 500
_POINT_BEFORE_THREE_DIGITS = r"^[^\d.]*[1-9]\d{0,2}\.\d{3}\D*$"
_BELOW_A_THOUSAND = r"^[^\d.]*\d{1,3}\D*$"
_ONE_OR_TWO_IDS = r"^(0|[1-9]\d*)(,(0|[1-9]\d*))?$"


def check_features(
    schema: Schema, profiler: Profiler, samples: Mapping[str, ColumnSample], guessed: Collection[str], seed: int
) -> None:
    """Refuse or warn of each feature that may be misread.

    Args:
        schema: The features, with their roles.
        profiler: One that has collected the columns' statistics.
        samples: A sample of each feature's cells.
        guessed: The features whose role came from the data.
        seed: The seed of a larger sample, should one be needed.
    """
    guessed_ids = []
    for feature in schema.features:
        if feature.name not in samples:  # It is made from another column.
            continue
        sample = samples[feature.name]
        is_guessed = feature.name in guessed
        if feature.role in ("multi", "sequence"):
            _check_lists(feature, sample, is_guessed)
        elif is_guessed and feature.role == "numeric":
            _check_numeric(feature, sample, profiler)
        elif is_guessed and feature.role == "categorical":
            _check_categorical(feature, sample, profiler)
            if feature.name not in schema.read_both_ways:
                guessed_ids.append(feature)
        if feature.role == "categorical" and sample.has_text:
            _check_spellings(feature, sample.cells)

    if schema.decimal == profiler.decimal_separator(None):  # Or else a flag has said what commas are.
        _note_commas_that_may_join_ids(profiler, samples, guessed)
    _check_ids_recur(guessed_ids, profiler, samples, seed)


def _check_numeric(feature: Feature, sample: ColumnSample, profiler: Profiler) -> None:
    stats = profiler.stats.get(feature.name)
    if stats is None or stats.holds_quantities:
        return

    reason = _why_points_may_mark_thousands(feature, sample, profiler)
    if reason is not None:
        where = profiler.locate(stats.first_examples["number"])
        raise InputError(
            f'{where}: the points in column "{feature.name}" may mark thousands, as {reason}. '
            "Save the numbers without thousands marks, or if these are fractions, name the column in --numeric."
        )
    if (
        stats.read_as == "undecided"
        and 0 < 100 * stats["fraction"] < stats["number"]
        and named_as(feature.name) != "quantity"
    ):
        where = profiler.locate(stats.first_examples["fraction"])
        notices.warn(
            f'"{feature.name}" is taken as numeric for only {stats["fraction"]:,} fraction(s), the first at {where}. '
            "Say which it is with --numeric or --categorical."
        )


def _why_points_may_mark_thousands(feature: Feature, sample: ColumnSample, profiler: Profiler) -> str | None:
    """Return why a column of numbers such as `950` and `1.250` would be misread as fractions, if it would."""
    if not sample.has_text:
        return None
    cells = without_words(sample.cells, feature.rules.missing_numbers)
    with_point = cells.filter(matches(cells, _POINT_BEFORE_THREE_DIGITS))
    whole = cells.filter(matches(cells, _BELOW_A_THOUSAND))
    if not len(with_point) or len(with_point) + len(whole) < len(cells):
        return None
    if _columns_with_decimal_commas(profiler):
        return "other columns have decimal commas"
    # Whoever writes 950 and not 950.000 would write a fraction as 1.25, and not as 1.250.
    if share(whole, "[1-9]") and share(with_point, r"0\D*$"):
        return "each has three digits after it, and the other numbers are whole"
    return None


def _columns_with_decimal_commas(profiler: Profiler) -> list[str]:
    return [name for name, stats in profiler.stats.items() if stats["decimal comma"] and stats.role(None) == "numeric"]


def _note_commas_that_may_join_ids(
    profiler: Profiler, samples: Mapping[str, ColumnSample], guessed: Collection[str]
) -> None:
    """Say that `8,24` is read as one number, unless a cell such as `8,05` or a flag shows that commas mark decimals."""
    names = _columns_with_decimal_commas(profiler)
    if not all(name in guessed and share(samples[name].cells, _ONE_OR_TWO_IDS) > 0.9 for name in names):
        return
    if any(share(samples[name].cells, r",0\d") for name in names):
        return
    for name in names:
        notices.note(
            f'The commas in "{name}" are read as decimal marks. If they join ids, name it in --multi. If not, name '
            "it in --numeric, or pass --decimal , for every column."
        )


def _check_categorical(feature: Feature, sample: ColumnSample, profiler: Profiler) -> None:
    name = feature.name
    stats = profiler.stats[name]
    if not (stats["number"] or stats["text"]):
        notices.warn(
            f'"{name}" is blank in the {profiler.rows:,} rows that were looked at, so nothing is learned from it yet.'
        )
    elif stats["fraction"] and stats["text"]:
        _check_words_among_fractions(feature, sample.cells, profiler.locate(stats.first_examples["text"]))
    elif stats["text"] and _may_be_lists_of_words(feature, sample):
        notices.warn(
            f'Each cell of "{name}" is read as one id, but its words may be lists. If they are, name it in --multi '
            "and pass --separator ' ', or for prose in --text. If not, name it in --categorical."
        )


def _may_be_lists_of_words(feature: Feature, sample: ColumnSample) -> bool:
    """Tell tags, which make many cells of few words, from names and titles, which have more words than cells."""
    if not share(sample.cells, " ") or not list_guesses.looks_like_lists(sample, " ", feature.rules):
        return False
    words = sample.lists(" ", feature.rules).items
    return count_distinct(words) <= count_distinct(sample.cells) or share(words, r"^[A-Za-z]*\d") > _NEARLY_ALL


def _check_words_among_fractions(feature: Feature, cells: pa.Array, where: str) -> None:
    """Refuse many different fractions as ids. They are quantities, of which a model would learn nothing that way."""
    values, styles = to_numbers(cells, rules=feature.rules)
    words = cells[:0] if styles is None else cells.filter(styles == numbers.TEXT)
    if names_a_version(feature.name) or share(words, r"^\d+\.\d+\.\d") > 0.5:
        return

    fractions = values[values > np.floor(values)]
    too_many_for_ids = min(_FEW_NUMBERS, max(_NEARLY_ALL * len(fractions), _FEW_WORDS))
    are_quantities = len(np.unique(fractions)) > too_many_for_ids
    common_words = commonest(words, _FEW_WORDS + 1)
    words_are_exceptions = len(common_words) <= _FEW_WORDS or len(words) < 0.1 * len(fractions)
    if are_quantities and words_are_exceptions:
        such_as = f", such as {quoted(common_words[:3])}" if common_words else ""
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
    name = feature.name
    lists = sample.lists(feature.separator, feature.rules)
    if share(lists.items, list_guesses.PAIR) > _NEARLY_ALL:
        notices.warn(f'"{name}" looks like pairs of an id and a weight. If it is, name it in --weighted.')
    elif not is_guessed and not lists.count_with_several and share(sample.cells, r"[,;^|] *\w|\w \w") > 0.2:
        notices.warn(
            f'No cell of "{name}" has a "{feature.separator}". If its ids are joined otherwise, pass --separator.'
        )
    _check_spellings(feature, lists.items)


def _check_spellings(feature: Feature, cells: pa.Array) -> None:
    """Name words that --fold would make one. They stay apart, as hashes and codes differ by case."""
    if feature.rules.fold or not 1 < count_distinct(cells) <= _MAX_WORDS_COMPARED:
        return
    if has_only_digits(cells) or not share(cells, "[^-_a-z0-9]"):
        return

    spellings = defaultdict(list)
    for word in commonest(cells, _MAX_WORDS_COMPARED):
        spellings[fold(word)].append(word)
    # True and TRUE, for one, are a single id already.
    groups = [words for words in spellings.values() if len(words) > 1 and _count_ids(words, feature) > 1]
    if groups:
        first_groups = "; ".join(quoted(words[:4]) for words in groups[:5])
        notices.warn(
            f'In "{feature.name}", {len(groups):,} word(s) are spelled in several ways, each of which is an id of its '
            f"own: {first_groups}. To make them one, pass --fold {feature.name}."
        )


def _count_ids(words: list[str], feature: Feature) -> int:
    bags = without_bad_cells(partial(to_id, rules=feature.rules), pa.array(words))
    return len(np.unique(bags.ids))


def _check_ids_recur(
    features: list[Feature], profiler: Profiler, samples: Mapping[str, ColumnSample], seed: int
) -> None:
    """Warn of ids that are nearly all distinct. The small sample clears most columns, and a large one the rest."""
    suspects = []
    for feature in features:
        cells = samples[feature.name].cells
        if _are_nearly_all_distinct(len(cells), count_distinct(cells)):
            suspects.append(feature)
    if not suspects:
        return

    id_parts: dict[str, list[Ids]] = {feature.name: [] for feature in suspects}
    for chunk in profiler.sample(list(id_parts), SAMPLE_ROWS, seed):
        for feature in suspects:
            with column_errors("column", feature.name, chunk, profiler.locate) as cells:
                id_parts[feature.name].append(to_id(cells, feature.rules).ids)

    names = []
    for name, parts in id_parts.items():
        ids = np.sort(np.concatenate(parts))
        if _are_nearly_all_distinct(len(ids), int(np.count_nonzero(np.diff(ids)))):
            names.append(name)
    if names:
        notices.warn(
            f"The values of {quoted(names)} are nearly all distinct, so little can be learned from them as ids. Name "
            "such a column in --ignore, in --numeric if it is a quantity, in --text if it is prose, or in "
            "--categorical if its ids will come again."
        )


def _are_nearly_all_distinct(count: int, distinct: int) -> bool:
    return count >= _FEWEST_CELLS_JUDGED and distinct >= _NEARLY_ALL * count


class LateFractions(Portable):
    """A check for fractions in `columns`, which became ids because the profiled examples had only whole numbers."""

    def __init__(self, source: Source, profiler: Profiler, guessed: Collection[str]) -> None:
        self._source = source
        self._examples_profiled = profiler.rows
        decimal_separator = profiler.decimal_separator(None)
        self._rules = {}
        for name, stats in profiler.stats.items():
            if name not in guessed or not source.has(name) or stats.read_as != "undecided":
                continue
            has_whole_numbers = not stats["fraction"] and 100 * stats["text"] <= stats["number"]
            if has_whole_numbers and stats.role(decimal_separator) == "categorical":
                self._rules[name] = stats.rules
        self.columns = list(self._rules)

    def check(self, chunk: Chunk) -> None:
        """Refuse a chunk that has a fraction in one of the columns."""
        for name, rules in self._rules.items():
            if name not in chunk.batch.schema.names or not _may_have_fractions(chunk.batch[name]):
                continue
            stats = ColumnStats("numbers", rules=rules)
            stats.add(chunk.batch[name], chunk.rows)
            if stats["fraction"] > stats["text"]:
                where = self._source.locate(stats.first_examples["fraction"])
                raise InputError(
                    f'{where}: column "{name}" has a fraction, but it is read as ids, since the first '
                    f"{self._examples_profiled:,} rows have none. Say which it is with --numeric or --categorical."
                )


def _may_have_fractions(cells: pa.Array) -> bool:
    """Rule out most columns much more quickly than reading their numbers would."""
    if not is_text(cells.type):
        return bool(pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type) or is_list(cells.type))
    text = all_bytes(cells).tobytes()
    return any(character in text for character in (b".", b",", b"e", b"E"))
