"""Whether a column's name is that of an id, such as `userId`, or of a quantity, such as `user_age`."""

from typing import Literal

from sparseloom.data.profiling.column_names import name_words, names_a_version

_ID_WORDS = """
    id uid uuid guid key code hash token idx sku upc ean isbn asin zip zipcode postcode postal fips ip phone
    type category cat cate class group segment cluster label status kind zone
"""
_ENTITIES = """
    user customer client member account visitor patient student author artist seller merchant advertiser publisher
    item product article movie film song track album book video game ad adgroup campaign creative banner brand model
    store shop site domain app device os browser channel slot placement session query tag genre topic
    country state region province county city district school department dept team company hotel flight route
"""
_NUMBERED = "order invoice ticket serial part card case room seat house batch lot policy reference ref"
"""These name an id only before a word such as `number`."""
_NUMBER_WORDS = {"number", "num", "no", "nr", "nbr", "index"}
_SURELY_OF_AN_ID = {"id", "zip", "zipcode", "postcode", "sku"}
"""These decide for a noun that says nothing: `user_id_encoded`."""

_QUANTITIES = """
    age price cost amount amt amnt fee fare charge revenue income salary wage balance budget spend profit gain loss debt
    expenses assets limit experience seniority rent tax discount
    count cnt quantity qty total sum mean avg average median min max frequency freq score percent pct ratio
    duration latency delay tenure time distance length width height depth weight wgt wght volume
    speed temperature temp km miles meters kg cm bytes cents usd eur
    seconds secs sec ms minutes mins hours hrs days weeks wks months years yrs
    clicks views impressions visits plays likes votes purchases orders sales followers points calls population
"""
_GLUED_QUANTITIES = ("price", "cost", "amount", "amt", "count", "cnt", "qty", "weight", "wgt", "duration", "income")
"""These say the same at the end of a longer word: `unitprice`."""
_COUNTING_WORDS = {"n", "num", "number", "nb", "count", "cnt", "total", "sum", "avg", "mean"}
"""A name that begins with one is a quantity's, if it counts several: `num_items`."""
_PREPOSITIONS = {"per", "by", "in", "of", "on", "at", "since", "until", "to", "from", "for", "last"}

_NAMES_AN_ID = set(_ID_WORDS.split())
_NAMES_AN_ENTITY = set(_ENTITIES.split())
_MAY_BE_NUMBERED = {*_NAMES_AN_ID, *_NAMES_AN_ENTITY, *_NUMBERED.split()}
_NAMES_A_QUANTITY = set(_QUANTITIES.split())


def named_as(name: str) -> Literal["id", "quantity"] | None:
    """Return what a name says that its column holds, if anything.

    The noun decides, which is the last word before any preposition: `price_type` is an id, and `item_price` and
    `clicks_per_item` are quantities. `price_item` and `num_client` could be either.
    """
    words = [word for word in name_words(name) if not word.isdigit()]
    if not words:
        return None
    if "id" in (words[0], words[-1]) or names_a_version(name):
        return "id"

    end = next((index for index in range(1, len(words)) if words[index] in _PREPOSITIONS), len(words))
    *qualifiers, noun = words[:end]
    is_numbered = noun in _NUMBER_WORDS and bool(qualifiers) and qualifiers[-1] in _MAY_BE_NUMBERED
    ends_in_id = noun.endswith("id") and noun.removesuffix("id") in _MAY_BE_NUMBERED
    if noun in _NAMES_AN_ID or is_numbered or ends_in_id or noun.endswith("code"):
        return "id"

    counts_something = len(words) > 1 and words[0] in _COUNTING_WORDS
    if noun in _MAY_BE_NUMBERED:
        may_be_measured = counts_something or any(map(_is_a_quantity, qualifiers))
        return "id" if noun in _NAMES_AN_ENTITY and not may_be_measured else None
    if counts_something or _is_a_quantity(noun):
        return "quantity"
    return "id" if _SURELY_OF_AN_ID.intersection(qualifiers) else None


def _is_a_quantity(word: str) -> bool:
    is_listed = word in _NAMES_A_QUANTITY or word.removesuffix("s") in _NAMES_A_QUANTITY
    return is_listed or (word.endswith(_GLUED_QUANTITIES) and not word.endswith("account"))
