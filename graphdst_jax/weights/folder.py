"""Loads a model directory as JAX parameters."""

import dataclasses
from pathlib import Path

import numpy as np

from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.model import get_parameter_shapes
from graphdst_jax.model.layer_interface import probe_graph_layer
from graphdst_jax.model.parameters import is_graph_parameter
from graphdst_jax.utils.trees import flatten_params
from graphdst_jax.weights.bundle import Model
from graphdst_jax.weights.model_files import (
    WEIGHTS,
    StoredModel,
    attach_builder,
    read_stored_model,
    replace_graph_options,
)
from graphdst_jax.weights.torch_names import from_torch, require_all_parameters_used, to_torch_name, validate_params

_PROBE_TOLERANCE = 1e-3  # far above the rounding between devices


def load_model(model_or_run: str | Path, layer: str | None = None, builder: str | None = None) -> Model:
    """Read a model directory in either framework's layout, a run's best model, or `hf://OWNER/NAME[@REVISION]`.

    Args:
        model_or_run: Where the model is.
        layer: The model's custom graph layer as `module:Class`, if it has one. It is imported.
        builder: The same for its custom graph builder.

    Raises:
        UserError: A file is missing, corrupt or of a newer format, or `layer` or `builder` is not the model's.
    """
    return restore_model(read_stored_model(model_or_run), layer, builder)


def load_model_without_graph(model_or_run: str | Path) -> Model:
    """Like `load_model`, but without the graph's parameters, and so without a need for custom code."""
    stored = read_stored_model(model_or_run)
    tensors = {name: array for name, array in stored.tensors.items() if not is_graph_parameter(name.replace(".", "/"))}
    return restore_model(stored._replace(model=replace_graph_options(stored.model, enabled=False), tensors=tensors))


def restore_model(stored: StoredModel, layer: str | None = None, builder: str | None = None) -> Model:
    """Attach the custom code, and validate the tensors against the specification."""
    model = _attach_layer(attach_builder(stored.model, builder), layer)
    shapes, is_torch = get_parameter_shapes(model.spec), stored.framework == "torch"
    with prefix_errors(stored.directory / WEIGHTS):
        expected = {to_torch_name(path) if is_torch else path for path in flatten_params(shapes)}
        require_all_parameters_used(set(stored.tensors), expected)
        params = validate_params(from_torch(stored.tensors, shapes) if is_torch else stored.tensors, shapes)
    return dataclasses.replace(model, params=params)


def _attach_layer(model: Model, layer: str | None) -> Model:
    if (stored := model.spec.options.graph.custom_layer) is None:
        return model
    if layer is None:
        raise UserError(
            f"the model has a custom graph layer, {stored!r}, and loading a model never imports code by itself. "
            "Name the class with --layer, layer= (Python) or model.graph.layer (fine-tuning). "
            "Such a model has no PyTorch form, so parity does not take it"
        )
    model, expected = replace_graph_options(model, layer=layer), model.provenance.layer_probe
    actual = probe_graph_layer(model.spec)
    if expected is None:  # format 1 stored only the name
        is_same = layer.rpartition(":")[2] == stored.rpartition(":")[2]
    else:
        is_same = np.allclose(actual, expected, rtol=0, atol=_PROBE_TOLERANCE * np.abs(expected).max())
    if not is_same:
        raise UserError(f"the graph layer {layer} does not compute what {stored} did when the model was trained")
    return model
