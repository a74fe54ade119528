"""The JSON that a report embeds for its dialogue browser."""

import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from graphdst_jax.data.corpus import Dialogue, Turn
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.evaluation.analysis import ErrorKind
from graphdst_jax.slots import Slot
from graphdst_jax.state import Edge, GraphView, Node, TrackedTurn
from graphdst_jax.topology import CO_OCCURRENCE, get_graph_nodes

_EMBEDDED_JSON = re.compile(rb'<script id="data" type="application/json">([^<]*)</script>')


class StateRow(NamedTuple):
    """One slot of a turn. It is a JSON array, since keys would double the file."""

    slot: str
    predicted: str | None
    gold: tuple[str, ...]
    operation: str | None
    error: str | None
    confidence: float | None = None


class ReportTurn(msgspec.Struct, omit_defaults=True, rename="camel", gc=False):
    """A turn's text, its states, and the graph of its previous state. The lists follow the graph's nodes."""

    system: str
    user: str
    state: list[StateRow]
    graph: int = 0
    values: list[str | None] = []
    attention: list[float | None] = []
    gates: list[float | None] = []
    other_gates: list[tuple[str, float]] = []  # of fused slots that have no node


class ReportDialogue(msgspec.Struct, gc=False):
    """A dialogue's id and turns."""

    id: str
    turns: list[ReportTurn]


class ReportData(msgspec.Struct):
    """Turns refer to `graphs` by index, and graphs to `nodes` and `edges`, so that each is stored once."""

    dialogues: list[ReportDialogue]
    nodes: list[Any] = []  # a domain's name, or [domain, slot name]
    edges: list[Any] = []  # [sender, type, receiver]
    graphs: list[Any] = []  # [nodes, edges]


def build_report_data(
    dialogues: Sequence[Dialogue],
    tracked: Sequence[Sequence[TrackedTurn]],
    errors: Sequence[Sequence[Mapping[Slot, ErrorKind]]],
) -> ReportData:
    """`errors` are those of `analyse`."""
    graphs: dict[tuple[tuple[Node, ...], tuple[Edge, ...]], int] = {}
    # Decided for all turns together: a model's own topology may have no edge in some of them.
    has_topology = any(turn.graph and turn.graph.edges for turns in tracked for turn in turns)
    serialised = [
        ReportDialogue(
            dialogue.id,
            [_build_turn(*parts, graphs, has_topology) for parts in zip(dialogue.turns, results, wrong, strict=True)],
        )
        for dialogue, results, wrong in zip(dialogues, tracked, errors, strict=True)
    ]
    nodes: dict[Node, int] = {}
    edges: dict[Edge, int] = {}
    graph_rows = [
        (
            [_intern_key(nodes, node) for node in own_nodes],
            [_intern_key(edges, edge) for edge in (own_edges if has_topology else _build_paper_edges(own_nodes))],
        )
        for own_nodes, own_edges in graphs
    ]
    edge_rows = [(_intern_key(nodes, edge.sender), edge.type, _intern_key(nodes, edge.receiver)) for edge in edges]
    return ReportData(serialised, [*nodes], edge_rows, graph_rows)


def encode_embedded_json(data: Any) -> str:
    """JSON without `<`, so that no text can end the script element."""
    return msgspec.json.encode(data).decode().replace("<", "\\u003c")


def find_embedded_json(file: Path) -> bytes | None:
    """The JSON in the report `file`; None if it has none."""
    match = _EMBEDDED_JSON.search(file.read_bytes())
    return match[1] if match else None


def read_report_dialogues(file: Path) -> list[ReportDialogue]:
    """The dialogues of the report `file`. Format 1 embedded them as a list."""
    with prefix_errors(file, msgspec.DecodeError):
        if (content := find_embedded_json(file)) is None:
            raise UserError("it is not the report of an evaluation")
        data = msgspec.json.decode(content, type=ReportData | list[ReportDialogue])
    return data if isinstance(data, list) else data.dialogues


def _build_turn(
    turn: Turn, result: TrackedTurn, errors: Mapping[Slot, ErrorKind], graphs: dict[Any, int], has_topology: bool
) -> ReportTurn:
    labels, changes, confidence = turn.labels, result.changes, result.confidence or {}
    rows = [
        StateRow(
            str(slot),
            result.state.get(slot),
            labels.get(slot, ()),
            changes[slot].operation if slot in changes else None,
            errors.get(slot),
            _round_optional(confidence.get(slot)),
        )
        for slot in sorted({*result.state, *labels, *changes})
    ]
    view = result.graph or GraphView({}, {}, {})
    domains, slots = (
        (sorted(view.domain_attention), sorted(view.slot_attention))
        if has_topology
        else get_graph_nodes(result.previous)
    )
    serialised = ReportTurn(turn.system, turn.user, rows, _intern_key(graphs, ((*domains, *slots), view.edges)))
    serialised.values = [*[None] * len(domains), *map(result.previous.get, slots)]
    if result.graph:
        attention = *map(view.domain_attention.get, domains), *map(view.slot_attention.get, slots)
        serialised.attention = [*map(_round_optional, attention)]
        serialised.gates = [*[None] * len(domains), *(_round_optional(view.gates.get(slot)) for slot in slots)]
        serialised.other_gates = [(str(slot), round(view.gates[slot], 3)) for slot in sorted(view.gates.keys() - slots)]
    return serialised


def _build_paper_edges(nodes: Sequence[Node]) -> list[Edge]:
    """For predictions that come with no graph of their own."""
    domains = [node for node in nodes if isinstance(node, str)]
    slot_edges = [Edge(node.domain, node.name, node) for node in nodes if isinstance(node, Slot)]
    return slot_edges + [Edge(a, CO_OCCURRENCE, b) for a in domains for b in domains if a != b]


def _intern_key[K: Hashable](indices: dict[K, int], key: K) -> int:
    return indices.setdefault(key, len(indices))


def _round_optional(number: float | None) -> float | None:
    return None if number is None else round(number, 3)
