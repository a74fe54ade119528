import jax
import jraph
import numpy as np
import pytest

from graphdst_jax.model.relational_layers import RelationalAttention, RelationalGCN
from tests.model.test_gcn import WIDTH, generate_graph

TYPE_COUNT = 3


def list_incoming(graph, types, node):
    """(neighbour, type, is_inverse) of each message that reaches `node`."""
    edges = list(zip(graph.senders, types, graph.receivers, strict=True))
    return [(s, t, 0) for s, t, r in edges if r == node] + [(r, t, 1) for s, t, r in edges if s == node]


def compute_rgcn_messages(params, nodes, node, incoming):
    bases = params["bases"]["kernel"].reshape(-1, WIDTH, WIDTH)
    for neighbour, kind, inverse in incoming:
        weight = sum(
            a * basis
            for a, basis in zip(np.split(params["coefficients"]["embedding"][kind], 2)[inverse], bases, strict=True)
        )
        yield nodes[neighbour] @ weight / sum(other[1:] == (kind, inverse) for other in incoming)


def compute_rgat_messages(params, nodes, node, incoming):
    query, scores, values = nodes[node] @ params["query"]["kernel"], [], []
    for neighbour, kind, inverse in incoming:
        key_offset, value_offset = params["relations"]["embedding"][kind].reshape(2, 2, WIDTH)[inverse]
        key = nodes[neighbour] @ params["key"]["kernel"] + key_offset
        scores.append([np.exp(query[head] @ key[head] / 3**0.5) for head in (slice(0, 3), slice(3, 6))])
        values.append(nodes[neighbour] @ params["value"]["kernel"] + value_offset)
    return [np.repeat(score / np.sum(scores, axis=0), 3) * value for score, value in zip(scores, values, strict=True)]


@pytest.mark.parametrize(
    ("layer", "compute_messages"),
    [(RelationalGCN(basis_count=2), compute_rgcn_messages), (RelationalAttention(head_count=2), compute_rgat_messages)],
    ids=["rgcn", "rgat"],
)
def test_layer_equals_loops_for_any_order_and_padding(layer, compute_messages):
    rng = np.random.default_rng(0)
    graph, types = generate_graph(rng), rng.integers(TYPE_COUNT, size=12)
    shapes = jax.eval_shape(
        lambda graph: layer.init(jax.random.key(0), graph, graph.nodes[0], types, TYPE_COUNT), graph
    )
    params = jax.tree.map(lambda array: rng.normal(0, 0.4, array.shape).astype(np.float32), shapes["params"])
    totals = [
        sum(compute_messages(params, graph.nodes, n, list_incoming(graph, types, n)), np.zeros(WIDTH)) for n in range(7)
    ]
    expected = np.tanh(graph.nodes @ params["self_loop"]["kernel"] + totals)

    nodes, edges = rng.permutation(7), rng.permutation(12)
    senders, receivers = (nodes.argsort()[ends[edges]] for ends in (graph.senders, graph.receivers))
    padded = jraph.pad_with_graphs(
        graph._replace(nodes=graph.nodes[nodes], senders=senders, receivers=receivers), 10, 20
    )
    apply_layer = jax.jit(
        lambda g, t: layer.apply({"params": params}, g, g.nodes[0], t, TYPE_COUNT, mutable="intermediates")
    )
    result, sown = apply_layer(padded, np.pad(types[edges], (0, 8)))
    np.testing.assert_allclose(result.nodes[:7], expected[nodes], atol=2e-5)
    [(vectors, _)] = sown["intermediates"]["messages"]
    summed = np.zeros((10, WIDTH))
    np.add.at(summed, np.stack([padded.receivers, padded.senders]), vectors)
    np.testing.assert_allclose(summed[:7], np.array(totals)[nodes], atol=2e-5)
