"""Dialogues as a file states them, before slots are matched, empty values dropped or a protocol applied."""

import json
from collections.abc import Callable, Iterable, Mapping

import msgspec

from graphdst_jax.slots import Slot

# As it may be typed. Numbers are strings by now: see `iterate_json_values`.
RawValue = str | bool | None | list[str | bool | None]
RawState = dict[str, dict[str, RawValue] | None]
RawLabel = tuple[Slot, tuple[str, ...]]


class RawTurn(msgspec.Struct, gc=False):
    """A turn. `labels` is None if it has no state. `domain` is None if not annotated, and blank if it has none."""

    system: str
    user: str
    labels: list[RawLabel] | None
    domain: str | None = None


class RawDialogue(msgspec.Struct, gc=False):
    """A dialogue, with what its reader found besides the turns."""

    id: str
    turns: list[RawTurn]
    split: str | None = None  # if the record names one
    skipped: list[str] = []  # the reason for each label or message that the reader skipped
    closing: str = ""  # the system's reply to the last turn
    unanswered: str | None = None  # a final user utterance that lacks the reply holding its state
    has_list_values: bool = False  # as in MultiWOZ 2.2
    location: str = ""  # for error messages

    def list_utterances(self) -> list[str]:
        """The texts of the turns, and the closing utterance."""
        return [*(text for turn in self.turns for text in (turn.system, turn.user)), self.closing]

    def transform_text(self, transform: Callable[[str], str]) -> None:
        """Apply `transform` to each utterance, in place."""
        for turn in self.turns:
            turn.system, turn.user = turn.system and transform(turn.system), transform(turn.user)
        self.closing = transform(self.closing)


def parse_choices(value: RawValue) -> tuple[str, ...]:
    """The texts of a raw value, without null and blank ones."""
    present = [choice for choice in (value if isinstance(value, list) else [value]) if choice is not None]
    texts = (json.dumps(choice) if isinstance(choice, bool) else choice.strip() for choice in present)
    return tuple(text for text in texts if text)


def parse_labels(values: Iterable[tuple[Slot, RawValue]]) -> list[RawLabel]:
    """The slots of `values` that are not null or blank, with their choices."""
    return [(slot, choices) for slot, value in values if value != "" and (choices := parse_choices(value))]


def parse_state(state: Mapping[str, Mapping[str, RawValue] | None]) -> list[RawLabel]:
    """The labels of a state that is nested by domain."""
    return parse_labels(
        (Slot(domain, name), value) for domain, values in state.items() for name, value in (values or {}).items()
    )
