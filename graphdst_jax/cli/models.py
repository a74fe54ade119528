"""Loads the model that a command's arguments name."""

from argparse import Namespace

from graphdst_jax.inference.tracker import Tracker


def load_tracker(arguments: Namespace) -> Tracker:
    """The tracker of `MODEL`, with its options."""
    return Tracker.load(arguments.model, arguments.precision, arguments.layer, arguments.builder, arguments.schema)
