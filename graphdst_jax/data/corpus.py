"""A corpus in memory, whatever format it came from."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec

from graphdst_jax.data.normalise import normalise_text
from graphdst_jax.errors import UserError
from graphdst_jax.schema import Normaliser, Protocol, Schema
from graphdst_jax.slots import Slot
from graphdst_jax.state import (
    DEFAULT_OPERATIONS,
    Change,
    Labels,
    Operation,
    State,
    apply_changes,
    compute_changes,
    to_labels,
)


class Turn(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A system utterance, the user's reply, and the gold state after them."""

    system: str
    user: str
    state: Labels | None = None  # None where the turn has no labels
    domain: str | None = None
    confidence: dict[Slot, float] | None = None  # of each filled slot, where `state` is a prediction

    @property
    def labels(self) -> Labels:
        """The gold state; empty if the turn has no labels."""
        return self.state or {}


class Dialogue(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A dialogue's id and turns."""

    id: str
    turns: list[Turn]


class Corpus(msgspec.Struct, frozen=True):
    """A schema and its dialogues by split. `schema.normaliser` has been applied to the text already."""

    schema: Schema
    splits: dict[str, list[Dialogue]]
    keep_unused_slots: bool = True  # whether a model also gets the slots that training never fills
    left_out: dict[str, dict[str, int]] = {}  # split, then reason, then count
    protocol: Protocol = "none"
    skipped: dict[str, dict[str, int]] = {}  # labels and messages of kept dialogues: split, then reason, then count
    left_out_turns: dict[str, dict[str, dict[int, str]]] = {}  # split, id and original index, then the user's text
    respelled_slots: dict[str, str] = {}  # a spelling in the files, then the schema's
    unread_files: tuple[str, ...] = ()

    def split(self, name: str) -> list[Dialogue]:
        """The dialogues of the split `name`. Raises UserError if it has none."""
        if not self.splits.get(name):
            present = ", ".join(split for split, dialogues in self.splits.items() if dialogues)
            raise UserError(f"the corpus has no {name} dialogues; it has {present or 'none at all'}")
        return self.splits[name]

    def normalise_for(self, normaliser: Normaliser) -> "Corpus":
        """The corpus as a model with this normaliser reads it: applied once, and never on top of another."""
        if normaliser == "none" or self.schema.normaliser != "none":
            return self

        def normalise_turn(turn: Turn) -> Turn:
            return Turn(
                normalise_text(turn.system, normaliser), normalise_text(turn.user, normaliser), turn.state, turn.domain
            )

        splits = {
            name: [Dialogue(dialogue.id, [normalise_turn(turn) for turn in dialogue.turns]) for dialogue in dialogues]
            for name, dialogues in self.splits.items()
        }
        schema = msgspec.structs.replace(self.schema, normaliser=normaliser)
        return msgspec.structs.replace(self, schema=schema, splits=splits)

    def get_training_schema(self) -> Schema:
        """The schema of a model trained on this corpus."""
        if self.keep_unused_slots:
            return self.schema
        used = collect_used_slots(self.split("train"))
        return msgspec.structs.replace(self.schema, slots=tuple(slot for slot in self.schema.slots if slot in used))


def collect_used_slots(dialogues: Iterable[Dialogue]) -> set[Slot]:
    """The slots that have a label in any turn."""
    return {slot for dialogue in dialogues for turn in dialogue.turns for slot in turn.labels}


def canonicalise_id(dialogue_id: str) -> str:
    """Equal for all spellings of one dialogue id: without case and `.json`."""
    return dialogue_id.strip().casefold().removesuffix(".json")


def replace_labels(
    dialogues: Sequence[Dialogue],
    states: Sequence[Sequence[State]],
    confidences: Sequence[Sequence[dict[Slot, float] | None]] | None = None,
) -> list[Dialogue]:
    """The dialogues, with `states` in place of their labels, and with `confidences` if given."""

    def relabel_turn(turn: Turn, state: State, confidence: dict[Slot, float] | None) -> Turn:
        return Turn(turn.system, turn.user, to_labels(state), None, confidence)

    confidences = confidences or [[None] * len(own_states) for own_states in states]
    return [
        Dialogue(dialogue.id, [relabel_turn(*turn) for turn in zip(dialogue.turns, *predicted, strict=True)])
        for dialogue, *predicted in zip(dialogues, states, confidences, strict=True)
    ]


def iterate_gold_transitions(
    dialogue: Dialogue, schema: Schema, operations: Collection[Operation] = DEFAULT_OPERATIONS
) -> Iterator[tuple[State, dict[Slot, Change]]]:
    """For each turn, the state that a faultless tracker of `schema` holds before it and the changes it makes."""
    state: State = {}
    for turn in dialogue.turns:
        known = {slot: choices for slot, choices in turn.labels.items() if slot in schema.slot_index}
        changes = compute_changes(state, known, schema, operations)
        yield state, changes
        state = apply_changes(state, changes)
