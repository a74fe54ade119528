"""Where the state graph meets the encoder: placeholders, gated fusion (Eq. 9, 10) and the read-out (Eq. 5)."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int
from jraph import GraphsTuple

from graphdst_jax.arrays import Inputs
from graphdst_jax.model.bert import Hidden
from graphdst_jax.model.gcn import DIRECTIONS, compute_messages, get_node_mask, graph_layer
from graphdst_jax.model.layer_interface import GraphLabels, create_layer, select_labels
from graphdst_jax.model.layers import apply_dense, apply_layer_norm, declare_embedding, init_affine, look_up_small_table
from graphdst_jax.model.numerics import FLOAT32, MASKED, Numerics
from graphdst_jax.model.parameters import (
    CUSTOM_LAYER_PREFIX,
)
from graphdst_jax.model.relational_layers import LAYERS
from graphdst_jax.spec import ModelSpec
from graphdst_jax.topology import DOMAIN_NODE, EMPTY_SLOT_NODE, FILLED_SLOT_NODE, NO_INDEX, SELF_LOOP


class GraphBlockOutput(NamedTuple):
    """What a graph-enhanced block computed. A turn's nodes are the schema's domains followed by its slots."""

    node_states: Float[Array, "graph_node width"]  # G', for the nodes of `inputs.graph`
    node_indices: Int[Array, "turn node"]  # into `node_states`; out of range where a node is absent
    gates: Float[Array, "turn slot"]  # beta; 1 where a slot is not fused
    context: Hidden  # C after Eq. 9

    @property
    def present(self) -> Bool[Array, "turn node"]:
        """Which nodes each turn's graph has."""
        return self.node_indices < len(self.node_states)

    @property
    def nodes(self) -> Float[Array, "turn node width"]:
        """G' by turn; zero where a node is absent."""
        return take_rows(self.node_states, self.node_indices)


def take_rows(x: Float[Array, "row width"], indices: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
    """`x[indices]`, with zeros for indices out of range."""
    return jnp.take(x, indices, axis=0, mode="fill", fill_value=0)


def gather_slot_states(x: Hidden, positions: Int[Array, "turn slot"]) -> Float[Array, "turn slot width"]:
    """The rows of `x` at each slot's position."""
    return x[jnp.arange(len(x))[:, None], positions]


def mix_with_gate(beta: Float[Array, "n 1"], c: Float[Array, "n width"], g: Float[Array, "n width"]) -> Array:
    """Eq. 9, before the normalisation."""
    return beta * c + (1 - beta) * g


class _PaperLayer(nn.Module):
    """Eq. 8, with the interface of every other layer."""

    composition: str
    aggregation: str
    numerics: Numerics

    @nn.compact
    def __call__(self, graph: GraphsTuple, self_loop: Float[Array, "width"]) -> GraphsTuple:
        width = len(self_loop)
        weights = {name: self.param(name, init_affine, width, width, False) for name in DIRECTIONS}
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "messages", compute_messages(weights, graph, self.composition, self.aggregation))
        return graph_layer(weights, graph, self_loop, self.composition, self.aggregation, self.numerics)


class GraphBlock(nn.Module):
    """Eq. 8 to 10, on the nodes that exist. Nodes and edges are float32, also for a custom layer."""

    spec: ModelSpec
    numerics: Numerics
    custom_layer: type[nn.Module] | None = None

    @nn.compact
    def __call__(
        self,
        context: Hidden,
        inputs: Inputs,
        e_domains: Float[Array, "domain width"],
        e_edges: Float[Array, "type width"],
    ) -> GraphBlockOutput:
        topology, (turn_count, length, width) = self.spec.topology, context.shape
        tokens = context.reshape(-1, width)
        slot_tokens = inputs.slot_positions + length * jnp.arange(turn_count)[:, None]
        node_tokens = jnp.where(topology.node_slots == NO_INDEX, len(tokens), slot_tokens[:, topology.node_slots])

        node_count, nodes_per_turn = len(inputs.graph.nodes), node_tokens.shape[1]
        cells = jnp.where(get_node_mask(inputs.graph), inputs.graph.nodes, node_tokens.size)
        node_indices = jnp.full(node_tokens.size, node_count).at[cells].set(jnp.arange(node_count), mode="drop")
        node_indices = node_indices.reshape(node_tokens.shape)
        placeholders = take_rows(tokens, node_tokens.ravel()[inputs.graph.nodes])
        domains = look_up_small_table(
            e_domains, jnp.take(topology.node_domains, inputs.graph.nodes % nodes_per_turn), FLOAT32
        )
        edges = look_up_small_table(e_edges, inputs.graph.edges, FLOAT32)
        graph = GraphsTuple(**inputs.graph._replace(nodes=domains + placeholders, edges=edges)._asdict(), globals=None)
        slot_kinds = jnp.where(inputs.filled, FILLED_SLOT_NODE, EMPTY_SLOT_NODE)
        kinds = jnp.where(topology.node_slots == NO_INDEX, DOMAIN_NODE, slot_kinds[:, topology.node_slots])
        labels = GraphLabels(kinds.ravel()[inputs.graph.nodes], inputs.graph.edges, len(e_edges))
        nodes = self._apply_graph_layers(graph, labels, e_edges)

        is_fused = topology.get_fusion_mask(node_indices < node_count)
        capacity = is_fused.size if topology.fuses_active_domains else node_count
        [fused] = jnp.nonzero(is_fused.ravel(), size=capacity, fill_value=is_fused.size)
        fused_tokens = jnp.take(slot_tokens.ravel(), fused, mode="fill", fill_value=len(tokens))
        c = take_rows(tokens, fused_tokens).astype(jnp.float32)
        g = take_rows(nodes, node_indices[:, topology.slot_domains].ravel()[fused])
        if topology.fuses_slot_nodes:
            g += take_rows(nodes, node_indices[:, len(e_domains) :].ravel()[fused])
        beta = jax.nn.sigmoid(apply_dense(self, "gate", c, 1, FLOAT32))  # Eq. 10
        mixed = apply_layer_norm(self, mix_with_gate(beta, c, g), self.spec.bert.layer_norm_eps, self.numerics)  # Eq. 9
        # Padding rows get distinct indices out of range, as `unique_indices` requires.
        targets = jnp.where(fused < is_fused.size, fused_tokens, len(tokens) + jnp.arange(capacity))
        tokens = tokens.at[targets].set(mixed, mode="drop", unique_indices=True)
        gates = jnp.ones(is_fused.size).at[fused].set(beta[:, 0], mode="drop")
        return GraphBlockOutput(nodes, node_indices, gates.reshape(is_fused.shape), tokens.reshape(context.shape))

    def _apply_graph_layers(
        self, graph: GraphsTuple, labels: GraphLabels, e_edges: Float[Array, "type width"]
    ) -> Float[Array, "graph_node width"]:
        options, e_self = self.spec.options.graph, e_edges[self.spec.edge_types.index(SELF_LOOP)]
        for index in range(options.layers):
            if self.custom_layer:
                layer = create_layer(self.custom_layer, options, name=f"{CUSTOM_LAYER_PREFIX}_{index}")
            elif options.layer:
                name = f"{options.layer}_{index}"
                layer = create_layer(LAYERS[options.layer], options, numerics=self.numerics, name=name)
            else:
                layer = _PaperLayer(options.composition, options.aggregation, self.numerics, name=f"gcn_{index}")
            graph = layer(graph, e_self, **select_labels(layer, labels))
        return jnp.where(get_node_mask(graph)[:, None], graph.nodes, 0)  # a custom layer may leave NaN in padding


class StateGraph(nn.Module):
    """The graph-enhanced blocks, which share the embeddings of domains and edges."""

    spec: ModelSpec
    numerics: Numerics
    custom_layer: type[nn.Module] | None = None

    def setup(self) -> None:
        """Declare the embeddings and the blocks."""
        width = self.spec.bert.hidden_size
        self.e_domains = declare_embedding(self, "domain_embeddings", len(self.spec.schema.domains), width)
        self.e_edges = declare_embedding(self, "edge_embeddings", len(self.spec.edge_types), width)
        self.block = [GraphBlock(self.spec, self.numerics, self.custom_layer) for _ in self.spec.graph_blocks]

    def __call__(self, block: int, context: Hidden, inputs: Inputs) -> GraphBlockOutput:
        return self.block[block](context, inputs, self.e_domains, self.e_edges)


def compute_graph_readout(
    queries: Float[Array, "turn query width"], graph: GraphBlockOutput
) -> tuple[Float[Array, "turn query width"], Float[Array, "turn query node"]]:
    """Eq. 5: g_cls and its attention. Both are zero for an empty graph."""
    turn_count, node_count = len(queries), len(graph.node_states)
    is_own = (graph.node_indices[..., None] == jnp.arange(node_count)).any(axis=1)[:, None]
    scores = FLOAT32.einsum("bqd,nd->bqn", queries, graph.node_states) * queries.shape[-1] ** -0.5
    attention = jax.nn.softmax(jnp.where(is_own, scores, MASKED)) * is_own
    indices = graph.node_indices.reshape(turn_count, 1, -1)
    by_turn = jnp.take_along_axis(attention, indices, axis=2, mode="fill", fill_value=0)
    return FLOAT32.einsum("bqn,nd->bqd", attention, graph.node_states), by_turn
