"""Vowpal Wabbit's text format: `label weight base 'tag|namespace feature:value ... |...`."""

import re

from sparseloom.data.formats.options import Options
from sparseloom.data.formats.records import ParsedRecords
from sparseloom.data.formats.sparse_text import FEATURES, NUMBER, SparseTextReader
from sparseloom.kernels.parse import wabbit

# Unlike cells joined by bars, a line has a space before its first bar, or after every namespace.
_SPACE_BEFORE_BAR = rf"{NUMBER} +(?:[^\s|]+ +){{0,3}}[^\s|]*\|"
_SPACE_AFTER_NAMESPACES = rf"(?:{NUMBER}|'[^\s|]* *)?(?:\|[^\s|]* [^|]*)+$"
_TAGGED = re.compile(r"[^\s|]+\|(?P<namespace>[^\s|:]*)(?::\S+)? (?P<rest>.*)")
_ANOTHER_NAMESPACE = r" \|\S* +[^\s|]"


class WabbitReader(SparseTextReader):
    """Each namespace is a column, and the one without a name is `features`."""

    format = "Vowpal Wabbit"
    _pair_form = "name or name:value"
    _label_hint = ", and ids come after a |"

    @classmethod
    def _fits_line(cls, line: str, options: Options) -> bool:
        if re.match(_SPACE_BEFORE_BAR, line) or re.match(_SPACE_AFTER_NAMESPACES, line):
            return True
        return _has_tag_without_label(line, options)

    def _run_parser(self, parsed: ParsedRecords) -> int:
        return wabbit.parse(parsed.data, parsed.out)

    def _explain(self, parsed: ParsedRecords, fault: int, detail: int) -> str:
        if fault == wabbit.NO_BAR:
            return " has no | before its features. Fix the row"
        return super()._explain(parsed, fault, detail)


def _has_tag_without_label(line: str, options: Options) -> bool:
    """Tell whether a line is like `req7|user u5 |item i1`.

    With one namespace it might be two cells, so the model must know that namespace.
    """
    tagged = _TAGGED.match(line)
    if tagged is None:
        return False
    if re.search(_ANOTHER_NAMESPACE, tagged["rest"]):
        return True
    return (tagged["namespace"] or FEATURES) in options.known
