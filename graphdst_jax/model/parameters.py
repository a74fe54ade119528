"""The parameter tree's paths: their optimiser groups, their roles and their initial values."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.trees import is_kernel

WORD_EMBEDDING = "bert/embeddings/word_embeddings/embedding"
SLOT_EMBEDDING = "slot_embeddings/embedding"
CUSTOM_LAYER_PREFIX = "own_layer"  # followed by the layer's index; stored models fix its spelling
MASKED_LANGUAGE_HEAD = "masked_language_head"  # in a run's checkpoints, but not in its model
GROUPS = ("encoder", "words", "heads", "decoder", "graph")
INITIAL_STANDARD_DEVIATION = 0.02
COEFFICIENT_STANDARD_DEVIATION = 0.5  # R-GCN's coefficients multiply its bases, which are small already


def get_word_embedding(params: Any) -> Any:
    """The array at WORD_EMBEDDING in a nested tree."""
    for name in WORD_EMBEDDING.split("/"):
        params = params[name]
    return params


def get_parameter_group(path: str) -> str:
    """The optimiser group of `path`, one of GROUPS."""
    if path == WORD_EMBEDDING:
        return "words"
    return {"bert": "encoder", "decoder": "decoder", "graph": "graph"}.get(path.split("/")[0], "heads")


def is_decayed(path: str) -> bool:
    """Whether weight decay applies: to all but biases and normalisation scales."""
    return not path.endswith(("bias", "scale"))


def is_encoder_kernel(path: str) -> bool:
    """Whether `path` is a matrix of BERT."""
    return get_parameter_group(path) == "encoder" and is_kernel(path)


def is_low_precision_operand(path: str) -> bool:
    """Whether products take this parameter in `Numerics.dtype`, so that inference can store it so."""
    is_recurrent_or_graph = re.match("graph/block_[0-9]+/gcn_|decoder/gru_", path) is not None
    return path == WORD_EMBEDDING or is_encoder_kernel(path) or (is_recurrent_or_graph and is_kernel(path))


def is_input_embedding(path: str) -> bool:
    """Whether `path` is one of the tables whose sum the encoder normalises."""
    return path == SLOT_EMBEDDING or (path.startswith("bert/embeddings/") and path.endswith("/embedding"))


def is_custom_layer(path: str) -> bool:
    """Whether `path` belongs to a user's graph layer."""
    return CUSTOM_LAYER_PREFIX in path


def is_graph_parameter(path: str) -> bool:
    """Whether a model without a graph lacks `path`."""
    return path.startswith(("graph/", "decoder/graph_gate/"))


def get_encoder_depth(path: str) -> int | None:
    """0 for the encoder's embeddings, 1 for its first block, and so on. None for any other parameter."""
    if block := re.match("bert/encoder/layer/([0-9]+)/", path):
        return int(block[1]) + 1
    return 0 if path.startswith(("bert/embeddings/", SLOT_EMBEDDING)) else None


def is_below_block(path: str, block_index: int) -> bool:
    """Whether `path` belongs to the embeddings, or to an encoder block before `block_index`."""
    depth = get_encoder_depth(path)
    return depth is not None and depth <= block_index


def shift_graph_block(path: str, shift: int) -> str:
    """`path`, with the index of its graph block, if it has one, increased by `shift`."""
    return re.sub(r"(?<=^graph/block_)[0-9]+", lambda index: str(int(index[0]) + shift), path)


def get_row_names(spec: ModelSpec, path: str) -> Sequence[object] | None:
    """What each row of the parameter stands for (each column, for a kernel). None if the schema does not affect it."""
    names: dict[str, Sequence[object]] = {
        "slot_embeddings": spec.schema.slots,
        "domain_embeddings": spec.schema.domains,
        "edge_embeddings": spec.edge_types,
        "relations": spec.edge_types,
        "coefficients": spec.edge_types,
        "operation_head": spec.operations,
        "domain_head": spec.turn_domains,
    }
    return None if is_custom_layer(path) else names.get(path.split("/")[-2])


def draw_parameter(path: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """An initial value from the distribution that `init` uses, drawn in NumPy, which compiles nothing."""
    if path.endswith(("bias", "scale")):
        return np.full(shape, path.endswith("scale"), np.float32)
    deviation = COEFFICIENT_STANDARD_DEVIATION if "/coefficients/" in path else INITIAL_STANDARD_DEVIATION
    # A stream for each path, so that variants of a model start with equal values where they have equal parameters.
    return deviation * np.random.default_rng([seed, *path.encode()]).standard_normal(shape, np.float32)
