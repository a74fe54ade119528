"""How each family of encoders maps onto BERT's config and parameter tree. All then compute with one module."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from graphdst_jax.config import EncoderConfig
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.utils.trees import Tensors

_POSITIONS, _TYPES = "embeddings.position_embeddings.weight", "embeddings.token_type_embeddings.weight"
# The only values under which a checkpoint means what our BERT computes.
_FIXED_SETTINGS = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}


class EncoderFamily(NamedTuple):
    """What differs from BERT."""

    tokenizer_class: str  # of transformers, for a checkpoint without tokenizer.json
    config_keys: Mapping[str, str] = {}  # its key for each of ours
    tensor_renamings: tuple[tuple[str, str], ...] = ()
    counts_positions_from_padding: bool = False  # position 0 is the row after `pad_token_id`
    has_token_types: bool = True


FAMILIES = {
    "bert": EncoderFamily("BertTokenizer"),
    "distilbert": EncoderFamily(
        "BertTokenizer",
        config_keys={
            "hidden_size": "dim",
            "num_hidden_layers": "n_layers",
            "num_attention_heads": "n_heads",
            "intermediate_size": "hidden_dim",
            "hidden_act": "activation",
        },
        tensor_renamings=(
            ("^transformer", "encoder"),
            ("q_lin", "self.query"),
            ("k_lin", "self.key"),
            ("v_lin", "self.value"),
            ("out_lin", "output.dense"),
            ("sa_layer_norm", "attention.output.LayerNorm"),
            ("ffn.lin1", "intermediate.dense"),
            ("ffn.lin2", "output.dense"),
            ("output_layer_norm", "output.LayerNorm"),
        ),
        has_token_types=False,
    ),
    "roberta": EncoderFamily("RobertaTokenizer", counts_positions_from_padding=True),
    "xlm-roberta": EncoderFamily("XLMRobertaTokenizer", counts_positions_from_padding=True),
}


def get_family(config: Mapping[str, Any]) -> EncoderFamily:
    """The family of the contents of a config.json."""
    if (name := config.get("model_type", "bert")) not in FAMILIES:
        raise UserError(f"its config has model_type={name}, but only {', '.join(FAMILIES)} are supported")
    return FAMILIES[name]


def parse_encoder_config(config: Mapping[str, Any]) -> EncoderConfig:
    """From the contents of a config.json of any family."""
    family = get_family(config)
    renamed = {ours: config[theirs] for ours, theirs in family.config_keys.items() if theirs in config}
    settings = {**config, **renamed} | ({} if family.has_token_types else {"type_vocab_size": 1})
    for key, supported in _FIXED_SETTINGS.items():
        if settings.get(key, supported) != supported:
            raise UserError(f"its config has {key}={settings[key]}, but only {supported} is supported")
    if missing := [key for key in EncoderConfig.__struct_fields__ if key not in settings and key != "layer_norm_eps"]:
        raise UserError(f"its config lacks {', '.join(family.config_keys.get(key, key) for key in missing)}")
    with prefix_errors("its config", msgspec.ValidationError, TypeError):
        settings["type_vocab_size"] = max(settings["type_vocab_size"], 2)
        settings["max_position_embeddings"] -= _get_position_offset(config)
        return msgspec.convert(
            {k: settings[k] for k in EncoderConfig.__struct_fields__ if k in settings}, EncoderConfig
        )


def rename_legacy_tensors(tensors: Tensors) -> Tensors:
    """Rename LayerNorm's `gamma` and `beta` to `weight` and `bias`."""
    return {re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name)): array for name, array in tensors.items()}


def convert_to_bert(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """A checkpoint's PyTorch tensors as those of a BertModel that computes the same.

    The model tells the two turns apart by token type, so a family with fewer than two types gets two equal rows.
    """
    family = get_family(config)
    for pattern, replacement in ((r"^(bert|distilbert|roberta)\.", ""), *family.tensor_renamings):
        tensors = {re.sub(pattern, replacement, name): array for name, array in tensors.items()}
    tensors = rename_legacy_tensors(tensors)
    if _POSITIONS in tensors:
        tensors[_POSITIONS] = tensors[_POSITIONS][_get_position_offset(config) :]
        if not family.has_token_types:
            tensors[_TYPES] = np.zeros_like(tensors[_POSITIONS][:1])
    if len(tensors.get(_TYPES, ())) == 1:
        tensors[_TYPES] = tensors[_TYPES].repeat(2, axis=0)
    return tensors


def _get_position_offset(config: Mapping[str, Any]) -> int:
    return config.get("pad_token_id", 1) + 1 if get_family(config).counts_positions_from_padding else 0
