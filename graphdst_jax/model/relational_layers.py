"""R-GCN and relational graph attention. Each edge also carries a message back, under its inverse relation."""

import flax.linen as nn
import jax.numpy as jnp
import jraph
from jax import Array
from jaxtyping import Float, Int
from jraph import GraphsTuple

from graphdst_jax.errors import UserError
from graphdst_jax.model.gcn import Messages
from graphdst_jax.model.layers import apply_affine, declare_embedding, init_affine, look_up_small_table
from graphdst_jax.model.numerics import FLOAT32, Numerics
from graphdst_jax.model.parameters import COEFFICIENT_STANDARD_DEVIATION


class _RelationalLayer(nn.Module):
    numerics: Numerics = FLOAT32

    @nn.nowrap
    def apply_weight(self, name: str, x: Float[Array, "n inputs"], width: int) -> Float[Array, "n width"]:
        weights = self.param(name, init_affine, x.shape[-1], width, False)
        return apply_affine(weights, x, self.numerics).astype(jnp.float32)


class RelationalGCN(_RelationalLayer):
    """R-GCN (Schlichtkrull et al. 2018): tanh(W_0 h_i + sum over r of the mean of W_r h_j).

    Each W_r is a learned mixture of `basis_count` shared matrices.
    """

    basis_count: int = 4

    @nn.compact
    def __call__(
        self, graph: GraphsTuple, self_loop: Float[Array, "width"], edge_types: Int[Array, "edge"], edge_type_count: int
    ) -> GraphsTuple:
        if not isinstance(self.basis_count, int) or not 0 < self.basis_count <= 256:
            raise UserError(f"basis_count is {self.basis_count!r}, but must be an integer from 1 to 256")
        (count, width), (targets, sources, relations) = graph.nodes.shape, _add_inverse_edges(graph, edge_types)
        initialise, shape = (
            nn.initializers.normal(COEFFICIENT_STANDARD_DEVIATION),
            (edge_type_count, 2 * self.basis_count),
        )
        table = self.param("coefficients", lambda key: {"embedding": initialise(key, shape)})["embedding"]
        coefficients = look_up_small_table(jnp.reshape(table, (2 * edge_type_count, -1)), relations, FLOAT32)
        groups = targets * 2 * edge_type_count + relations
        weights = 1 / jraph.segment_sum(jnp.ones(len(groups)), groups, count * 2 * edge_type_count)[groups, None]
        by_basis = ((weights * coefficients)[..., None] * graph.nodes[sources, None]).reshape(len(sources), -1)
        # The bases are linear, so they act once on each node's sum.
        total = self.apply_weight("bases", jraph.segment_sum(by_basis, targets, count), width)
        if self.is_mutable_collection("intermediates"):
            vectors = apply_affine(self.get_variable("params", "bases"), by_basis, FLOAT32)
            self.sow("intermediates", "messages", _split_directions(vectors, weights))
        return graph._replace(nodes=jnp.tanh(self.apply_weight("self_loop", graph.nodes, width) + total))


class RelationalAttention(_RelationalLayer):
    """Attention over each node's edges, with a relation's vectors added to the key and the value (Shaw et al. 2018)."""

    head_count: int = 4

    @nn.compact
    def __call__(
        self, graph: GraphsTuple, self_loop: Float[Array, "width"], edge_types: Int[Array, "edge"], edge_type_count: int
    ) -> GraphsTuple:
        (count, width), (targets, sources, relations) = graph.nodes.shape, _add_inverse_edges(graph, edge_types)
        if not isinstance(self.head_count, int) or self.head_count < 1 or width % self.head_count:
            raise UserError(f"head_count is {self.head_count!r}, but must divide the encoder's width, {width}")
        table = declare_embedding(self, "relations", edge_type_count, 4 * width).reshape(-1, 2 * width)
        key_offsets, value_offsets = jnp.split(look_up_small_table(table, relations, FLOAT32), 2, axis=-1)
        by_head = len(targets), self.head_count, -1
        queries = self.apply_weight("query", graph.nodes, width)[targets].reshape(by_head)
        keys = (self.apply_weight("key", graph.nodes, width)[sources] + key_offsets).reshape(by_head)
        values = (self.apply_weight("value", graph.nodes, width)[sources] + value_offsets).reshape(by_head)
        attention = jraph.segment_softmax((queries * keys).sum(axis=-1) * keys.shape[-1] ** -0.5, targets, count)
        vectors = (attention[..., None] * values).reshape(-1, width)
        self.sow("intermediates", "messages", _split_directions(vectors, attention))
        total = self.apply_weight("self_loop", graph.nodes, width) + jraph.segment_sum(vectors, targets, count)
        return graph._replace(nodes=jnp.tanh(total))


LAYERS: dict[str, type[_RelationalLayer]] = {"rgcn": RelationalGCN, "rgat": RelationalAttention}


def _add_inverse_edges(graph: GraphsTuple, edge_types: Int[Array, "edge"]) -> tuple[Array, Array, Array]:
    """The target, source and relation of each message. Type t has the relations 2t and, inverted, 2t + 1."""
    return (
        jnp.concatenate([graph.receivers, graph.senders]),
        jnp.concatenate([graph.senders, graph.receivers]),
        jnp.concatenate([2 * edge_types, 2 * edge_types + 1]),
    )


def _split_directions(vectors: Float[Array, "message width"], weights: Float[Array, "message head"]) -> Messages:
    return Messages(vectors.reshape(2, -1, vectors.shape[-1]), weights.reshape(2, -1, weights.shape[-1]))
