"""The limits that text and dialogues must keep, wherever they come from."""

import re

from graphdst_jax.data.corpus import Dialogue
from graphdst_jax.errors import UserError

MAX_UTTERANCE_CHARACTERS = 100_000
MAX_VALUE_CHARACTERS = 1_000
MAX_TURNS = 10_000
MAX_SLOTS = 1_000

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def validate_text(text: str, limit: int, what: str) -> None:
    """Raise UserError, naming `what`, unless `text` is valid Unicode of at most `limit` characters."""
    if not isinstance(text, str):
        raise UserError(f"{what} must be text, not {type(text).__name__}")
    if len(text) > limit:
        raise UserError(f"{what} has {len(text):,} characters; the limit is {limit:,}")
    if not text.isascii() and _LONE_SURROGATE.search(text):
        raise UserError(f"{what} is not valid Unicode: it holds half of a surrogate pair")


def validate_dialogue(dialogue: Dialogue) -> Dialogue:
    """Return `dialogue`, or raise UserError if it exceeds a limit."""
    if not 0 < len(dialogue.turns) <= MAX_TURNS:
        raise UserError(f"it has {len(dialogue.turns):,} turns; a dialogue has 1 to {MAX_TURNS:,}")
    validate_text(dialogue.id, MAX_VALUE_CHARACTERS, "the id")
    for number, turn in enumerate(dialogue.turns, start=1):
        validate_text(turn.system, MAX_UTTERANCE_CHARACTERS, f"the system text of turn {number}")
        validate_text(turn.user, MAX_UTTERANCE_CHARACTERS, f"the user text of turn {number}")
        validate_text(turn.domain or "", MAX_VALUE_CHARACTERS, f"the domain of turn {number}")
    labels = {label for turn in dialogue.turns for label in turn.labels.items()}
    for text in {text for slot, choices in labels for text in (*slot, *choices)}:
        validate_text(text, MAX_VALUE_CHARACTERS, f"the slot or value {text[:30]!r}")
    return dialogue
