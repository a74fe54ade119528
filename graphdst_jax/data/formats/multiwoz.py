"""MultiWOZ's `data.json` layout: a `log` of utterances, with the state in the `metadata` of the system's."""

import functools
from typing import Any

import msgspec

from graphdst_jax.data.raw import RawDialogue, RawLabel, RawTurn, RawValue, parse_choices
from graphdst_jax.data.records import get_first_item
from graphdst_jax.schema import DONTCARE
from graphdst_jax.slots import Slot

NAME = "MultiWOZ's data.json"
ID_KEY = "dialogue_id"

_FIRST_TURN_ORDER = ("taxi", "restaurant", "hospital", "hotel", "attraction", "train", "police")
_DONTCARE_SPELLINGS = (DONTCARE, "dont care", "don't care", "do not care")
_OTHER_GOAL_KEYS = ("eod", "message", "messageLen", "topic")


class _Domain(msgspec.Struct, gc=False):
    book: dict[str, str | bool | list[Any] | None] = {}
    semi: dict[str, RawValue] = {}


class _Entry(msgspec.Struct, gc=False):
    text: str
    metadata: dict[str, _Domain] | None = None


class _Dialogue(msgspec.Struct):
    log: list[_Entry]
    goal: dict[str, Any] = {}


def matches_record(record: dict[str, Any]) -> bool:
    """Whether `record` is in MultiWOZ's layout."""
    return "text" in get_first_item(record, "log")


def convert_dialogue(record: Any, dialogue_id: str) -> RawDialogue:
    """A turn's domain is the first whose entry changed, else the previous turn's."""
    raw = msgspec.convert(record, _Dialogue)
    dialogue = RawDialogue(dialogue_id, [])
    previous: dict[str, _Domain] = {}
    domain = ""
    for user, reply in zip(raw.log[::2], raw.log[1::2], strict=False):
        metadata = reply.metadata or {}
        if dialogue.turns:
            domain = next((name for name, entry in metadata.items() if entry != previous.get(name)), domain)
        else:
            domain = _infer_first_domain(metadata, raw.goal)
        labels = None if reply.metadata is None else _parse_metadata(metadata, dialogue)
        dialogue.turns.append(RawTurn(dialogue.closing, user.text, labels, domain))
        dialogue.closing, previous = reply.text, metadata
    if len(raw.log) % 2:
        dialogue.unanswered = raw.log[-1].text
    return dialogue


def _infer_first_domain(metadata: dict[str, _Domain], goal: dict[str, Any]) -> str:
    markers = ("not mentioned", *_DONTCARE_SPELLINGS)
    for name in _FIRST_TURN_ORDER:
        if name in metadata and any(value in markers for value in metadata[name].semi.values()):
            return name
    return next((name for name, entry in goal.items() if entry and name not in _OTHER_GOAL_KEYS), "")


def _parse_metadata(metadata: dict[str, _Domain], dialogue: RawDialogue) -> list[RawLabel]:
    """Also sets `dialogue.has_list_values`. `booked` lists reservations, and is not a slot."""
    labels = []
    for domain, entry in metadata.items():
        for prefix, values in (("book ", entry.book), ("", entry.semi)):
            for name, value in values.items():
                if value == "" or name == "booked":
                    continue
                if isinstance(value, str):
                    label = _parse_label(domain, prefix, name, value)
                else:
                    dialogue.has_list_values |= bool(value) and isinstance(value, list)
                    label = _parse_label(domain, prefix, name, *parse_choices(msgspec.convert(value, RawValue)))
                if label[1]:
                    labels.append(label)
    return labels


@functools.lru_cache(maxsize=2**14)
def _parse_label(domain: str, prefix: str, name: str, *values: str) -> RawLabel:
    choices = [DONTCARE if not prefix and value in _DONTCARE_SPELLINGS else value for value in values]
    return Slot(domain, prefix + name.lower()), parse_choices([*choices])
