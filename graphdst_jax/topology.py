"""The state graph: which nodes and typed edges exist, when each is present, and what is fused into each slot."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from graphdst_jax.config import GraphConfig
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.schema import DONTCARE, Schema, canonicalise_value
from graphdst_jax.slots import Slot, canonicalise_name
from graphdst_jax.state import Edge, Node, State

CO_OCCURRENCE, SELF_LOOP, SAME_NAME, SAME_VALUE = "[co-occurrence]", "[self-loop]", "[same name]", "[same value]"
DOMAIN_NODE, FILLED_SLOT_NODE, EMPTY_SLOT_NODE = range(3)
NO_INDEX = -1
MAX_VALUE_EDGES = 2048  # in one turn

# The edges that depend on the state's values, as (sender, type, receiver). Padding is zeros.
ValueEdges = Int[np.ndarray, "turn value_edge 3"]
Filled = Bool[np.ndarray, "turn slot"]


class TurnGraphs(NamedTuple):
    """The graphs of several turns. Edges are in order of turn."""

    node_mask: Bool[np.ndarray, "turn node"]
    edge_turns: Int[np.ndarray, "edge"]
    edges: Int[np.ndarray, "edge 3"]  # sender, type, receiver


class GraphTopology:
    """The nodes and edges that a schema's graphs can have, and which of them a previous state makes present.

    The nodes are the domains, then the slots. Raises UserError if `config` names a slot or domain that `schema` lacks.
    """

    def __init__(self, schema: Schema, config: GraphConfig, builder_class: type | None = None) -> None:
        self._schema, self._config = schema, config
        domains, slots = range(len(schema.domains)), range(len(schema.slots))
        self.node_names: tuple[Node, ...] = (*schema.domains, *schema.slots)
        self._node_indices = {name: index for index, name in enumerate(self.node_names)}
        self.node_domains = np.array([*domains, *(NO_INDEX for _ in slots)])  # whose embedding a node starts from
        self.node_slots = np.array([*(NO_INDEX for _ in domains), *slots])  # or whose [SLOT] token
        self.slot_domains = np.array(schema.slot_domains)
        self._membership = np.equal.outer(schema.slot_domains, domains)

        with prefix_errors(
            f"the graph builder {config.builder} needs `edge_types` and no argument", TypeError, AttributeError
        ):
            self._builder: Callable[[Schema, State], Iterable[Edge]] | None = builder_class and builder_class()
            builder_types = list(builder_class.edge_types) if builder_class else []  # type: ignore[attr-defined]
        added_types = [*[SAME_NAME] * config.same_name_edges, *[SAME_VALUE] * config.same_value_edges]
        added_types += sorted({*config.edges, *builder_types})
        self.edge_types = tuple(dict.fromkeys([*schema.slot_names, CO_OCCURRENCE, SELF_LOOP, *added_types]))
        self._type_indices = {name: index for index, name in enumerate(self.edge_types)}

        self._static_edges = np.array(self._index_edges(self._list_static_edges()), np.int32).reshape(-1, 3)
        # Columns of `_get_masks`'s conditions: an edge needs both nodes, and co-occurrence two active domains.
        is_co_occurrence = self._static_edges[:, 1] == self._type_indices[CO_OCCURRENCE]
        self._edge_conditions = self._static_edges[:, ::2].T + len(self.node_names) * is_co_occurrence
        self.depends_on_values = config.enabled and (config.same_value_edges or self._builder is not None)
        self.fuses_active_domains = config.fuse == "active_domain"
        # The paper fuses a slot's domain node alone, which one layer leaves unaware of any edge between slots.
        self.fuses_slot_nodes = bool(added_types) or config.slot_nodes != "filled" or not config.slot_edges

    def list_value_edges(self, states: Sequence[State]) -> ValueEdges:
        """The same-value edges and the builder's edges of each of `states`."""
        by_turn = [self._index_edges(self._list_value_edges(state)) for state in states if self.depends_on_values]
        edges = np.zeros((len(states), max(map(len, by_turn), default=0), 3), np.int32)
        if edges.shape[1] > MAX_VALUE_EDGES:
            raise UserError(f"a state gives {edges.shape[1]:,} edges between values; the limit is {MAX_VALUE_EDGES:,}")
        for row, turn_edges in enumerate(by_turn):
            if turn_edges:
                edges[row, : len(turn_edges)] = turn_edges
        return edges

    def build_graphs(self, filled: Filled, value_edges: ValueEdges) -> TurnGraphs:
        """The graph of each turn."""
        node_mask, static_mask, value_mask = self._get_masks(filled, value_edges)
        static_turns, static_indices = static_mask.nonzero()
        turns = np.concatenate([static_turns, value_mask.nonzero()[0]])
        order = turns.argsort(kind="stable")
        edges = np.concatenate([self._static_edges[static_indices], value_edges[value_mask]])
        return TurnGraphs(node_mask, turns[order], edges[order])

    def count_nodes_and_edges(self, filled: Filled, value_edges: ValueEdges | None = None) -> Int[np.ndarray, "turn 2"]:
        """The size of each turn's graph."""
        value_edges = np.zeros((len(filled), 0, 3), np.int32) if value_edges is None else value_edges
        counts = np.zeros((len(filled), 2), int)
        chunk_size = 2**24 // (len(self._static_edges) + 1)  # turns; it bounds the masks of a schema with many domains
        for start in range(0, len(filled), chunk_size):
            rows = slice(start, start + chunk_size)
            nodes, static, by_value = (mask.sum(axis=1) for mask in self._get_masks(filled[rows], value_edges[rows]))
            counts[rows] = np.column_stack([nodes, static + by_value])
        return counts

    def bound_graph_size(self) -> tuple[int, int]:
        """The most nodes and edges that a turn can have."""
        value_edge_count = MAX_VALUE_EDGES if self._builder else min(MAX_VALUE_EDGES, len(self._schema.slots) ** 2)
        return len(self.node_names), len(self._static_edges) + value_edge_count * self.depends_on_values

    def get_fusion_mask(self, node_mask: Bool[Any, "turn node"]) -> Bool[Any, "turn slot"]:
        """The slots that Eq. 9 changes, for a NumPy or a JAX mask. A slot's node implies its domain's."""
        return (
            node_mask[:, self.slot_domains] if self.fuses_active_domains else node_mask[:, len(self._schema.domains) :]
        )

    def name_edges(self, edges: Int[np.ndarray, "edge 3"]) -> tuple[Edge, ...]:
        """`edges`, by the names of their nodes and types."""
        nodes = self.node_names
        return tuple(
            Edge(nodes[sender], self.edge_types[kind], nodes[receiver]) for sender, kind, receiver in edges.tolist()
        )

    def find_node(self, node: Node) -> int:
        """The index of a domain, a slot, or `domain/name`. Raises UserError if there is none."""
        if node in self._node_indices:
            return self._node_indices[node]
        if isinstance(node, str):
            domains = (name for name in self._schema.domains if canonicalise_name(name) == canonicalise_name(node))
            spellings = (Slot(node[:index], node[index + 1 :]) for index in range(len(node)) if node[index] == "/")
            found = next(filter(None, itertools.chain(domains, map(self._schema.find_slot, spellings))), None)
        else:
            found = self._schema.find_slot(Slot(*node))
        if found is None:
            raise UserError(f"an edge names {node}, which is neither a domain nor a domain/slot of the model")
        return self._node_indices[found]

    def _get_masks(self, filled: Filled, value_edges: ValueEdges) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which nodes, static edges and value edges each turn has."""
        is_active, value_mask = filled @ self._membership, value_edges[..., 0] != value_edges[..., 2]
        slots = filled if self._config.slot_nodes == "filled" else is_active[:, self.slot_domains]
        nodes = np.concatenate([is_active, slots], axis=1) | (self._config.slot_nodes == "all")
        if self._builder:  # its edges bring their nodes with them
            nodes[value_mask.nonzero()[0][:, None], value_edges[value_mask][:, ::2]] = True
            nodes[:, : is_active.shape[1]] |= nodes[:, is_active.shape[1] :] @ self._membership
        conditions, (senders, receivers) = np.concatenate([nodes, is_active], axis=1), self._edge_conditions
        return nodes, conditions[:, senders] & conditions[:, receivers], value_mask

    def _list_static_edges(self) -> list[Edge]:
        schema, config = self._schema, self._config
        edges = [Edge(slot.domain, slot.name, slot) for slot in schema.slots if config.slot_edges]
        if config.co_occurrence:
            edges += [Edge(a, CO_OCCURRENCE, b) for a, b in itertools.permutations(schema.domains, 2)]
        if config.same_name_edges:
            edges += _connect_equal_keys({slot: canonicalise_name(slot.name) for slot in schema.slots}, SAME_NAME)
        return edges + [Edge(a, kind, b) for kind in sorted(config.edges) for a, b in config.edges[kind]]

    def _list_value_edges(self, state: State) -> list[Edge]:
        edges = []
        if self._config.same_value_edges:
            keys = {slot: canonicalise_value(state[slot]) for slot in sorted(get_graph_slots(state))}
            edges = _connect_equal_keys(keys, SAME_VALUE)
        if self._builder:  # in the schema's order, so that it sees one state alike in training and tracking
            ordered = {slot: state[slot] for slot in sorted(state, key=self._schema.slot_index.__getitem__)}
            edges += self._builder(self._schema, ordered)
        return edges

    def _index_edges(self, edges: Iterable[Edge]) -> list[tuple[int, int, int]]:
        """The distinct `edges`, as indices. Every layer has its own self-loop, so an edge to itself is left out."""
        indexed: dict[tuple[int, int, int], None] = {}
        for sender, kind, receiver in edges:
            if kind not in self._type_indices:
                raise UserError(
                    f"the graph builder gave an edge of type {kind!r}, which its `edge_types` does not list"
                )
            indexed[self.find_node(sender), self._type_indices[kind], self.find_node(receiver)] = None
        return [edge for edge in indexed if edge[0] != edge[2]]


def _connect_equal_keys(keys: dict[Slot, str], edge_type: str) -> list[Edge]:
    """An edge each way between any two slots with one key."""
    groups = defaultdict(list)
    for slot, key in keys.items():
        groups[key].append(slot)
    return [Edge(a, edge_type, b) for slots in groups.values() for a, b in itertools.permutations(slots, 2)]


class GraphSize(NamedTuple):
    """Counted as in the paper's Table 6: a pair of domains is one edge, and self-loops are not counted."""

    edges: int
    edge_types: int
    nodes: int
    domains: int
    values: int


def get_graph_slots(state: State) -> list[Slot]:
    """The slots of `state` that count as filled, and so have a node."""
    return [slot for slot, value in state.items() if value != DONTCARE]


def get_graph_nodes(state: State) -> tuple[list[str], list[Slot]]:
    """The domains and the slots in the graph of `state`, sorted."""
    slots = sorted(get_graph_slots(state))
    return [*dict.fromkeys(slot.domain for slot in slots)], slots


def measure_graph(state: State) -> GraphSize:
    """The size of the paper's graph of `state`."""
    domains, slots = get_graph_nodes(state)
    return GraphSize(
        edges=len(slots) + math.comb(len(domains), 2),
        edge_types=len({slot.name for slot in slots}) + (len(domains) > 1),
        nodes=len(domains) + len(slots),
        domains=len(domains),
        values=len(slots),
    )
