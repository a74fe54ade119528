"""Chat logs: `messages` with a `role` and `content`, and the `state` on each of the user's."""

from typing import Any, Literal, get_args

import msgspec

from graphdst_jax.data.raw import RawDialogue, RawState, RawTurn, parse_state
from graphdst_jax.data.records import get_first_item
from graphdst_jax.errors import UserError

NAME = "chat messages (`messages` with `role` and `content`)"
ID_KEY = "id"

_Role = Literal["user", "assistant", "system", "developer", "tool", "function"]


class _Message(msgspec.Struct):
    role: _Role
    content: str | None = None
    state: RawState | None = None
    domain: str | None = None


class _Dialogue(msgspec.Struct):
    messages: list[_Message]
    split: Any = None


def matches_record(record: dict[str, Any]) -> bool:
    """Whether `record` is a chat log."""
    return str(get_first_item(record, "messages").get("role")).strip().lower() in get_args(_Role)


def convert_dialogue(record: Any, dialogue_id: str) -> RawDialogue:
    """Prompts and tool results are skipped. `system` is the speaker only where it replies and no assistant does."""
    raw = msgspec.convert(record, _Dialogue)
    roles = [message.role for message in raw.messages]
    speaker = "system" if "assistant" not in roles and "system" in roles[1:] else "assistant"
    dialogue = RawDialogue(dialogue_id, [], raw.split)
    replies: list[str] = []
    for message in raw.messages:
        if message.role == "user":
            if message.content is None:
                raise UserError(f"turn {len(dialogue.turns) + 1} has no `content`")
            labels = None if message.state is None else parse_state(message.state)
            dialogue.turns.append(RawTurn(" ".join(replies), message.content, labels, message.domain))
            replies = []
            continue
        if message.state:
            dialogue.skipped.append("states of messages that are not the user's")
        if message.role != speaker:
            dialogue.skipped.append(f"messages with the role {message.role}")
        elif message.content:
            replies.append(message.content)
    return dialogue
