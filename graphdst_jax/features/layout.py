"""The token layout, `[CLS] previous turn [SEP] current turn [SEP] state`: its order, truncation and spans."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from graphdst_jax.arrays import IGNORED
from graphdst_jax.errors import UserError
from graphdst_jax.features.vocabulary import Vocabulary
from graphdst_jax.spec import ModelSpec
from graphdst_jax.topology import ValueEdges

MIN_TEXT_TOKENS = 8
_MAX_PROTOCOL_TURN_TOKENS = 160  # the MultiWOZ protocol keeps two utterances of up to 50 words
_FRAME_TOKENS = 3  # [CLS] and two [SEP]
Values = dict[int, list[int]]  # the word pieces of a state, by slot index


class Row(NamedTuple):
    """One turn's input. The state's entries end it, in the schema's order."""

    ids: list[int]
    previous_length: int
    entry_lengths: list[int]
    is_truncated: bool


class TokenisedTurns(NamedTuple):
    """Rows of token ids, padded with zeros, and the positions within them."""

    input_ids: Int[np.ndarray, "turn token"]
    lengths: Int[np.ndarray, "turn"]
    previous_lengths: Int[np.ndarray, "turn"]  # the tokens kept of the previous turn
    slot_positions: Int[np.ndarray, "turn slot"]
    filled: Bool[np.ndarray, "turn slot"]  # has a value other than dontcare
    truncated: Bool[np.ndarray, "turn"]
    value_edges: ValueEdges

    def take(self, rows: Int[np.ndarray, "row"]) -> "TokenisedTurns":
        """A copy of the turns at `rows`."""
        return TokenisedTurns(*(column[rows] for column in self))


class Spans(NamedTuple):
    """Half-open ranges of token positions."""

    starts: Int[np.ndarray, "*turn"]
    ends: Int[np.ndarray, "*turn"]


class TokenLayout:
    """Builds rows in the spelled or the compact layout, as `spec` selects."""

    def __init__(self, spec: ModelSpec, vocabulary: Vocabulary) -> None:
        self.spec = spec
        self.vocabulary = vocabulary
        spelled = spec.options.layout == "spelled"
        self._slot_prefixes = [
            [vocabulary.slot, *(vocabulary.get_ids(f"{slot.domain} {slot.name} -") if spelled else [])]
            for slot in spec.schema.slots
        ]
        self._empty_slot_tokens = [[*(prefix if spelled else []), vocabulary.null] for prefix in self._slot_prefixes]
        self._empty_state = [*itertools.chain.from_iterable(self._empty_slot_tokens)]
        self._empty_lengths = [*map(len, self._empty_slot_tokens)]
        self._empty_starts = [0, *itertools.accumulate(self._empty_lengths)]
        self._max_state_length = spec.options.max_length - _FRAME_TOKENS - MIN_TEXT_TOKENS
        # The published figures come from SOM-DST's rule, under which a long state displaces the start of the turn.
        self._follows_somdst = spelled and spec.schema.normaliser != "none"
        self._free_length = spec.options.max_length - _FRAME_TOKENS - len(self._empty_state)

    @property
    def max_turn_length(self) -> int:
        """The most tokens that the current turn may have."""
        return max(self._free_length, _MAX_PROTOCOL_TURN_TOKENS * self._follows_somdst)

    def validate_turn_length(self, length: int) -> None:
        """Raise UserError unless a current turn of `length` tokens is accepted."""
        if length > self.max_turn_length:
            raise UserError(
                f"the system's and the user's text have {length:,} tokens, but with "
                f"model.max_length={self.spec.options.max_length} a turn can have {self.max_turn_length}; "
                "split it into several turns"
            )

    def validate_state_length(self, values: Values) -> None:
        """Raise UserError if the state leaves fewer than MIN_TEXT_TOKENS for the text."""
        if (length := len(self._build_state(values)[0])) > self._max_state_length:
            options = self.spec.options
            raise UserError(
                f"the {'' if values else 'empty '}state of {len(self._slot_prefixes)} slots takes {length} tokens in "
                f"the {options.layout} layout, but model.max_length={options.max_length} allows "
                f"{self._max_state_length}; raise it, or use fewer slots"
                + (", or use model.layout=compact" if options.layout == "spelled" else "")
            )

    def build_row(self, previous: Sequence[int], current: Sequence[int], values: Values) -> Row:
        """Lay out one turn, truncated to `max_length`: first the previous turn, then the longest values."""
        state, entry_lengths = self._build_state(values)
        max_state_length = self._max_state_length
        if not self._follows_somdst and MIN_TEXT_TOKENS < len(current) <= self._free_length:
            max_state_length -= len(current) - MIN_TEXT_TOKENS
        if is_truncated := len(state) > max_state_length:
            state, entry_lengths = self._build_state(self._truncate_values(values, max_state_length))
        budget = self.spec.options.max_length - _FRAME_TOKENS - len(state)
        if len(previous) + len(current) > budget:
            current, is_truncated = _truncate_left(current, budget), True
            previous = _truncate_left(previous, budget - len(current))
        ids = [self.vocabulary.cls, *previous, self.vocabulary.sep, *current, self.vocabulary.sep, *state]
        return Row(ids, len(previous), entry_lengths, is_truncated)

    def _build_state(self, values: Values) -> tuple[list[int], list[int]]:
        """The state's tokens, and the length of each slot's entry."""
        tokens, lengths, starts = self._empty_state.copy(), self._empty_lengths.copy(), self._empty_starts
        for slot in sorted(values, reverse=True):  # from the end, so that earlier entries keep their positions
            tokens[starts[slot] : starts[slot + 1]] = entry = self._slot_prefixes[slot] + values[slot]
            lengths[slot] = len(entry)
        return tokens, lengths

    def _truncate_values(self, values: Values, max_length: int) -> Values:
        """Shorten the longest values until the state fits the input. The tracked state keeps them whole."""

        def truncate_all(limit: int) -> Values:
            return {slot: ids[:limit] for slot, ids in values.items()}

        limits = range(max_length + 1)
        return truncate_all(
            bisect.bisect(limits, max_length, key=lambda n: len(self._build_state(truncate_all(n))[0])) - 1
        )


def create_empty_turns(turn_count: int, length: int, slot_count: int) -> TokenisedTurns:
    """Zeroed arrays for `turn_count` turns."""
    return TokenisedTurns(
        input_ids=np.zeros((turn_count, length), np.int32),
        lengths=np.zeros(turn_count, np.int32),
        previous_lengths=np.zeros(turn_count, np.int32),
        slot_positions=np.zeros((turn_count, slot_count), np.int32),
        filled=np.zeros((turn_count, slot_count), bool),
        truncated=np.zeros(turn_count, bool),
        value_edges=np.zeros((turn_count, 0, 3), np.int32),
    )


def write_rows(turns: TokenisedTurns, indices: Int[np.ndarray, "row"], rows: Sequence[Row]) -> None:
    """Write `rows` at `indices` of all the arrays but `filled` and `value_edges`."""
    if not rows:
        return
    ids, previous_lengths, entry_lengths, truncated = zip(*rows, strict=True)
    lengths, entries = np.array([len(row) for row in ids]), np.array(entry_lengths)
    padded = np.zeros((len(rows), turns.input_ids.shape[1]), np.int32)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = np.fromiter(
        itertools.chain.from_iterable(ids), np.int32, lengths.sum()
    )
    turns.input_ids[indices], turns.lengths[indices] = padded, lengths
    turns.previous_lengths[indices], turns.truncated[indices] = previous_lengths, truncated
    turns.slot_positions[indices] = lengths[:, None] - entries[:, ::-1].cumsum(axis=1)[:, ::-1]


def _truncate_left(ids: Sequence[int], count: int) -> Sequence[int]:
    return ids[max(0, len(ids) - count) :]


def get_token_slots(turns: TokenisedTurns) -> Int[np.ndarray, "turn token"]:
    """The slot whose entry each token belongs to; IGNORED for text and padding."""
    token = np.arange(turns.input_ids.shape[1])
    slots = np.full(turns.input_ids.shape, IGNORED, np.int32)
    np.put_along_axis(slots, turns.slot_positions, np.arange(turns.slot_positions.shape[1])[None], axis=1)
    entry_starts = np.maximum.accumulate(np.where(slots != IGNORED, token, 0), axis=1)
    return np.where(get_token_mask(turns), np.take_along_axis(slots, entry_starts, axis=1), IGNORED)


def get_text_spans(turns: TokenisedTurns) -> tuple[Spans, Spans]:
    """The previous and the current turn's text, without markers."""
    previous = Spans(np.ones_like(turns.lengths), turns.previous_lengths + 1)
    return previous, Spans(previous.ends + 1, turns.slot_positions.min(axis=1) - 1)


def get_text_mask(turns: TokenisedTurns) -> Bool[np.ndarray, "turn token"]:
    """True for the tokens of either text."""
    token = np.arange(turns.input_ids.shape[1])
    previous, current = (
        (token >= span.starts[:, None]) & (token < span.ends[:, None]) for span in get_text_spans(turns)
    )
    return previous | current


def get_token_mask(turns: TokenisedTurns) -> Bool[np.ndarray, "turn token"]:
    """False for padding."""
    return np.arange(turns.input_ids.shape[1]) < turns.lengths[:, None]


def get_token_type_ids(turns: TokenisedTurns) -> Int[np.ndarray, "turn token"]:
    """1 from the current turn's text to the end of the state, and 0 elsewhere."""
    is_second = np.arange(turns.input_ids.shape[1]) >= get_text_spans(turns)[1].starts[:, None]
    return (is_second & get_token_mask(turns)).astype(np.int32)


def get_entry_ends(turns: TokenisedTurns) -> Int[np.ndarray, "turn slot"]:
    """The position after each slot's value, for slots in any order."""
    order = turns.slot_positions.argsort(axis=1)
    boundaries = np.column_stack([np.take_along_axis(turns.slot_positions, order, axis=1), turns.lengths])
    return np.take_along_axis(boundaries[:, 1:], order.argsort(axis=1), axis=1)


def count_min_state_tokens(spec: ModelSpec) -> int:
    """A lower bound on the length of any row, whatever the vocabulary."""
    return len(spec.schema.slots) * (5 if spec.options.layout == "spelled" else 1)  # [SLOT] domain name - [NULL]
