import itertools

import jax
import jraph
import numpy as np
import pytest

from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.model import apply, graph_layer, init_graph_layer
from graphdst_jax.model.fusion import GraphBlock
from graphdst_jax.model.numerics import Numerics
from tests.helpers import build_batch, build_random_model, build_training_examples

WIDTH = 6
WEIGHTS = jax.tree.map(lambda kernel: 20 * kernel, init_graph_layer(jax.random.key(0), WIDTH))
OPTIONS = list(itertools.product(["subtract", "multiply", "correlate"], ["sum", "mean", "attention"]))


def permute_graph(graph, rng):
    """The same padded graph, with its real nodes and all its edges in another order."""
    real = graph.n_node[:-1].sum()
    nodes, edges = np.r_[rng.permutation(real), real : len(graph.nodes)], rng.permutation(len(graph.edges))
    senders, receivers = (nodes.argsort()[ends[edges]] for ends in (graph.senders, graph.receivers))
    return graph._replace(nodes=graph.nodes[nodes], edges=graph.edges[edges], senders=senders, receivers=receivers)


@pytest.mark.parametrize("options", ["{}", "{layers: 2}", "{co_occurrence: false}", "{fuse: active_domain}"])
def test_graph_block_equals_loop_over_equations_8_to_10(options):
    model = build_random_model(f"model.graph={options}")
    spec, params, inputs = model.spec, model.params["graph"], build_batch(model, range(24)).inputs
    block, domains, slots, options = params["block_0"], spec.schema.domains, spec.schema.slots, spec.options.graph
    tables = params["domain_embeddings"]["embedding"], params["edge_embeddings"]["embedding"]
    e = dict(zip([*domains, *spec.edge_types], np.concatenate(tables), strict=True))
    context = np.random.default_rng(0).normal(size=(*inputs.input_ids.shape, 16)).astype(np.float32)

    def apply_layer(weights, h):
        w_s, w_o, w_i = (weights[name]["kernel"].T for name in ("self_loop", "outgoing", "incoming"))
        totals = {node: w_s @ (h[node] - e["[self-loop]"]) for node in h}
        for slot in h.keys() & slots:
            totals[slot.domain] += w_o @ (h[slot] - e[slot.name])
            totals[slot] += w_i @ (h[slot.domain] - e[slot.name])
        for d, other in itertools.permutations(h.keys() & domains, 2) if options.co_occurrence else ():
            totals[d] += (w_i + w_o) @ (h[other] - e["[co-occurrence]"])
        return {node: np.tanh(total) for node, total in totals.items()}

    nodes, expected = np.zeros((24, len(domains) + len(slots), 16)), context.copy()
    for turn, positions in enumerate(inputs.slot_positions):
        h = {slot: context[turn, positions[j]] for j, slot in enumerate(slots) if inputs.filled[turn, j]}
        h |= {slot.domain: e[slot.domain] for slot in h}
        for index in range(options.layers):
            h = apply_layer(block[f"gcn_{index}"], h)
        nodes[turn] = [h.get(node, np.zeros(16)) for node in [*domains, *slots]]
        for slot, position in zip(slots, positions, strict=True):
            if (slot.domain if options.fuse == "active_domain" else slot) in h:
                c, norm = context[turn, position], block["LayerNorm"]
                beta = 1 / (1 + np.exp(-(c @ block["gate"]["kernel"] + block["gate"]["bias"])))
                mix = beta * c + (1 - beta) * h[slot.domain]
                expected[turn, position] = (mix - mix.mean()) / mix.std() * norm["scale"] + norm["bias"]
    assert nodes[:, : len(domains)].any(axis=-1).sum(axis=1).max() > 1

    padded_graph = GraphBuilder(spec)(build_training_examples(model).turns.take(np.arange(24)), 300, 400)
    for graph in (inputs.graph, permute_graph(padded_graph, np.random.default_rng(0))):
        fused = jax.jit(GraphBlock(spec, Numerics()).apply)(
            {"params": block}, context, inputs._replace(graph=graph), *tables
        )
        np.testing.assert_allclose(fused.nodes, nodes, atol=1e-5)
        np.testing.assert_allclose(fused.context, expected, atol=1e-5)


@pytest.mark.parametrize("options", ["{query: cls, blocks: 2}", "{query: slot}"])
def test_graph_readout_equals_loop_over_equation_5(options):
    model = build_random_model(f"model.graph={options}")
    batch = build_batch(model)
    encoded = jax.device_get(jax.jit(apply, static_argnums=0)(model.spec, model.params, batch)).encoded
    assert len(encoded.fusions) == model.spec.options.graph.blocks
    for turn, hidden in enumerate(encoded.encoder_output.hidden):
        nodes = [node for node in encoded.fusions[-1].nodes[turn] if node.any()]
        for index, position in enumerate(batch.inputs.slot_positions[turn] if "slot" in options else [0]):
            scores = [np.exp(hidden[position] @ node / 16**0.5) for node in nodes]
            expected = sum(score / sum(scores) * node for score, node in zip(scores, nodes, strict=True))
            np.testing.assert_allclose(encoded.encoder_output.graph[turn, index], expected, atol=1e-5)


def generate_graph(rng, nodes=7, edges=12):
    senders, receivers = rng.integers(nodes - 1, size=(2, edges))  # the last node is isolated
    features = (rng.normal(size=(count, WIDTH)).astype(np.float32) for count in (nodes, edges))
    return jraph.GraphsTuple(*features, receivers, senders, None, np.array([nodes]), np.array([edges]))


def compute_layer_with_loops(graph, self_loop, composition, aggregation):
    def compose_message(node, edge):
        if composition == "correlate":
            return np.array([sum(node[i] * edge[(i + k) % WIDTH] for i in range(WIDTH)) for k in range(WIDTH)])
        return node - edge if composition == "subtract" else node * edge

    for index, node in enumerate(graph.nodes):
        total = compose_message(node, self_loop) @ WEIGHTS["self_loop"]["kernel"]
        for name, near, far in [
            ("outgoing", graph.senders, graph.receivers),
            ("incoming", graph.receivers, graph.senders),
        ]:
            messages = [compose_message(graph.nodes[far[k]], graph.edges[k]) for k in np.flatnonzero(near == index)]
            scores = [np.exp(node @ message / WIDTH**0.5) if aggregation == "attention" else 1 for message in messages]
            for score, message in zip(scores, messages, strict=True):
                total += score / (1 if aggregation == "sum" else sum(scores)) * message @ WEIGHTS[name]["kernel"]
        yield np.tanh(total)


@pytest.mark.parametrize(("composition", "aggregation"), OPTIONS)
def test_graph_layer_equals_loops_for_any_order_and_padding(composition, aggregation):
    rng = np.random.default_rng(1)
    graph, self_loop = generate_graph(rng), rng.normal(size=WIDTH).astype(np.float32)
    expected = np.stack(list(compute_layer_with_loops(graph, self_loop, composition, aggregation)))
    nodes, edges = rng.permutation(7), rng.permutation(12)
    reordered = graph._replace(
        nodes=graph.nodes[nodes],
        edges=graph.edges[edges],
        senders=nodes.argsort()[graph.senders[edges]],
        receivers=nodes.argsort()[graph.receivers[edges]],
    )
    layer = jax.jit(lambda graph: graph_layer(WEIGHTS, graph, self_loop, composition, aggregation).nodes)
    np.testing.assert_allclose(layer(graph), expected, atol=2e-5)
    np.testing.assert_allclose(layer(jraph.pad_with_graphs(reordered, 10, 20))[:7], expected[nodes], atol=2e-5)


def test_graph_layer_supports_vmap_and_grad():
    graphs = [generate_graph(np.random.default_rng(seed)) for seed in range(2)]
    gradient = jax.jit(jax.grad(lambda weights, graph: graph_layer(weights, graph, np.ones(WIDTH)).nodes.sum()))
    mapped = jax.vmap(gradient, (None, 0))(WEIGHTS, jax.tree.map(lambda *arrays: np.stack(arrays), *graphs))
    single = gradient(WEIGHTS, graphs[1])
    np.testing.assert_allclose(mapped["incoming"]["kernel"][1], single["incoming"]["kernel"], atol=1e-5)
