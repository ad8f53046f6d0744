"""Whether a column's name is that of an id, such as `userId`, or of a quantity, such as `user_age`."""

from typing import Literal

from sparseloom.data.profiling.column_names import name_words, names_a_version

_ID_WORDS = """
    id uid uuid guid key code hash token index idx sku upc ean isbn asin zip zipcode postcode postal fips ip phone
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
_NUMBER_WORDS = {"number", "num", "no", "nr", "nbr"}

_QUANTITIES = """
    age price cost amount amt amnt fee fare charge revenue income salary wage balance budget spend profit gain loss debt
    expenses assets payment limit experience seniority rent tax discount
    count cnt quantity qty total sum mean avg average median min max frequency freq score percent pct ratio
    duration latency delay tenure time distance length width height depth weight wgt wght area volume
    speed temperature temp km miles meters kg cm bytes cents usd eur
    seconds secs sec ms minutes mins hours hrs days weeks months years
    clicks views impressions visits plays likes votes purchases orders sales followers points calls population
"""
_GLUED_QUANTITIES = ("price", "cost", "amount", "amt", "count", "cnt", "qty", "weight", "wgt", "duration", "income")
"""These say the same at the end of a longer word: `unitprice`."""
_COUNTING_WORDS = {"n", "num", "number", "nb", "count", "cnt", "total", "sum", "avg", "mean"}
"""A name that begins with one is a quantity's, whatever it counts: `num_items`."""
_PREPOSITIONS = {"per", "by", "in", "of", "on", "at", "since", "until", "to", "from", "for", "last"}

_NAMES_AN_ID = {*_ID_WORDS.split(), *_ENTITIES.split()}
_MAY_BE_NUMBERED = {*_NAMES_AN_ID, *_NUMBERED.split()}
_NAMES_A_QUANTITY = set(_QUANTITIES.split())


def named_as(name: str) -> Literal["id", "quantity"] | None:
    """Return what a name says that its column holds, if anything.

    The noun decides, which is the last word before any preposition: `price_type` is an id, and `item_price` and
    `clicks_per_item` are quantities.
    """
    words = [word for word in name_words(name) if not word.isdigit()]
    if not words:
        return None
    if words[-1] == "id" or words[0] == "id" or names_a_version(name):
        return "id"
    if len(words) > 1 and words[0] in _COUNTING_WORDS and words[-1] not in _ID_WORDS.split():
        return "quantity"

    end = next((index for index in range(1, len(words)) if words[index] in _PREPOSITIONS), len(words))
    noun = words[end - 1]
    if noun in _NAMES_AN_ID or noun.removesuffix("id") in _MAY_BE_NUMBERED - {noun}:
        return "id"
    if noun in _NUMBER_WORDS and end > 1 and words[end - 2] in _MAY_BE_NUMBERED:
        return "id"
    ends_in_a_quantity = noun.endswith(_GLUED_QUANTITIES) and not noun.endswith("account")
    return "quantity" if noun in _NAMES_A_QUANTITY or ends_in_a_quantity else None
