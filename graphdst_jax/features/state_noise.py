"""Puts into the previous state the errors that a tracker makes: a missed, a wrong and a surplus value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from graphdst_jax.arrays import IGNORED
from graphdst_jax.config import StateNoise
from graphdst_jax.features.examples import NO_VALUE, Examples
from graphdst_jax.features.layout import get_text_spans
from graphdst_jax.spec import ModelSpec

StateRows = Int[np.ndarray, "*turn slot"]


class StateNoiser:
    """Draws noisy previous states.

    Args:
        noise: The probabilities.
        spec: For the domains of slots and turns.
        pools: For each slot, the rows of its training values.
        pieces: The token ids of each row.
    """

    def __init__(
        self, noise: StateNoise, spec: ModelSpec, pools: Sequence[Int[np.ndarray, "_"]], pieces: Sequence[list[int]]
    ) -> None:
        self._noise, self._pools = noise, pools
        self._slot_domains = [slot.domain for slot in spec.schema.slots]
        self._turn_domains = spec.turn_domains
        self._lengths: dict[int, set[int]] = defaultdict(set)  # of the values that start with a token
        self._holders: dict[tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)  # a value's (slot, row) pairs
        for slot, pool in enumerate(pools):
            for row in pool.tolist():
                if ids := pieces[row]:
                    self._lengths[ids[0]].add(len(ids))
                    self._holders[tuple(ids)].append((slot, row))

    def draw_states(self, examples: Examples, after: StateRows, rng: np.random.Generator) -> StateRows:
        """The noisy previous state of each turn. `after` holds the gold states that the turns lead to."""
        before, noise = examples.state_rows.copy(), self._noise
        draws = np.where(examples.recent, rng.random(before.shape), 1)
        before[draws < noise.drop] = NO_VALUE
        for turn, slot in np.argwhere((draws >= noise.drop) & (draws < noise.drop + noise.replace)).tolist():
            if len(others := self._pools[slot][self._pools[slot] != before[turn, slot]]):
                before[turn, slot] = rng.choice(others)

        # An older value is no longer in the input, so overwriting it would ask the decoder to guess.
        is_repairable = (after == NO_VALUE) | (after != examples.state_rows) | examples.recent
        span = get_text_spans(examples.turns)[0]
        for turn in np.flatnonzero(rng.random(len(before)) < noise.surplus).tolist():
            text = examples.turns.input_ids[turn, span.starts[turn] : span.ends[turn]].tolist()
            domain = None if examples.domains[turn] == IGNORED else self._turn_domains[examples.domains[turn]]
            candidates = [
                (slot, row)
                for slot, row in sorted(set(self._iterate_mentions(text)))
                if domain in (None, self._slot_domains[slot])
                and is_repairable[turn, slot]
                and row != examples.state_rows[turn, slot]
            ]
            if candidates:
                slot, row = candidates[rng.integers(len(candidates))]
                before[turn, slot] = row
        return before

    def _iterate_mentions(self, text: list[int]) -> Iterator[tuple[int, int]]:
        for start, first in enumerate(text):
            for length in self._lengths.get(first, ()):
                yield from self._holders.get(tuple(text[start : start + length]), ())
