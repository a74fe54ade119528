import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphdst_jax.config import GraphConfig
from graphdst_jax.data.demo import SCHEMA
from graphdst_jax.errors import UserError
from graphdst_jax.features.featuriser import Featuriser, TurnContext
from graphdst_jax.slots import Slot
from graphdst_jax.topology import GraphTopology
from tests.helpers import build_random_model

NAME, DEPARTURE = Slot("hotel", "name"), Slot("taxi", "departure")
states = st.dictionaries(st.sampled_from(SCHEMA.slots), st.sampled_from(["a", "A ", "b", "dontcare"]), max_size=6)
configs = st.builds(
    GraphConfig,
    slot_nodes=st.sampled_from(["filled", "active_domain", "all"]),
    edges=st.sampled_from([{}, {"link": (("Hotel/Name", "taxi/departure"), ("taxi", "hotel/name"))}]),
    **dict.fromkeys(["co_occurrence", "slot_edges", "same_name_edges", "same_value_edges"], st.booleans()),
)


class Lookup:
    edge_types = ("lookup",)

    def __call__(self, schema, state):
        return [(slot, "lookup", "taxi/departure") for slot, value in state.items() if value == "b"]


def build_graph_with_loops(config, state, has_builder):
    filled = {slot: value.strip().lower() for slot, value in state.items() if value != "dontcare"}
    active = {slot.domain for slot in filled}
    rule = {"filled": filled, "active_domain": [s for s in SCHEMA.slots if s.domain in active], "all": SCHEMA.slots}
    edges = {(slot, "lookup", DEPARTURE) for slot in state if has_builder and state[slot] == "b" and slot != DEPARTURE}
    slots = {*rule[config.slot_nodes], *(node for sender, _, receiver in edges for node in (sender, receiver))}
    nodes = slots | {slot.domain for slot in slots}
    edges |= {(slot.domain, slot.name, slot) for slot in slots if config.slot_edges}
    edges |= {(a, "[co-occurrence]", b) for a, b in itertools.permutations(active, 2) if config.co_occurrence}
    for a, b in itertools.permutations(slots, 2):
        if config.same_name_edges and a.name == b.name:
            edges.add((a, "[same name]", b))
        if config.same_value_edges and a in filled and filled[a] == filled.get(b):
            edges.add((a, "[same value]", b))
    links = [(NAME, DEPARTURE), ("taxi", NAME)] if config.edges else []
    return nodes, edges | {(a, "link", b) for a, b in links if a in nodes and b in nodes}


@given(configs, st.lists(states, min_size=1, max_size=3), st.booleans())
def test_graphs_equal_plain_loops(config, turn_states, has_builder):
    topology = GraphTopology(SCHEMA, config, Lookup if has_builder else None)
    filled = FEATURISER([TurnContext([], [], state) for state in turn_states]).filled
    value_edges = topology.list_value_edges(turn_states)
    node_mask, edge_turns, edges = topology.build_graphs(filled, value_edges)
    sizes = topology.count_nodes_and_edges(filled, value_edges)
    for turn, state in enumerate(turn_states):
        expected_nodes, expected_edges = build_graph_with_loops(config, state, has_builder)
        assert set(itertools.compress(topology.node_names, node_mask[turn])) == expected_nodes
        assert set(topology.name_edges(edges[edge_turns == turn])) == expected_edges
        assert sizes[turn].tolist() == [len(expected_nodes), len(expected_edges)]
    assert (sizes <= topology.bound_graph_size()).all()


MODEL = build_random_model()
FEATURISER = Featuriser(MODEL.spec, MODEL.vocabulary)


def test_unknown_node_and_undeclared_type_are_rejected():
    with pytest.raises(UserError, match="spa/day"):
        GraphTopology(SCHEMA, GraphConfig(edges={"x": (("spa/day", "hotel"),)}))
    undeclared = type("Undeclared", (Lookup,), {"edge_types": ()})
    with pytest.raises(UserError, match="'lookup'"):
        GraphTopology(SCHEMA, GraphConfig(), undeclared).list_value_edges([{NAME: "b"}])
