"""A new edge type against the paper's graph, on generated dialogues: python examples/typed_edges.py [KEY=VALUE]..."""

import sys

from graphdst_jax.config import load_config
from graphdst_jax.data import load_corpus
from graphdst_jax.state import Edge
from graphdst_jax.training.sweep import sweep
from graphdst_jax.variants import Variant


class VenueEdges:
    """Links each named venue to the taxi's slots that are still empty, since those may take its name."""

    edge_types = ("venue",)

    def __call__(self, schema, state):
        venues = [slot for slot in state if slot.name == "name"]
        ends = [slot for slot in schema.slots if slot.name in ("departure", "destination") and slot not in state]
        return [Edge(venue, "venue", end) for venue in venues for end in ends]


if __name__ == "__main__":
    default = load_config("demo", sys.argv[1:])
    linked = load_config("demo", [*sys.argv[1:], "model.graph.builder=typed_edges:VenueEdges"])
    variants = [Variant("default", default, seeds=1), Variant("venue", linked, seeds=1)]
    old, new = sweep(variants, load_corpus(default.data), "runs/typed-edges")
    low, high = new.difference_interval
    print(f"default {old.accuracy:.2%}, venue {new.accuracy:.2%}: {new.difference:+.2%} ({low:+.2%} to {high:+.2%})")
