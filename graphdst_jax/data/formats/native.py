"""The native corpus: a JSON Lines file for each split, and an optional schema.json."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from graphdst_jax.data.corpus import Corpus, Dialogue, Turn
from graphdst_jax.data.raw import RawDialogue, RawState, RawTurn, parse_state
from graphdst_jax.data.records import get_first_item
from graphdst_jax.data.schema_file import SCHEMA_FILE, encode_schema
from graphdst_jax.data.schema_file import read_constraints as read_constraints
from graphdst_jax.errors import UserError
from graphdst_jax.state import nest_state
from graphdst_jax.utils.storage import create_directory_atomically

NAME = "native (`id`, and `turns` with `system`, `user` and `state`)"
ID_KEY = "id"


class _Turn(msgspec.Struct):
    user: str
    system: str | None = None
    state: RawState | None = None
    domain: str | None = None


class _Dialogue(msgspec.Struct):
    turns: list[_Turn]
    split: Any = None


def matches_record(record: dict[str, Any]) -> bool:
    """Whether `record` is a native dialogue."""
    return bool(get_first_item(record, "turns").keys() & {"user", "system"}) or record.get("turns") == []


def convert_dialogue(record: Any, dialogue_id: str) -> RawDialogue:
    """Only the first turn may lack the system's text."""
    raw = msgspec.convert(record, _Dialogue)
    turns = []
    for number, turn in enumerate(raw.turns, start=1):
        if turn.system is None and number > 1:
            raise UserError(f'turn {number} has no system text; write "" if the system said nothing')
        labels = None if turn.state is None else parse_state(turn.state)
        turns.append(RawTurn(turn.system or "", turn.user, labels, turn.domain))
    return RawDialogue(dialogue_id, turns, raw.split)


def encode_dialogues(dialogues: Iterable[Dialogue]) -> bytes:
    """Serialise `dialogues` as native JSON Lines."""

    def build_record(turn: Turn) -> dict[str, object]:
        state = nest_state(
            {slot: choices[0] if len(choices) == 1 else choices for slot, choices in turn.labels.items()}
        )
        record: dict[str, object] = {"system": turn.system, "user": turn.user, "state": state}
        if turn.domain:
            record["domain"] = turn.domain
        if turn.confidence is not None:
            record["confidence"] = nest_state({slot: round(float(p), 4) for slot, p in turn.confidence.items()})
        return record

    records = [{"id": dialogue.id, "turns": [build_record(turn) for turn in dialogue.turns]} for dialogue in dialogues]
    return msgspec.json.Encoder().encode_lines(records)


def write_corpus(corpus: Corpus, directory: Path) -> None:
    """Write `corpus` in the native format. Raises UserError unless `directory` is absent or empty."""
    with create_directory_atomically(directory) as partial:
        (partial / SCHEMA_FILE).write_bytes(encode_schema(corpus))
        for split, dialogues in corpus.splits.items():
            (partial / f"{split}.jsonl").write_bytes(encode_dialogues(dialogues))
