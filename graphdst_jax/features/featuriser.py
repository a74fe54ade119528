"""Converts the texts and the previous state of turns to token arrays."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphdst_jax.features.layout import (
    TokenisedTurns,
    TokenLayout,
    Values,
    create_empty_turns,
    write_rows,
)
from graphdst_jax.features.vocabulary import TokenisedText, Vocabulary
from graphdst_jax.spec import ModelSpec
from graphdst_jax.state import State
from graphdst_jax.topology import get_graph_slots

_MAX_CACHED_CHARACTERS = 100


class TurnContext(NamedTuple):
    """What the model knows at a turn. The texts are word-piece ids."""

    previous: Sequence[int]
    current: Sequence[int]
    state: State


class Featuriser:
    """Converts turn contexts to token arrays. Raises UserError if even the empty state exceeds `max_length`."""

    def __init__(self, spec: ModelSpec, vocabulary: Vocabulary) -> None:
        self.spec = spec
        self.vocabulary = vocabulary
        self.topology = spec.topology
        self.layout = TokenLayout(spec, vocabulary)
        self._tokenise_cached = functools.lru_cache(maxsize=2**14)(vocabulary.tokenise_value)
        self.validate_state_length({})

    def tokenise_value(self, value: str) -> TokenisedText:
        """`Vocabulary.tokenise_value`, through a cache that a client's long values cannot fill."""
        return (self._tokenise_cached if len(value) <= _MAX_CACHED_CHARACTERS else self.vocabulary.tokenise_value)(
            value
        )

    def validate_state_length(self, state: State) -> None:
        """Raise UserError if `state` would be truncated, which training does not allow."""
        self.layout.validate_state_length(self._tokenise_state(state))

    def __call__(self, contexts: Sequence[TurnContext]) -> TokenisedTurns:
        """One row for each context, padded with zeros to the longest."""
        rows = [
            self.layout.build_row(previous, current, self._tokenise_state(state))
            for previous, current, state in contexts
        ]
        slot_index = self.spec.schema.slot_index
        turns = create_empty_turns(len(rows), max((len(row.ids) for row in rows), default=0), len(slot_index))
        write_rows(turns, np.arange(len(rows)), rows)
        filled = ((row, slot) for row, context in enumerate(contexts) for slot in get_graph_slots(context.state))
        turns.filled.flat[[row * len(slot_index) + slot_index[slot] for row, slot in filled]] = True
        return turns._replace(value_edges=self.topology.list_value_edges([context.state for context in contexts]))

    def _tokenise_state(self, state: State) -> Values:
        slot_index = self.spec.schema.slot_index
        return {slot_index[slot]: self.tokenise_value(value).ids for slot, value in state.items()}
