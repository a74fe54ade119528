import numpy as np
import pytest

from graphdst_jax import Conversation, UserError
from graphdst_jax.inference.graph_inspector import GraphInspector
from graphdst_jax.slots import Slot
from graphdst_jax.state import Edge
from tests.helpers import build_random_model

CONVERSATION = Conversation({"hotel": {"area": "north", "name": "amber inn"}, "restaurant": {"area": "north"}})
SAME_VALUE = Edge(Slot("hotel", "area"), "[same value]", Slot("restaurant", "area"))


def test_domain_state_is_the_sum_of_its_messages_with_and_without_edges():
    model = build_random_model("model.graph.same_value_edges=true", "scratch_encoder.num_hidden_layers=1")
    inspector, graph = GraphInspector(model), model.params["graph"]
    self_loop = graph["edge_embeddings"]["embedding"][model.spec.edge_types.index("[self-loop]")]
    own = (graph["domain_embeddings"]["embedding"][0] - self_loop) @ graph["block_0"]["gcn_0"]["self_loop"]["kernel"]
    removals = [], ["[co-occurrence]", ("hotel/area", "[same value]", "restaurant/area")]
    whole, reduced = (inspector.inspect_turn(CONVERSATION, user="a taxi", without=edges) for edges in removals)
    for result in whole, reduced:
        messages = result.messages["block_0/gcn_0"]
        total = sum(message.to_sender for edge, message in messages.items() if edge.sender == "hotel")
        total += sum(message.to_receiver for edge, message in messages.items() if edge.receiver == "hotel")
        np.testing.assert_allclose(result.node_states["hotel"], np.tanh(own + total), atol=1e-5)
        assert sum(result.attention.values()) == pytest.approx(1) and len(result.gates) == 3
    assert set(whole.edges) - set(reduced.edges) == {
        SAME_VALUE,
        Edge("hotel", "[co-occurrence]", "restaurant"),
        Edge("restaurant", "[co-occurrence]", "hotel"),
    }
    assert whole.attention != reduced.attention
    with pytest.raises(UserError, match="no edge type 'nothing'"):
        inspector.inspect_turn(user="", without=["nothing"])
