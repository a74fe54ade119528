"""Looks inside the graph layers for one turn, and predicts it with chosen edges removed."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from graphdst_jax.arrays import BatchCapacity, Candidates, ForcedOutputs, Inputs, Predictions
from graphdst_jax.errors import UserError
from graphdst_jax.features.batching import collate_inputs, compute_input_capacity, round_up
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.features.layout import TokenisedTurns
from graphdst_jax.inference.conversation import Conversation, Step
from graphdst_jax.inference.predictor import Predictor
from graphdst_jax.inference.tracker import Tracker
from graphdst_jax.model import GraphDST
from graphdst_jax.model.gcn import Messages
from graphdst_jax.model.prediction import predict_batch, search_values
from graphdst_jax.slots import Slot
from graphdst_jax.state import Edge, Node
from graphdst_jax.utils.trees import Params, flatten_params
from graphdst_jax.weights.bundle import Model

_SIZE_MULTIPLE = 64  # so that most turns share one compiled program


class EdgeMessages(NamedTuple):
    """What an edge adds to each of its nodes before the activation, and the weights in that, one for each head."""

    to_receiver: Float[np.ndarray, "width"]
    to_sender: Float[np.ndarray, "width"]
    receiver_attention: Float[np.ndarray, "head"]
    sender_attention: Float[np.ndarray, "head"]


class TurnInspection(NamedTuple):
    """One turn, by the names of its nodes and edges. States and gates are those of the last graph-enhanced block."""

    step: Step
    edges: tuple[Edge, ...]  # without the removed ones
    node_states: dict[Node, Float[np.ndarray, "width"]]
    messages: dict[str, dict[Edge, EdgeMessages]]  # by layer, such as "block_0/gcn_0"
    attention: dict[Node, float]  # of Eq. 5
    gates: dict[Slot, float]  # of Eq. 10


class GraphInspector:
    """Inspects `model` in float32. Raises UserError if it has no graph."""

    def __init__(self, model: Model) -> None:
        if not model.spec.options.graph.enabled:
            raise UserError("the model has no graph to inspect")
        self._topology, self._engine = model.spec.topology, _InspectingEngine(model)
        self._tracker = Tracker(model, "float32")
        self._tracker.predictor = Predictor(model, self._engine)

    def inspect_turn(
        self,
        conversation: Conversation | None = None,
        *,
        system: str = "",
        user: str,
        without: Collection[Edge | str] = (),
    ) -> TurnInspection:
        """`Tracker.step`, with the graph's inner values. `without` lists edges, or types of edges, to remove.

        Raises:
            UserError: The turn is invalid, or `without` names a node or a type that the model lacks.
        """
        topology, engine = self._topology, self._engine
        removed = [item if isinstance(item, str) else self._match_edge(*item) for item in without]
        if unknown := {item if isinstance(item, str) else item.type for item in removed} - set(topology.edge_types):
            raise UserError(f"the model has no edge type {min(unknown)!r}; it has {', '.join(topology.edge_types)}")
        engine.removed = removed
        step = self._tracker.step(conversation, system=system, user=user, graph=True)
        assert step.graph is not None
        messages = {
            name: {edge: EdgeMessages(*vectors[:, index], *weights[:, index]) for edge, index in engine.edges.items()}
            for name, (vectors, weights) in engine.messages.items()
        }
        attention: dict[Any, float] = {**step.graph.domain_attention, **step.graph.slot_attention}
        states = {node: engine.node_states[topology.find_node(node)] for node in attention}
        view = step.graph._replace(edges=tuple(engine.edges))
        return TurnInspection(
            dataclasses.replace(step, graph=view), view.edges, states, messages, attention, view.gates
        )

    def _match_edge(self, sender: Node, edge_type: str, receiver: Node) -> Edge:
        names, find_node = self._topology.node_names, self._topology.find_node
        return Edge(names[find_node(sender)], edge_type, names[find_node(receiver)])


class _InspectingEngine:
    """An `Engine` for single turns, which leaves out the `removed` edges and keeps the last turn's inner values."""

    def __init__(self, model: Model) -> None:
        self._module, self._params = GraphDST(model.spec), jax.device_put(model.params)
        self._graphs, self._max_length = GraphBuilder(model.spec), model.spec.options.max_length
        self.removed: Collection[Edge | str] = ()
        self.edges: dict[Edge, int] = {}
        self.messages: dict[str, Messages] = {}
        self.node_states: Any = None

    def submit_turns(self, turns: TokenisedTurns, forced: ForcedOutputs) -> Callable[[], Predictions]:
        results = _inspect_batch(self._module, self._params, self._collate_turn(turns), forced)
        predictions, self.node_states, sown = jax.device_get(results)
        self.messages = {
            path.removesuffix("/messages"): Messages(*values[0])
            for path, values in sown.items()
            if path.endswith("/messages")
        }
        return lambda: predictions

    def search_values(self, turn: TokenisedTurns, slot: int, choices: Int[np.ndarray, "candidate step"]) -> Candidates:
        return jax.device_get(_search_values(self._module, self._params, self._collate_turn(turn), slot, choices))

    def warm_up(self) -> None:
        """Programs compile on first use."""

    def _collate_turn(self, turn: TokenisedTurns) -> Inputs:
        length, nodes, edges = (
            round_up(size + 1, _SIZE_MULTIPLE) for size in compute_input_capacity(turn, self._graphs)[1:4]
        )
        inputs = collate_inputs(turn, self._graphs, BatchCapacity(1, min(length, self._max_length), nodes, edges))
        graph, topology = inputs.graph, self._graphs.topology
        named = topology.name_edges(topology.build_graphs(turn.filled, turn.value_edges).edges)
        kept = [index for index, edge in enumerate(named) if edge not in self.removed and edge.type not in self.removed]
        self.edges = {named[index]: position for position, index in enumerate(kept)}
        order = np.pad(np.array(kept, int), (0, len(graph.edges) - len(kept)), constant_values=-1)  # the last edge pads
        counts = np.array([len(kept), len(order) - len(kept)], np.int32)
        return inputs._replace(
            graph=graph._replace(
                edges=graph.edges[order], senders=graph.senders[order], receivers=graph.receivers[order], n_edge=counts
            )
        )


@functools.partial(jax.jit, static_argnums=0)
def _inspect_batch(module: GraphDST, params: Params, inputs: Inputs, forced: ForcedOutputs) -> tuple[Any, Any, Any]:
    encoded, variables = module.apply({"params": params}, inputs, method=GraphDST.encode, mutable="intermediates")
    sown = flatten_params(variables.get("intermediates", {}).get("graph", {}))
    return predict_batch(module, params, inputs, forced, update_capacity=4), encoded.fusions[-1].nodes[0], sown


_search_values = jax.jit(search_values, static_argnums=0)
