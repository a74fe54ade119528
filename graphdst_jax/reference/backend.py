"""What `load_predictor` needs of PyTorch."""

import dataclasses

import torch

from graphdst_jax.config import Precision
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.reference.engine import TorchEngine
from graphdst_jax.reference.model import from_model, restore_params
from graphdst_jax.weights.bundle import Model
from graphdst_jax.weights.model_files import WEIGHTS, StoredModel, attach_builder


def restore_model(stored: StoredModel, layer: str | None = None, builder: str | None = None) -> Model:
    """Attach the builder, and validate the tensors. `layer` is unused, since a custom layer is Flax code."""
    model = attach_builder(stored.model, builder)
    with prefix_errors(stored.directory / WEIGHTS):
        return dataclasses.replace(model, params=restore_params(stored._replace(model=model)))


def create_engine(model: Model, precision: Precision) -> tuple[TorchEngine, str]:
    """An engine on a GPU if there is one, and the dtype that it computes in."""
    if precision not in ("auto", "float32"):
        raise UserError(f"the PyTorch backend computes in float32, so precision cannot be {precision!r}")
    return TorchEngine(from_model(model).to("cuda" if torch.cuda.is_available() else "cpu")), "float32"
