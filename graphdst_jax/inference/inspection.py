"""The state graph's gates and attention, by slot and domain name."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from graphdst_jax.arrays import Predictions
from graphdst_jax.features.layout import TokenisedTurns
from graphdst_jax.spec import ModelSpec
from graphdst_jax.state import Edge, GraphView
from graphdst_jax.topology import NO_INDEX, GraphTopology


def build_graph_views(spec: ModelSpec, turns: TokenisedTurns, outputs: Predictions) -> list[GraphView]:
    """One view for each of `turns`."""
    topology, slots = spec.topology, spec.schema.slots
    is_present, edge_turns, edges = topology.build_graphs(turns.filled, turns.value_edges)
    attention, is_slot = np.asarray(outputs.graph_attention), topology.node_slots != NO_INDEX
    gates = _select_by_name(np.asarray(outputs.gates), topology.get_fusion_mask(is_present), slots)
    domain_attention = _select_by_name(attention, is_present & ~is_slot, topology.node_names)
    slot_attention = _select_by_name(attention, is_present & is_slot, topology.node_names)
    bounds = edge_turns.searchsorted(np.arange(len(is_present) + 1)).tolist()
    named_edges = (_name_edges(topology, edges[start:end].tobytes()) for start, end in itertools.pairwise(bounds))
    return list(map(GraphView, gates, domain_attention, slot_attention, named_edges))


@functools.lru_cache(maxsize=2**12)  # many turns have the same graph
def _name_edges(topology: GraphTopology, edges: bytes) -> tuple[Edge, ...]:
    return topology.name_edges(np.frombuffer(edges, np.int32).reshape(-1, 3))


def _select_by_name(
    values: Float[np.ndarray, "turn key"], mask: Bool[np.ndarray, "turn key"], names: Sequence[Any]
) -> list[dict[Any, float]]:
    pairs = list(zip([names[index] for index in mask.nonzero()[1].tolist()], values[mask].tolist(), strict=True))
    ends = mask.sum(axis=1).cumsum().tolist()
    return [dict(pairs[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
