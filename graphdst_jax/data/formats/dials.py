"""TRADE's `*_dials.json` layout, which WOZ 2.0 and DSTC2 share."""

import re
from typing import Any

import msgspec

from graphdst_jax.data.multiwoz_protocol import SCHEMA, UNTRACKED_DOMAINS, is_multiwoz_id
from graphdst_jax.data.raw import RawDialogue, RawTurn, RawValue, parse_labels
from graphdst_jax.data.records import get_first_item
from graphdst_jax.slots import Slot

NAME = "TRADE, WOZ 2.0 and DSTC2"
ID_KEY = "dialogue_idx"

_WOZ_DOMAIN = "restaurant"
_SLOT_KEY = re.compile("([^-]*)-(.*)", re.DOTALL)
_MULTIWOZ_SLOT_KEY = re.compile(rf"({'|'.join(SCHEMA.domains + UNTRACKED_DOMAINS)})[-_ /.](.+)", re.IGNORECASE)


class _Belief(msgspec.Struct):
    slots: list[tuple[str, RawValue]]
    act: str = "inform"


class _Turn(msgspec.Struct):
    system_transcript: str
    transcript: str
    belief_state: list[_Belief] | None = None
    turn_label: Any = None  # read only without `belief_state`
    domain: str | None = None


class _Dialogue(msgspec.Struct):
    dialogue: list[_Turn]


def matches_record(record: dict[str, Any]) -> bool:
    """Whether `record` is in TRADE's layout."""
    return "transcript" in get_first_item(record, "dialogue") or record.get("dialogue") == []


def convert_dialogue(record: Any, dialogue_id: str) -> RawDialogue:
    """A turn without `belief_state` adds its `turn_label` to the previous state. Requests are not state."""
    dialogue = RawDialogue(dialogue_id, [])
    values: list[tuple[Slot, RawValue]] = []
    for turn in msgspec.convert(record, _Dialogue).dialogue:
        if turn.belief_state is None:
            pairs = msgspec.convert(turn.turn_label or [], list[tuple[str, RawValue]])
            beliefs = [_Belief([pair], "request" if pair[0] == "request" else "inform") for pair in pairs]
        else:
            beliefs = turn.belief_state
        dialogue.skipped += ["requests" for belief in beliefs if belief.act == "request" for _ in belief.slots]
        stated = [
            (_parse_slot(key, turn.domain, dialogue_id), value)
            for belief in beliefs
            if belief.act != "request"
            for key, value in belief.slots
        ]
        values = list(dict(values + stated).items()) if turn.belief_state is None else stated
        labels = None if turn.belief_state is None and turn.turn_label is None else parse_labels(values)
        dialogue.turns.append(RawTurn(turn.system_transcript.strip(), turn.transcript.strip(), labels, turn.domain))
    return dialogue


def _parse_slot(key: str, turn_domain: str | None, dialogue_id: str) -> Slot:
    match = (is_multiwoz_id(dialogue_id) and _MULTIWOZ_SLOT_KEY.fullmatch(key)) or _SLOT_KEY.fullmatch(key)
    return Slot(*match.groups()) if match else Slot(turn_domain or _WOZ_DOMAIN, key)
