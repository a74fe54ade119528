"""A pretrained encoder, by hub name or directory."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import safetensors.numpy
from flax.serialization import msgpack_restore

from graphdst_jax.config import EncoderConfig
from graphdst_jax.data.files import read_text
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.features.vocabulary import Vocabulary
from graphdst_jax.model.bert import Bert
from graphdst_jax.model.numerics import Numerics
from graphdst_jax.utils.trees import Params, Tensors
from graphdst_jax.weights.encoder_families import convert_to_bert, get_family, parse_encoder_config
from graphdst_jax.weights.hub import Repository
from graphdst_jax.weights.pretrained_tokenizer import load_tokenizer
from graphdst_jax.weights.torch_file import read_state_dict
from graphdst_jax.weights.torch_names import from_torch, to_torch, validate_params

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "flax_model.msgpack",
)


class Pretrained(NamedTuple):
    """An encoder's size, parameters and tokenizer, and its commit if it came from the hub."""

    size: EncoderConfig
    params: Params  # without "pooler" if the checkpoint has none
    vocabulary: Vocabulary
    revision: str | None = None


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def load_pretrained(name: str) -> Pretrained:
    """Load an encoder from a directory or as `NAME[@REVISION]`. Raises UserError if it is missing or unsupported."""
    with prefix_errors(f"encoder {name}", OSError, ValueError, safetensors.SafetensorError):
        repository = Repository(name)
        if (config_file := repository.find_file("config.json")) is None:
            raise UserError("it has no config.json")
        config = msgspec.convert(json.loads(read_text(config_file)), dict)
        size = parse_encoder_config(config)
        vocabulary = Vocabulary(load_tokenizer(repository, get_family(config).tokenizer_class))
        if (weights := repository.find_file(*_WEIGHT_FILES)) is None:
            raise UserError(f"it has none of {', '.join(_WEIGHT_FILES)}")
        params = _build_params(_read_tensors(weights, repository), config, size)
        pieces = vocabulary.tokenizer.get_vocab_size()
        if not size.vocab_size / 2 < pieces <= size.vocab_size:
            raise UserError(f"its vocabulary has {pieces} tokens, but its weights are for {size.vocab_size}")
    return Pretrained(size, params, vocabulary, repository.commit)


def _read_tensors(file: Path, repository: Repository) -> Tensors:
    """Under PyTorch's names."""
    with file.open("rb") as stream:
        if stream.read(23) == b"version https://git-lfs":
            raise UserError(f"{file.name} is a Git LFS pointer, not the weights; run git lfs pull")
    if file.suffix == ".json":
        tensors: Tensors = {}
        for name in sorted({*msgspec.json.decode(file.read_bytes(), type=_ShardIndex).weight_map.values()}):
            if not (re.fullmatch(r"[\w.-]+\.(safetensors|bin)", name) and (shard := repository.find_file(name))):
                raise UserError(f"{file.name} lists the shard {name}, which is not beside it")
            tensors |= _read_tensors(shard, repository)
        return tensors
    if file.suffix == ".msgpack":
        return to_torch(msgpack_restore(file.read_bytes()))
    return read_state_dict(file) if file.suffix == ".bin" else safetensors.numpy.load_file(file)


def _build_params(stored: Tensors, config: Mapping[str, Any], size: EncoderConfig) -> Params:
    ids = jnp.zeros((1, 1), jnp.int32)
    shapes = jax.eval_shape(lambda: Bert(size, Numerics()).init(jax.random.key(0), ids, ids, ids == 0))["params"]
    tensors = from_torch(convert_to_bert(stored, config), shapes)
    if not any(path.startswith("pooler") for path in tensors):
        del shapes["pooler"]
    return validate_params(tensors, shapes)
