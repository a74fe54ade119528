"""ConvLab's unified format: one list of dialogues, each naming its split."""

from typing import Any, Literal

import msgspec

from graphdst_jax.data.raw import RawDialogue, RawState, RawTurn, parse_labels, parse_state
from graphdst_jax.data.records import get_first_item

NAME = "ConvLab's unified format"
ID_KEY = "dialogue_id"


class _Utterance(msgspec.Struct):
    speaker: Literal["user", "system"]
    utterance: str
    state: RawState | None = None


class _Dialogue(msgspec.Struct):
    turns: list[_Utterance]
    data_split: Literal["train", "validation", "dev", "test"] | None = None


def matches_record(record: dict[str, Any]) -> bool:
    """Whether `record` is a ConvLab dialogue, given that it is not SGD's."""
    return get_first_item(record, "turns").keys() >= {"speaker", "utterance"}


def convert_dialogue(record: Any, dialogue_id: str) -> RawDialogue:
    """A value `a|b` is a choice of two."""
    raw = msgspec.convert(record, _Dialogue)
    turns, system = [], []
    for utterance in raw.turns:
        if utterance.speaker == "system":
            system.append(utterance.utterance)
            continue
        labels = parse_labels(
            (slot, [*"|".join(choices).split("|")]) for slot, choices in parse_state(utterance.state or {})
        )
        turns.append(RawTurn(" ".join(system), utterance.utterance, None if utterance.state is None else labels))
        system = []
    return RawDialogue(dialogue_id, turns, raw.data_split)
