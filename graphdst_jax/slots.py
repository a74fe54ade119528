"""Slots, and when two spellings name the same one."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_SEPARATORS = re.compile(r"[\s_-]+")
# The short names of DAMD, UBAR and MultiWOZ_Evaluation.
_FULL_NAMES = {
    "leave": "leaveat",
    "arrive": "arriveby",
    "price": "pricerange",
    "dest": "destination",
    "depart": "departure",
}
CONVLAB_NAMES = {"pricerange": "price range", "leaveat": "leave at", "arriveby": "arrive by"}


class Slot(NamedTuple):
    """A slot, by its domain and name."""

    domain: str
    name: str

    def __str__(self) -> str:
        return f"{self.domain}-{self.name}"


def canonicalise_name(name: str) -> str:
    """`name` without case, spaces, hyphens and underscores."""
    return _SEPARATORS.sub("", unicodedata.normalize("NFKC", name).casefold())


@functools.lru_cache(maxsize=2**12)
def canonicalise_slot(slot: Slot) -> Slot:
    """Equal for all spellings of one slot: `leaveAt`, `leave at`, `semi-leaveat` and `taxi-leaveat` in `taxi`."""
    name = re.sub(rf"^(?:{re.escape(slot.domain)}-)?(?:semi-)?(?=.)", "", slot.name.strip(), flags=re.IGNORECASE)
    return Slot(canonicalise_name(slot.domain), canonicalise_name(name))


def _expand_abbreviation(slot: Slot) -> Slot:
    domain, name = canonicalise_slot(slot)
    name = name.removeprefix("book") or name
    return Slot(domain, _FULL_NAMES.get(name, name))


class SlotMatcher:
    """Finds which of `slots` another source's spelling names."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self._slots = {slot: slot for slot in slots}
        self._indices = [
            (key, defaultdict[Slot, list[Slot]](list)) for key in (canonicalise_slot, _expand_abbreviation)
        ]
        for compute_key, index in self._indices:
            for slot in self._slots:
                index[compute_key(slot)].append(slot)

    def find_slot(self, slot: Slot) -> Slot | None:
        """`slot` itself, else its only other spelling, else the only one with or without `book` or abbreviated."""
        if slot in self._slots:
            return self._slots[slot]
        for compute_key, index in self._indices:
            if matches := index.get(compute_key(slot)):
                return matches[0] if len(matches) == 1 else None
        return None
