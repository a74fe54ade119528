"""The values that a tracker takes and returns, and their JSON forms."""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from graphdst_jax.data.validation import MAX_UTTERANCE_CHARACTERS, MAX_VALUE_CHARACTERS, validate_text
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.slots import Slot, canonicalise_slot
from graphdst_jax.state import Change, GraphView, Operation, State, flatten_state, nest_state


class Conversation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """All that a tracker remembers. It is a plain value: keep it, copy it, or send it to another process.

    Blank and None values are dropped, and a filled slot that `confidence` lacks has confidence 1.
    """

    state: dict[str, dict[str, str | None]] = {}
    last_turn: tuple[str, str] | None = None  # the system's and the user's text, as given
    confidence: dict[str, dict[str, float]] = {}  # of each filled slot, from the turn that set it

    def __post_init__(self) -> None:
        if self.last_turn is not None and not (isinstance(self.last_turn, tuple | list) and len(self.last_turn) == 2):
            raise UserError("last_turn must be None or a (system, user) pair")
        state, given = self.get_filled_slots(), _flatten_field(self.confidence, "confidence")
        confidence = {slot: _parse_confidence(slot, given.get(slot, 1.0)) for slot in state}
        msgspec.structs.force_setattr(self, "state", nest_state(state))
        msgspec.structs.force_setattr(self, "confidence", nest_state(confidence))

    def get_filled_slots(self) -> State:
        """The values that are not blank, by slot."""
        values = _flatten_field(self.state, "state")
        return {slot: text for slot, value in values.items() if (text := _parse_value(slot, value)).strip()}

    def corrected(self, domain: str, slot: str, value: str | float | None) -> "Conversation":
        """The conversation with one slot, in any spelling, set at confidence 1. None or a blank `value` empties it."""
        target, state = _parse_slot(domain, slot), self.get_filled_slots()
        spellings = [other for other in state if canonicalise_slot(other) == canonicalise_slot(target)]
        kept = {other: text for other, text in state.items() if other not in spellings}
        target = next(iter(spellings), target)
        return build_conversation(
            kept | {target: _parse_value(target, value).strip()},
            self.last_turn,
            flatten_state(self.confidence) | {target: 1.0},
        )

    def to_json(self) -> str:
        """Serialise the conversation."""
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> "Conversation":
        """Parse the result of `to_json`. Raises UserError for anything else."""
        with prefix_errors("not a saved conversation", msgspec.DecodeError, TypeError, UnicodeError):
            return msgspec.json.decode(text, type=cls)


def build_conversation(
    state: Mapping[Slot, str | None], last_turn: tuple[str, str] | None, confidence: Mapping[Slot, float]
) -> Conversation:
    """A conversation of a flat state and its confidences."""
    return Conversation(nest_state(state), last_turn, nest_state(confidence))


def _flatten_field(nested: object, field_name: str) -> dict[Slot, Any]:
    if not isinstance(nested, Mapping) or not all(isinstance(values, Mapping) for values in nested.values()):
        raise UserError(f"a conversation's {field_name} must have the form {{domain: {{slot: value}}}}")
    return {_parse_slot(*slot): value for slot, value in flatten_state(nested).items()}


def _parse_slot(domain: str, name: str) -> Slot:
    validate_text(domain, MAX_VALUE_CHARACTERS, "a domain name")
    validate_text(name, MAX_VALUE_CHARACTERS, "a slot name")
    return Slot(domain, name)


def _parse_value(slot: Slot, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        return str(value).removesuffix(".0")
    # A model can copy a word of any length from an utterance, so the limit is an utterance's.
    validate_text(value, MAX_UTTERANCE_CHARACTERS, f"the value of {slot}")
    return value


def _parse_confidence(slot: Slot, confidence: object) -> float:
    if not isinstance(confidence, numbers.Real) or not 0 <= float(confidence) <= 1:
        raise UserError(f"the confidence of {slot} must be a number from 0 to 1")
    return float(confidence)


class AlternativeRecord(msgspec.Struct):
    """One of the most probable values of an updated slot."""

    value: str
    confidence: float


class ChangeRecord(msgspec.Struct, omit_defaults=True):
    """The JSON form of one slot's change. A value of null empties the slot."""

    domain: str
    slot: str
    operation: Operation
    value: str | None
    confidence: float
    alternatives: list[AlternativeRecord] = []


class NodeRecord(msgspec.Struct):
    """A node of the state graph. A domain's node has a null `slot`."""

    domain: str
    slot: str | None
    attention: float
    gate: float | None


class EdgeRecord(msgspec.Struct):
    """A typed edge. `sender` and `receiver` are indices into the graph's nodes."""

    sender: int
    type: str
    receiver: int


class GraphRecord(msgspec.Struct):
    """The JSON form of the graph that a turn was read with: that of the state before the turn."""

    nodes: list[NodeRecord]
    edges: list[EdgeRecord]


class StepRecord(msgspec.Struct, omit_defaults=True):
    """The JSON form of a step."""

    state: dict[str, dict[str, str]]
    changes: list[ChangeRecord]
    conversation: Conversation
    truncated: bool
    graph: GraphRecord | None = None


@dataclasses.dataclass(frozen=True)
class Step:
    """The result of one turn. It unpacks to `conversation, changes`."""

    conversation: Conversation  # to be given with the next turn
    changes: dict[Slot, Change]  # only the slots whose value changed
    truncated: bool = False  # part of the previous turn or of the state did not fit the model's input
    alternatives: dict[Slot, list[tuple[str, float]]] = dataclasses.field(default_factory=dict)  # with `n_best`
    graph: GraphView | None = None  # with `graph`, if the model has one

    def __iter__(self) -> Iterator[Any]:
        return iter((self.conversation, self.changes))

    @property
    def state(self) -> dict[str, dict[str, str]]:
        """The state after the turn, by domain and slot name."""
        return nest_state(self.conversation.get_filled_slots())

    def to_record(self) -> StepRecord:
        """The step without tuple keys, as msgspec can encode it."""
        changes = []
        for slot, (operation, value, confidence) in sorted(self.changes.items()):
            alternatives = [AlternativeRecord(*pair) for pair in self.alternatives.get(slot, [])]
            changes.append(ChangeRecord(slot.domain, slot.name, operation, value, confidence, alternatives))
        graph = None if self.graph is None else _build_graph_record(self.graph)
        return StepRecord(self.state, changes, self.conversation, self.truncated, graph)

    def to_json(self) -> str:
        """Serialise the step, as `POST /v1/track` returns it."""
        return msgspec.json.encode(self.to_record()).decode()


def _build_graph_record(view: GraphView) -> GraphRecord:
    nodes = [NodeRecord(domain, None, attention, None) for domain, attention in view.domain_attention.items()]
    nodes += [NodeRecord(*slot, attention, view.gates.get(slot)) for slot, attention in view.slot_attention.items()]
    indices = {node: index for index, node in enumerate([*view.domain_attention, *view.slot_attention])}
    return GraphRecord(nodes, [EdgeRecord(indices[e.sender], e.type, indices[e.receiver]) for e in view.edges])
