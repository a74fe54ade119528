"""Copies a parent model's parameters into a new model, for fine-tuning."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdst_jax.model.parameters import get_row_names, is_kernel, shift_graph_block
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot, canonicalise_name
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.trees import Tensors, flatten_params
from graphdst_jax.weights.bundle import Model

log = logging.getLogger(__name__)


def transfer_params(tensors: Tensors, spec: ModelSpec, parent: Model) -> Tensors:
    """Overwrite `tensors` with the parent's parameters. Of those that depend on the schema, copy the shared rows."""
    # Graph blocks are numbered from the lowest, and each must stay on its encoder block.
    shift = parent.spec.graph_blocks.start - spec.graph_blocks.start
    dropped = []
    for parent_path, source in flatten_params(parent.params).items():
        path = shift_graph_block(parent_path, shift)
        if path not in tensors or not _copy_parameter(tensors, path, source, spec, parent.spec):
            dropped.append(parent_path)
    if dropped:
        log.warning("not carried over, since this model has another shape or lacks them: %s", ", ".join(dropped))
    shared = sum(parent.spec.schema.find_slot(slot) is not None for slot in spec.schema.slots)
    log.info("starting from a trained model that has %d of these %d slots", shared, len(spec.schema.slots))
    return tensors


def _copy_parameter(tensors: Tensors, path: str, source: np.ndarray, spec: ModelSpec, parent_spec: ModelSpec) -> bool:
    """Copy `source` into `tensors[path]`. Returns False if their shapes are incompatible."""
    names, parent_names = get_row_names(spec, path), get_row_names(parent_spec, path)
    if names is None or parent_names is None:
        if source.shape != tensors[path].shape:
            return False
        tensors[path] = source
        return True
    target, source = (tensors[path].T, source.T) if is_kernel(path) else (tensors[path], source)
    if target.shape[1:] != source.shape[1:]:
        return False
    for row, parent_row in _match_rows(names, parent_names, parent_spec.schema).items():
        target[row] = source[parent_row]
    return True


def _match_rows(names: Sequence[Any], parent_names: Sequence[Any], parent_schema: Schema) -> dict[int, int]:
    """The parent's row for each of `names` that it has, in any spelling."""
    rows = {name if isinstance(name, Slot) else canonicalise_name(name): row for row, name in enumerate(parent_names)}
    keys = (parent_schema.find_slot(name) if isinstance(name, Slot) else canonicalise_name(name) for name in names)
    return {row: rows[key] for row, key in enumerate(keys) if key in rows}
