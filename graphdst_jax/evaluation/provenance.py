"""What metrics.json records of how it was produced."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from graphdst_jax import __version__
from graphdst_jax.data import multiwoz_protocol
from graphdst_jax.data.corpus import Corpus, Dialogue
from graphdst_jax.schema import Schema
from graphdst_jax.state import State
from graphdst_jax.utils.storage import compute_digest


class ModelIdentity(msgspec.Struct, frozen=True):
    """The `model` key."""

    name: str | None = None
    digest: str | None = None
    config: Any = None


class ScoringRule(msgspec.Struct, frozen=True):
    """The `scoring` key: the parts of a schema that decide whether a predicted value is correct."""

    exact_match: bool
    empty_values: frozenset[str]

    def __str__(self) -> str:
        return f"exact_match={str(self.exact_match).lower()}, empty_values={sorted(self.empty_values)}"


class Provenance(msgspec.Struct, frozen=True):
    """A field is None if it is not recorded: `score` knows no model, and format 1 has no digests."""

    model: ModelIdentity = ModelIdentity()
    precision: str | None = None
    layout: str | None = None
    oracles: frozenset[str] | None = None
    data: str | None = None
    data_digest: str | None = None
    split: str | None = None
    scoring: ScoringRule | None = None
    version: str | None = None

    @property
    def data_name(self) -> str:
        """The last part of `data`. Reports are shared, so they show no path."""
        return Path(self.data or "corpus").absolute().name


def get_predicted_empty_values(schema: Schema) -> tuple[str, ...]:
    """The predicted values that count as empty. A MultiWOZ corpus that was converted to format 1 declares none."""
    return (multiwoz_protocol.SCHEMA if multiwoz_protocol.has_protocol_slots(schema) else schema).empty_values


def describe_scoring_rule(schema: Schema) -> dict[str, Any]:
    """The JSON form of `schema`'s ScoringRule."""
    return {"exact_match": schema.exact_match, "empty_values": sorted(get_predicted_empty_values(schema))}


def describe_data(corpus: Corpus, split: str) -> dict[str, Any]:
    """The keys that `eval` and `score` share, and that are known before any prediction."""
    digests = [
        compute_digest(dialogue.id, [(turn.system, turn.user, sorted(turn.labels.items())) for turn in dialogue.turns])
        for dialogue in corpus.split(split)
    ]
    return {
        "split": split,
        "data_digest": compute_digest(sorted(digests)),
        "scoring": describe_scoring_rule(corpus.schema),
        "version": __version__,
    }


def compute_predictions_digest(dialogues: Sequence[Dialogue], states: Sequence[Sequence[State]]) -> str:
    """The digest of the predicted states, whatever the order of dialogues and slots."""
    digests = [
        compute_digest(dialogue.id, [sorted(state.items()) for state in own_states])
        for dialogue, own_states in zip(dialogues, states, strict=True)
    ]
    return compute_digest(sorted(digests))
