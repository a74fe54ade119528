"""The relational GCN (Eq. 8) as a pure function on a GraphsTuple. It needs nothing else of the model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jraph
from jax import Array
from jaxtyping import Bool, Float, Int
from jraph import GraphsTuple

from graphdst_jax.model.layers import apply_affine, init_affine
from graphdst_jax.model.numerics import Numerics
from graphdst_jax.utils.trees import Params

DIRECTIONS = ("self_loop", "outgoing", "incoming")


class Messages(NamedTuple):
    """What each edge adds to its receiver (direction 0) and to its sender (direction 1), before the activation."""

    vectors: Float[Array, "2 edge width"]
    weights: Float[Array, "2 edge head"]  # the attention or normalisation that `vectors` include


def init_graph_layer(key: Array, width: int) -> Params:
    """W_S, W_O and W_I."""
    keys = jax.random.split(key, len(DIRECTIONS))
    return {name: init_affine(key, width, width, bias=False) for name, key in zip(DIRECTIONS, keys, strict=True)}


def graph_layer(
    weights: Params,
    graph: GraphsTuple,
    self_loop: Float[Array, "width"],
    composition: str = "subtract",
    aggregation: str = "sum",
    numerics: Numerics = Numerics(),
) -> GraphsTuple:
    """Update the nodes by Eq. 8.

    Each node aggregates messages from the receivers of its outgoing edges (projected by W_O) and from the senders of
    its incoming edges (projected by W_I). Co-occurrence has an edge in each direction, which gives W_I + W_O.

    Args:
        weights: From `init_graph_layer`.
        graph: `nodes` is [node, width] and `edges` [edge, width]. Padding edges must join padding nodes.
        self_loop: The embedding of the self-loop.
        composition: `subtract`, `multiply` or `correlate`.
        aggregation: `sum`, `mean` or `attention`.
        numerics: The dtype of the three products.
    """
    nodes, edges = jnp.asarray(graph.nodes), jnp.asarray(graph.edges)
    compose = _COMPOSITIONS[composition]

    def aggregate_messages(
        target_indices: Int[Array, "edge"], source_indices: Int[Array, "edge"]
    ) -> Float[Array, "node width"]:
        messages = compose(nodes[source_indices], edges)
        if aggregation != "sum":
            messages *= _compute_edge_weights(messages, target_indices, nodes, aggregation)
        return jraph.segment_sum(messages, target_indices, len(nodes))

    def apply_weight(name: str, x: Float[Array, "node width"]) -> Float[Array, "node width"]:
        return apply_affine(weights[name], x, numerics).astype(jnp.float32)

    # The weights are linear, so they act once on each node's sum and not on every edge.
    total = (
        apply_weight("self_loop", compose(nodes, self_loop))
        + apply_weight("outgoing", aggregate_messages(graph.senders, graph.receivers))
        + apply_weight("incoming", aggregate_messages(graph.receivers, graph.senders))
    )
    return graph._replace(nodes=jnp.tanh(total))


def compute_messages(weights: Params, graph: GraphsTuple, composition: str, aggregation: str) -> Messages:
    """The terms of Eq. 8's two sums, edge by edge."""
    directions = ("incoming", graph.receivers, graph.senders), ("outgoing", graph.senders, graph.receivers)
    terms = []
    for name, target_indices, source_indices in directions:
        messages = _COMPOSITIONS[composition](graph.nodes[source_indices], graph.edges)
        edge_weights = _compute_edge_weights(messages, target_indices, graph.nodes, aggregation)
        terms.append((apply_affine(weights[name], edge_weights * messages, Numerics()), edge_weights))
    return Messages(*map(jnp.stack, zip(*terms, strict=True)))


def get_node_mask(graph: Any) -> Bool[Array, "node"]:
    """False for the nodes that pad a graph made by `GraphBuilder`."""
    return jnp.arange(len(graph.nodes)) < graph.n_node[:-1].sum()


def _correlate_circularly(node: Float[Array, "n width"], edge: Float[Array, "... width"]) -> Float[Array, "n width"]:
    """Circular correlation: element k is the sum over i of node[i] * edge[i + k]."""
    return jnp.fft.irfft(jnp.fft.rfft(node).conj() * jnp.fft.rfft(edge), n=node.shape[-1])


_COMPOSITIONS: dict[str, Callable[[Array, Array], Array]] = {
    "subtract": jnp.subtract,
    "multiply": jnp.multiply,
    "correlate": _correlate_circularly,
}


def _compute_edge_weights(
    messages: Float[Array, "edge width"],
    target_indices: Int[Array, "edge"],
    nodes: Float[Array, "node width"],
    aggregation: str,
) -> Float[Array, "edge 1"]:
    (count, width), ones = nodes.shape, jnp.ones((len(messages), 1))
    match aggregation:
        case "sum":
            return ones
        case "mean":
            return 1 / jraph.segment_sum(ones, target_indices, count)[target_indices]
        case "attention":
            scores = (nodes[target_indices] * messages).sum(axis=-1, keepdims=True) * width**-0.5
            return jraph.segment_softmax(scores, target_indices, count)
    raise ValueError(f"unknown aggregation {aggregation!r}")
