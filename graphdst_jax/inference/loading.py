"""Builds a predictor on JAX or on PyTorch. Only the chosen framework is imported."""

import dataclasses
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from graphdst_jax.config import Precision
from graphdst_jax.data.formats.native import read_constraints
from graphdst_jax.errors import UserError
from graphdst_jax.inference.predictor import Predictor
from graphdst_jax.utils.storage import compute_digest
from graphdst_jax.weights.bundle import Model
from graphdst_jax.weights.model_files import get_model_name, read_stored_model

Backend = Literal["auto", "jax", "torch"]

# Each has `restore_model(stored, layer, builder)` and `create_engine(model, precision)`.
_BACKEND_MODULES = {"jax": "graphdst_jax.inference.jax_backend", "torch": "graphdst_jax.reference.backend"}


def load_predictor(
    path: str | Path,
    precision: Precision = "auto",
    layer: str | None = None,
    builder: str | None = None,
    schema: str | Path | None = None,
    backend: Backend = "auto",
) -> Predictor:
    """The predictor of a stored model. `Tracker.load` describes the parameters."""
    module, stored = _import_backend(backend), read_stored_model(path)
    model, digest = module.restore_model(stored, layer, builder), stored.digest
    if schema is not None:
        model = _replace_constraints(model, Path(schema).expanduser())
        digest = compute_digest(digest, model.spec.schema.constraints)
    engine, dtype = module.create_engine(model, precision)
    config = msgspec.json.decode(msgspec.json.encode(stored.model.spec.options))
    return Predictor(
        model, engine, {"model": {"name": get_model_name(path), "digest": digest, "config": config}, "precision": dtype}
    )


def create_predictor(model: Model, precision: Precision = "auto") -> Predictor:
    """The predictor of a model in memory, on JAX."""
    engine, dtype = _import_backend("jax").create_engine(model, precision)
    return Predictor(model, engine, {"precision": dtype})


def _import_backend(backend: Backend) -> Any:
    if backend not in get_args(Backend):
        raise UserError(f"backend is one of {', '.join(get_args(Backend))}, not {backend!r}")
    if backend == "auto":
        try:
            import_module("jax")
        except ImportError:
            return _import_backend("torch")
    return import_module(_BACKEND_MODULES["jax" if backend == "auto" else backend])


def _replace_constraints(model: Model, file: Path) -> Model:
    replace, schema, constraints = msgspec.structs.replace, model.spec.schema, []
    for constraint in read_constraints(file):
        if (slot := schema.find_slot(constraint.slot)) is None:
            raise UserError(f"{file} constrains {constraint.slot}, which the model does not track")
        constraints.append(replace(constraint, slot=slot))
    return dataclasses.replace(model, spec=replace(model.spec, schema=replace(schema, constraints=tuple(constraints))))
