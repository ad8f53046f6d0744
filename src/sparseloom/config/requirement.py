"""How a `--require` is written. `train --help` loads this module, so it must not import NumPy."""

import math
import operator
import re
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator

from sparseloom.config.values import split_commas

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_REQUIREMENT = re.compile(r"([^<>=]+)(>=|<=|>|<)(.+)")
_OF_SERVED = re.compile(rf"served(?:([-+]{_NUMBER})(%?)|\*({_NUMBER}))?")
_EXAMPLES = "as in 'auc>=0.6', 'auc>=served-0.01' or 'logloss<=served+2%'"


class Requirement(NamedTuple):
    """A bound on a metric: `offset`, plus `share` of the served model's score if it is relative.

    `auc>=0.6` has the offset 0.6. `auc>=served-0.01` has the share 1 and the offset -0.01, and `rmse<=served+2%` the
    share 1.02.
    """

    text: str
    metric: str
    comparison: str
    offset: float
    share: float | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a requirement, or raise a ValueError that ends the sentence "--require is ..., but"."""
        plain = text.replace("\N{GREATER-THAN OR EQUAL TO}", ">=").replace("\N{LESS-THAN OR EQUAL TO}", "<=")
        plain = plain.strip("'\" ")  # Where no shell runs the command, its quotes arrive with it.
        if not re.search("[<>=]", plain):
            raise ValueError(
                f"it has no comparison. A shell takes an unquoted > for a redirection, so quote it all, {_EXAMPLES}"
            )
        match = _REQUIREMENT.fullmatch(plain)
        if match is None:
            raise ValueError(f"it must be a metric, one of >=, <=, > and <, and a bound, {_EXAMPLES}")

        metric = match[1].strip()
        comparison = match[2]
        bound = re.sub(r"\s*([-+*%])\s*", r"\1", match[3].strip().lower())
        if re.fullmatch(rf"[-+]?{_NUMBER}", bound) and math.isfinite(float(bound)):
            return cls(text, metric, comparison, offset=float(bound))
        relative = _OF_SERVED.fullmatch(bound)
        if relative is None:
            raise ValueError(f"its bound must be a number, or served with a margin, {_EXAMPLES}")
        margin, percent, factor = relative.groups()
        if percent:
            return cls(text, metric, comparison, offset=0.0, share=1 + float(margin) / 100)
        return cls(text, metric, comparison, offset=float(margin or 0), share=float(factor or 1))

    @property
    def is_relative(self) -> bool:
        return self.share is not None

    def is_met(self, score: float, served_score: float = 0.0) -> bool:
        bound = self.offset + (self.share or 0.0) * served_score
        return bool(_COMPARISONS[self.comparison](score, bound))


def _checked(text: str) -> str:
    Requirement.parse(text)
    return text


RequirementTexts = Annotated[tuple[Annotated[str, AfterValidator(_checked)], ...], BeforeValidator(split_commas)]
