"""What a column's name says, however it is capitalised and joined."""

import re

_RECBOLE_TYPE = re.compile(r":(token|float)(_seq)?$", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_A-Za-z]+")
_VERSION_WORDS = {"ver", "vers", "os", "osv", "sdk", "firmware", "release", "build"}


def plain_name(name: str) -> str:
    """Return a column's name in lower case, and without the type that RecBole adds, as in `rating:float`."""
    return _RECBOLE_TYPE.sub("", name).lower()


def name_words(name: str) -> list[str]:
    """Return the words of a name in lower case: `event_time` and `eventTime` both give "event" and "time"."""
    return [word.lower() for word in _WORD.findall(_RECBOLE_TYPE.sub("", name))]


def names_a_version(name: str) -> bool:
    """Return whether the name is one such as `app_version`, under which 17.4 is a code and no quantity."""
    words = name_words(name)
    if any(word.endswith("version") and not word.endswith("conversion") for word in words):
        return True
    return bool(words) and words[-1] in _VERSION_WORDS
