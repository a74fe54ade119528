"""Dialogue states, and the operations that lead from one to the next."""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot

State = dict[Slot, str]
Labels = dict[Slot, tuple[str, ...]]  # a gold state: each slot's right values, of which the first is the target
Operation = Literal["delete", "update", "dontcare", "carryover", "yes", "no"]

# Operations that write their own name as the value.
CONSTANTS: tuple[Operation, ...] = ("dontcare", "yes", "no")
DEFAULT_OPERATIONS: tuple[Operation, ...] = ("delete", "update", "dontcare", "carryover")


class Change(NamedTuple):
    """What happens to a slot that is not carried over. A value of None empties it."""

    operation: Operation
    value: str | None
    confidence: float = 1.0


Node = str | Slot  # a domain's name, or a slot


class Edge(NamedTuple):
    """A directed, typed edge of the state graph."""

    sender: Node
    type: str
    receiver: Node


class GraphView(NamedTuple):
    """A turn's graph: the last graph-enhanced block's gates, and Eq. 5's attention to each node, which sums to 1."""

    gates: dict[Slot, float]  # beta of Eq. 10 for each fused slot: the share that is not the graph's
    domain_attention: dict[str, float]
    slot_attention: dict[Slot, float]
    edges: tuple[Edge, ...] = ()


class TrackedTurn(NamedTuple):
    """The prediction for one turn."""

    previous: State  # the state that the model was given
    changes: dict[Slot, Change]
    state: State
    graph: GraphView | None = None  # if asked for, and the model has a graph
    confidence: dict[Slot, float] | None = None  # of each filled slot, from the turn that set it
    truncated: bool = False  # part of the previous turn or of the state did not fit the input


def get_states(tracked: Iterable[Iterable[TrackedTurn]]) -> list[list[State]]:
    """The state after each turn of each dialogue."""
    return [[turn.state for turn in turns] for turns in tracked]


def compute_changes(
    previous: State, gold: Labels, schema: Schema, operations: Collection[Operation] = DEFAULT_OPERATIONS
) -> dict[Slot, Change]:
    """The changes that turn `previous` into `gold`. A change that `operations` lacks becomes an update."""
    changes = {
        slot: Change("delete" if "delete" in operations else "update", None) for slot in previous if slot not in gold
    }
    for slot, choices in gold.items():
        if not schema.matches_label(previous.get(slot), choices):
            constant = next(
                (name for name in CONSTANTS if name in operations and schema.matches_label(name, choices[:1])), None
            )
            changes[slot] = Change(constant, constant) if constant else Change("update", choices[0])
    return changes


def apply_changes(previous: State, changes: Mapping[Slot, Change]) -> State:
    """The state after `changes`."""
    merged = previous | {slot: change.value for slot, change in changes.items()}
    return {slot: value for slot, value in merged.items() if value is not None}


def track_confidence(
    previous: Mapping[Slot, float], previous_state: State, changes: Mapping[Slot, Change]
) -> dict[Slot, float]:
    """The confidence of each slot that is filled after `changes`: that of the change that last altered its value."""
    confidence = {slot: previous.get(slot, 1.0) for slot in previous_state}
    for slot, change in changes.items():
        if change.value is None:
            confidence.pop(slot, None)
        elif change.value != previous_state.get(slot):
            confidence[slot] = change.confidence
    return confidence


def to_labels(state: State) -> Labels:
    """`state` as labels with one choice each."""
    return {slot: (value,) for slot, value in state.items()}


def to_state(labels: Labels) -> State:
    """The first choice of each label."""
    return {slot: choices[0] for slot, choices in labels.items()}


def nest_state[V](state: Mapping[Slot, V]) -> dict[str, dict[str, V]]:
    """`state` by domain and then slot name, sorted."""
    nested: dict[str, dict[str, V]] = {}
    for slot, value in sorted(state.items()):
        nested.setdefault(slot.domain, {})[slot.name] = value
    return nested


def flatten_state[V](nested: Mapping[str, Mapping[str, V]]) -> dict[Slot, V]:
    """The inverse of `nest_state`."""
    return {Slot(domain, name): value for domain, values in nested.items() for name, value in values.items()}


Oracle = Literal["state", "operation", "value"]

OPERATION_SETS: dict[str, tuple[Operation, ...]] = {
    "2": ("update", "carryover"),
    "3-1": ("update", "carryover", "dontcare"),
    "3-2": ("update", "carryover", "delete"),
    "4": ("delete", "update", "dontcare", "carryover"),
    "6": ("delete", "update", "dontcare", "carryover", "yes", "no"),
}
