"""The dialogue state graph (sections 3.2 and 3.3). Its nodes are the schema's domains, then a placeholder per slot."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from graphdst_jax.arrays import Graph
from graphdst_jax.reference.graph_layers import Edges, create_layer
from graphdst_jax.spec import ModelSpec
from graphdst_jax.topology import SELF_LOOP


class Adjacency(NamedTuple):
    """Every turn has a row for every node, whether or not it is present. Edges index the flattened rows."""

    present: Bool[Tensor, "turn node"]
    edges: Edges


def gather_positions(
    states: Float[Tensor, "turn token hidden"], positions: Int[Tensor, "turn slot"]
) -> Float[Tensor, "turn slot hidden"]:
    """The rows of `states` at `positions`."""
    return states.gather(1, positions[..., None].expand(-1, -1, states.shape[-1]))


def compute_attention(
    queries: Float[Tensor, "turn query hidden"],
    keys: Float[Tensor, "turn key hidden"],
    allowed: Bool[Tensor, "turn #query key"],
) -> Float[Tensor, "turn query hidden"]:
    """Scaled dot-product attention that gives zero to a query with nothing to attend to."""
    scores = queries @ keys.mT * keys.shape[-1] ** -0.5
    # Not -inf, which would make such a query's softmax NaN.
    weights = scores.masked_fill(~allowed, torch.finfo(scores.dtype).min).softmax(-1)
    return (weights * allowed) @ keys


class GraphBlock(nn.Module):
    """The weights that one graph-enhanced encoder block has to itself."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.layer_name = spec.options.graph.layer or "gcn"
        self.add_module(self.layer_name, nn.ModuleList(create_layer(spec) for _ in range(spec.options.graph.layers)))
        self.gate = nn.Linear(spec.bert.hidden_size, 1)
        self.LayerNorm = nn.LayerNorm(spec.bert.hidden_size, eps=spec.bert.layer_norm_eps)

    def fuse_slots(
        self, slots: Float[Tensor, "turn slot hidden"], graph_states: Float[Tensor, "turn slot hidden"]
    ) -> Float[Tensor, "turn slot hidden"]:
        """Eq. 9 and 10."""
        beta = self.gate(slots).sigmoid()  # Eq. 10
        return self.LayerNorm(beta * slots + (1 - beta) * graph_states)  # Eq. 9


class StateGraph(nn.Module):
    """The graph-enhanced blocks and their shared embeddings."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        schema, size, edge_types = spec.schema, spec.bert.hidden_size, spec.edge_types
        self.domain_embeddings = nn.Embedding(len(schema.domains), size)
        self.edge_embeddings = nn.Embedding(len(edge_types), size)
        self.block = nn.ModuleList(GraphBlock(spec) for _ in spec.graph_blocks)

        topology = spec.topology
        self.fuses_active_domains, self.fuses_slot_nodes = topology.fuses_active_domains, topology.fuses_slot_nodes
        self.node_count, self.self_loop_edge = len(topology.node_names), edge_types.index(SELF_LOOP)
        self.slot_domains = nn.Buffer(torch.tensor(schema.slot_domains), persistent=False)

    def build_adjacency(self, graph: Graph, turn_count: int) -> Adjacency:
        """Padding nodes, and so padding edges, go to one more row at the end."""
        spare_row = turn_count * self.node_count
        is_real = torch.arange(len(graph.nodes), device=graph.nodes.device) < graph.n_node[:-1].sum()
        rows = torch.where(is_real, graph.nodes, spare_row)
        present = is_real.new_zeros(spare_row + 1).scatter(0, rows, is_real)[:-1].view(turn_count, -1)
        return Adjacency(present, Edges(rows[graph.senders], graph.edges, rows[graph.receivers]))

    def forward(
        self,
        index: int,
        attended: Float[Tensor, "turn token hidden"],
        slot_positions: Int[Tensor, "turn slot"],
        adjacency: Adjacency,
    ) -> tuple[Float[Tensor, "turn token hidden"], Float[Tensor, "turn node hidden"]]:
        """Graph block `index` on the concatenated heads of Eq. 6: those after fusion, and the updated nodes."""
        block, table = self.block[index], self.edge_embeddings.weight
        slots = gather_positions(attended, slot_positions)
        initial = torch.cat([self.domain_embeddings.weight.expand(slots.shape[0], -1, -1), slots], dim=1)
        rows = nn.functional.pad(initial.flatten(0, 1), (0, 0, 0, 1))
        for layer in getattr(block, block.layer_name):
            rows = layer(rows, adjacency.edges, table, table[self.self_loop_edge])
        nodes = rows[:-1].view(initial.shape) * adjacency.present[..., None]

        domain_count = self.domain_embeddings.num_embeddings
        graph_states = nodes[:, self.slot_domains] + (nodes[:, domain_count:] if self.fuses_slot_nodes else 0)
        is_fused = adjacency.present[:, self.slot_domains if self.fuses_active_domains else slice(domain_count, None)]
        slots = torch.where(is_fused[..., None], block.fuse_slots(slots, graph_states).to(slots.dtype), slots)
        return attended.scatter(1, slot_positions[..., None].expand_as(slots), slots), nodes
