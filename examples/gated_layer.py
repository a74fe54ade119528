"""A new graph layer against the paper's, on generated dialogues: python examples/gated_layer.py [KEY=VALUE]..."""

import logging
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph

from graphdst_jax.config import load_config
from graphdst_jax.data import load_corpus
from graphdst_jax.training.sweep import sweep
from graphdst_jax.variants import Variant


class GatedLayer(nn.Module):
    """Aggregates messages along both edge directions, each weighted by a learned gate."""

    @nn.compact
    def __call__(self, graph: jraph.GraphsTuple, self_loop: jax.Array) -> jraph.GraphsTuple:
        count, width = graph.nodes.shape
        total = nn.Dense(width)(graph.nodes - self_loop)
        for source_indices, target_indices in [(graph.senders, graph.receivers), (graph.receivers, graph.senders)]:
            messages = nn.Dense(width)(graph.nodes[source_indices] - graph.edges)
            gates = nn.sigmoid(nn.Dense(1)(messages * graph.nodes[target_indices]))
            total += jraph.segment_sum(gates * messages, target_indices, count)
        return graph._replace(nodes=jnp.tanh(total))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("graphdst_jax").setLevel(logging.INFO)
    default = load_config("demo", sys.argv[1:])
    gated = load_config("demo", [*sys.argv[1:], "model.graph.layer=gated_layer:GatedLayer"])
    variants = [Variant("default", default, seeds=2), Variant("gated", gated, seeds=2)]
    old, new = sweep(variants, load_corpus(default.data), "runs/gated")
    low, high = new.difference_interval
    print(f"default {old.accuracy:.2%}, gated {new.accuracy:.2%}: {new.difference:+.2%} ({low:+.2%} to {high:+.2%})")
