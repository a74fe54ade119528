"""The state graphs of a batch of turns, as one padded graph."""

import numpy as np
from jaxtyping import Int

from graphdst_jax.arrays import Graph
from graphdst_jax.features.layout import TokenisedTurns
from graphdst_jax.spec import ModelSpec


class GraphBuilder:
    """Builds the graphs of `spec.topology` for a batch."""

    def __init__(self, spec: ModelSpec) -> None:
        self.topology = spec.topology

    def count_sizes(self, turns: TokenisedTurns) -> Int[np.ndarray, "turn 2"]:
        """The nodes and edges of each turn."""
        return self.topology.count_nodes_and_edges(turns.filled, turns.value_edges)

    def __call__(self, turns: TokenisedTurns, node_capacity: int, edge_capacity: int) -> Graph:
        """Build the graphs, followed by a padding graph. It has one node and one edge beyond the capacities."""
        nodes, edge_turns, edges = self.topology.build_graphs(turns.filled, turns.value_edges)
        node_indices: Int[np.ndarray, "turn node"] = nodes.cumsum().reshape(nodes.shape) - 1
        cells = np.flatnonzero(nodes)
        spare_nodes, spare_edges = node_capacity + 1 - len(cells), edge_capacity + 1 - len(edges)

        def append_padding(array: np.ndarray, count: int, fill: int) -> np.ndarray:
            return np.concatenate([array, np.full(count, fill)], dtype=np.int32)

        return Graph(
            nodes=append_padding(cells, spare_nodes, 0),
            edges=append_padding(edges[:, 1], spare_edges, 0),
            senders=append_padding(node_indices[edge_turns, edges[:, 0]], spare_edges, len(cells)),
            receivers=append_padding(node_indices[edge_turns, edges[:, 2]], spare_edges, len(cells)),
            n_node=append_padding(nodes.sum(axis=1), 1, spare_nodes),
            n_edge=append_padding(np.bincount(edge_turns, minlength=len(nodes)), 1, spare_edges),
        )
