"""Typed settings and their loader."""

from graphdst_jax.config.loader import (
    CONFIG_DIRECTORY,
    build_config,
    load_config,
    parse_overrides,
    read_yaml,
    unflatten_config,
)
from graphdst_jax.config.sections import (
    Config,
    EncoderConfig,
    GraphConfig,
    LossWeights,
    ModelConfig,
    OptimiserConfig,
    ParameterGroup,
    Precision,
    StateNoise,
    TrainConfig,
)

__all__ = [
    "CONFIG_DIRECTORY",
    "Config",
    "EncoderConfig",
    "GraphConfig",
    "LossWeights",
    "ModelConfig",
    "OptimiserConfig",
    "ParameterGroup",
    "Precision",
    "StateNoise",
    "TrainConfig",
    "build_config",
    "load_config",
    "parse_overrides",
    "read_yaml",
    "unflatten_config",
]
