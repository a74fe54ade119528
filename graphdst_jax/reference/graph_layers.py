"""Eq. 8, R-GCN and relational attention, on a list of edges."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from graphdst_jax.spec import ModelSpec

Nodes = Float[Tensor, "node hidden"]
EdgeTable = Float[Tensor, "type hidden"]


class Edges(NamedTuple):
    """Directed, typed edges between rows."""

    senders: Int[Tensor, "edge"]
    types: Int[Tensor, "edge"]
    receivers: Int[Tensor, "edge"]

    def add_inverses(self) -> "Edges":
        """Each edge as the relation 2t, followed by each edge reversed as the relation 2t + 1."""
        relations = torch.cat([2 * self.types, 2 * self.types + 1])
        return Edges(torch.cat([self.senders, self.receivers]), relations, torch.cat([self.receivers, self.senders]))


def create_layer(spec: ModelSpec) -> nn.Module:
    """The built-in layer that `spec` names."""
    kinds = {None: GraphConvolution, "rgcn": RelationalGCN, "rgat": RelationalAttention}
    return kinds[spec.options.graph.layer](spec, **spec.options.graph.layer_args)


def sum_by_target(values: Float[Tensor, "edge width"], targets: Int[Tensor, "edge"], count: int) -> Tensor:
    """The sum of the `values` that reach each of `count` rows."""
    return values.new_zeros(count, values.shape[1]).index_add(0, targets, values)


def normalise_by_target(scores: Float[Tensor, "edge head"], targets: Int[Tensor, "edge"], count: int) -> Tensor:
    """A softmax over the edges that reach each row."""
    indices = targets[:, None].expand_as(scores)
    peaks = scores.new_full((count, scores.shape[1]), -torch.inf).scatter_reduce(0, indices, scores.detach(), "amax")
    weights = (scores - peaks[targets]).exp()
    return weights / sum_by_target(weights, targets, count)[targets]


class GraphConvolution(nn.Module):
    """Eq. 8, for every node."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        size = spec.bert.hidden_size
        self.composition, self.aggregation = spec.options.graph.composition, spec.options.graph.aggregation
        self.self_loop, self.outgoing, self.incoming = (nn.Linear(size, size, bias=False) for _ in range(3))

    def forward(self, nodes: Nodes, edges: Edges, table: EdgeTable, self_loop: Float[Tensor, "hidden"]) -> Nodes:
        """Return the updated nodes."""
        embedded = table[edges.types]
        outgoing = self.aggregate_messages(
            nodes, self.compose_messages(nodes[edges.receivers], embedded), edges.senders
        )
        incoming = self.aggregate_messages(
            nodes, self.compose_messages(nodes[edges.senders], embedded), edges.receivers
        )
        own = self.self_loop(self.compose_messages(nodes, self_loop))
        return (own + self.outgoing(outgoing) + self.incoming(incoming)).tanh()

    def compose_messages(self, nodes: Nodes, edges: Float[Tensor, "*node hidden"]) -> Nodes:
        """Combine each node with its edge's embedding."""
        if self.composition == "subtract":
            return nodes - edges
        if self.composition == "multiply":
            return nodes * edges
        # Circular correlation. The FFT takes no bfloat16, which autocast makes of the nodes.
        spectrum = torch.fft.rfft(nodes.to(edges.dtype)).conj() * torch.fft.rfft(edges)
        return torch.fft.irfft(spectrum, n=nodes.shape[-1])

    def aggregate_messages(
        self, nodes: Nodes, messages: Float[Tensor, "edge hidden"], targets: Int[Tensor, "edge"]
    ) -> Nodes:
        """Combine the messages that reach each node."""
        if self.aggregation != "sum":  # the mean is a softmax of equal scores
            scale = nodes.shape[-1] ** -0.5 if self.aggregation == "attention" else 0
            scores = (nodes[targets] * messages).sum(-1, keepdim=True) * scale
            messages = messages * normalise_by_target(scores, targets, len(nodes))
        return sum_by_target(messages, targets, len(nodes))


class RelationalGCN(nn.Module):
    """R-GCN with basis decomposition. Each message is projected by all bases, and then mixed."""

    def __init__(self, spec: ModelSpec, basis_count: int = 4) -> None:
        super().__init__()
        size = spec.bert.hidden_size
        self.self_loop, self.bases = nn.Linear(size, size, bias=False), nn.Linear(basis_count * size, size, bias=False)
        self.coefficients = nn.Embedding(len(spec.edge_types), 2 * basis_count)

    def forward(self, nodes: Nodes, edges: Edges, table: EdgeTable, self_loop: Float[Tensor, "hidden"]) -> Nodes:
        """Return the updated nodes."""
        (senders, relations, receivers), (count, size) = edges.add_inverses(), nodes.shape
        coefficients = self.coefficients.weight.view(2 * len(table), -1)
        projected = torch.einsum("ni,obi->nbo", nodes, self.bases.weight.view(size, -1, size))
        messages = torch.einsum("eb,ebo->eo", coefficients[relations], projected[senders])
        degrees = sum_by_target(nn.functional.one_hot(relations, len(coefficients)), receivers, count)
        return (
            self.self_loop(nodes) + sum_by_target(messages / degrees[receivers, relations, None], receivers, count)
        ).tanh()


class RelationalAttention(nn.Module):
    """Multi-head attention over a node's edges, with a key and a value offset for each relation."""

    def __init__(self, spec: ModelSpec, head_count: int = 4) -> None:
        super().__init__()
        size, self.head_count = spec.bert.hidden_size, head_count
        self.self_loop, self.query, self.key, self.value = (nn.Linear(size, size, bias=False) for _ in range(4))
        self.relations = nn.Embedding(len(spec.edge_types), 4 * size)

    def forward(self, nodes: Nodes, edges: Edges, table: EdgeTable, self_loop: Float[Tensor, "hidden"]) -> Nodes:
        """Return the updated nodes."""
        (senders, relations, receivers), (count, size) = edges.add_inverses(), nodes.shape
        offsets, depth = self.relations.weight.view(-1, 2, size)[relations], size // self.head_count
        products = self.query(nodes[receivers]) * (self.key(nodes[senders]) + offsets[:, 0])
        attention = normalise_by_target(
            products.view(-1, self.head_count, depth).sum(-1) / depth**0.5, receivers, count
        )
        messages = attention.repeat_interleave(depth, dim=1) * (self.value(nodes[senders]) + offsets[:, 1])
        return (self.self_loop(nodes) + sum_by_target(messages, receivers, count)).tanh()
