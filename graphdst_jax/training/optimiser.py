"""AdamW with a rate, warm-up and decay for each group of parameters."""

import functools
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from graphdst_jax.config import OptimiserConfig, ParameterGroup
from graphdst_jax.model import get_parameter_shapes
from graphdst_jax.model.parameters import (
    GROUPS,
    WORD_EMBEDDING,
    get_encoder_depth,
    get_parameter_group,
    is_below_block,
    is_decayed,
)
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.trees import Params, flatten_params, unflatten_params


def create_schedule(group: ParameterGroup, total_steps: int) -> optax.Schedule:
    """Linear warm-up from zero, then linear decay to zero."""
    warmup = int(group.warmup * total_steps)

    def compute_learning_rate(step: Array) -> Array:
        return group.rate * jnp.where(
            step < warmup, step / max(warmup, 1), (total_steps - step) / (total_steps - warmup)
        )

    return compute_learning_rate


def make_optimiser(config: OptimiserConfig, total_steps: int) -> optax.GradientTransformation:
    """Gradient clipping, then AdamW for each parameter group, with schedules over `total_steps`."""

    def create_adamw(group: ParameterGroup) -> optax.GradientTransformation:
        return optax.adamw(
            create_schedule(group, total_steps),
            eps=config.epsilon,
            weight_decay=group.weight_decay,
            mask=build_decay_mask,
        )

    def build_decay_mask(params: Params) -> Params:
        return unflatten_params({path: is_decayed(path) for path in flatten_params(params)})

    def label_groups(params: Params) -> Params:
        return unflatten_params({path: get_parameter_group(path) for path in flatten_params(params)})

    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    adamw = optax.partition({name: create_adamw(getattr(config, name)) for name in GROUPS}, label_groups)
    decay = [optax.stateless(functools.partial(_decay_by_depth, config.layer_decay))] if config.layer_decay < 1 else []
    return optax.chain(clip, adamw, *decay)


def _decay_by_depth(factor: float, updates: Any, _params: Any) -> Params:
    """Multiply the `encoder` group's updates by `factor` for each block above them."""
    flat = flatten_params(updates)
    depths = {path: get_encoder_depth(path) for path in flat if get_parameter_group(path) == "encoder"}
    top = max(filter(None, depths.values()))
    return unflatten_params(
        flat | {path: flat[path] * factor ** (top - depth) for path, depth in depths.items() if depth is not None}
    )


def get_frozen_paths(spec: ModelSpec, trained_blocks: int | None) -> frozenset[str]:
    """The weights of everything under the last `trained_blocks` encoder blocks.

    With `spec.output_ids` the word embedding is so large that updating it would take longer than the rest of a step.
    """
    if trained_blocks is None:
        return frozenset([WORD_EMBEDDING] if spec.output_ids else [])
    first_trained = spec.bert.num_hidden_layers - trained_blocks
    return frozenset(path for path in flatten_params(get_parameter_shapes(spec)) if is_below_block(path, first_trained))
