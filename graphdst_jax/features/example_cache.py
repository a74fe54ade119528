"""Examples cached on disk, keyed by the dialogues and every setting that affects them."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from graphdst_jax.data.corpus import Dialogue
from graphdst_jax.features.examples import (
    Examples,
    build_examples,
)
from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.features.layout import TokenisedTurns
from graphdst_jax.utils.cache import load_or_build_entry
from graphdst_jax.utils.storage import compute_digest


def load_or_build_examples(dialogues: Sequence[Dialogue], featuriser: Featuriser) -> Examples:
    """`build_examples`, through the cache."""
    spec = featuriser.spec
    if spec.options.graph.custom_builder:  # no key could tell when its code or its own data changes
        return build_examples(dialogues, featuriser)

    def serialise_examples() -> bytes:
        columns = build_examples(dialogues, featuriser)._asdict()
        columns |= columns.pop("turns")._asdict()
        columns["value_texts"] = np.frombuffer(msgspec.json.encode(columns["value_texts"]), np.uint8)
        del columns["masked_labels"]
        return safetensors.numpy.save({name: np.ascontiguousarray(column) for name, column in columns.items()})

    layout = (spec.schema, spec.options.layout, spec.options.max_length, spec.operations, spec.turn_domains)
    edge_types = spec.topology.depends_on_values and spec.edge_types
    key = compute_digest(dialogues, layout, edge_types, spec.max_value_length, featuriser.vocabulary.tokenizer.to_str())
    columns: dict[str, Any] = safetensors.numpy.load(load_or_build_entry("features", key, serialise_examples))
    columns["value_texts"] = tuple(msgspec.json.decode(columns["value_texts"].tobytes()))
    return Examples(TokenisedTurns(*(columns.pop(name) for name in TokenisedTurns._fields)), **columns)
