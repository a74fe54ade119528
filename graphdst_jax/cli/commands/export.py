"""`export`."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import msgspec

from graphdst_jax.errors import UserError
from graphdst_jax.evaluation.output_directory import METRICS
from graphdst_jax.utils.storage import create_directory_atomically
from graphdst_jax.weights.folder import restore_model
from graphdst_jax.weights.model_card import render_model_card
from graphdst_jax.weights.model_files import StoredModel, read_stored_model, write_model


def run_export(arguments: Namespace) -> None:
    """Write a model in a framework's layout, or with a model card for the hub."""
    stored = read_stored_model(arguments.model)
    if arguments.to == "torch" and stored.model.spec.options.graph.custom_layer:
        raise UserError("the model has a custom graph layer in Flax, so it has no PyTorch form")
    model = restore_model(stored, arguments.layer, arguments.builder)
    with create_directory_atomically(arguments.out) as partial:
        write_model(model, partial, "torch" if arguments.to == "torch" else "jax")
        if arguments.to == "hub":
            (partial / "README.md").write_bytes(render_model_card(model, _iterate_evaluations(stored)).encode())
    print(arguments.out)


def _iterate_evaluations(stored: StoredModel) -> Iterator[dict[str, Any]]:
    """The metrics of the evaluations beside the model that are of these very weights, and used no oracle."""
    for file in sorted(stored.directory.parent.glob(f"*/{METRICS}")):
        with contextlib.suppress(msgspec.DecodeError, KeyError, TypeError):
            metrics = msgspec.json.decode(file.read_bytes())
            if metrics["model"]["digest"] == stored.digest and not metrics["oracles"]:
                yield metrics
