"""Searches beyond the greedy value: for the best allowed value, and for the n best."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jaxtyping import Int

from graphdst_jax.arrays import MAX_RANK
from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.features.layout import TokenisedTurns
from graphdst_jax.features.value_alignment import align_value
from graphdst_jax.features.vocabulary import TokenisedText
from graphdst_jax.inference.engine import SEARCH_WIDTH, Engine
from graphdst_jax.schema import Constraint, canonicalise_value
from graphdst_jax.slots import Slot

MIN_UNMENTIONED_PROBABILITY = 0.01  # of an allowed value that the input does not hold; below it, the result is none
_GREEDY = -1

DecodeValue = Callable[[list[int], list[int]], str | None]  # from token ids and their sources


class ValueSearch:
    """Ranks values for one slot of one turn."""

    def __init__(self, engine: Engine, featuriser: Featuriser) -> None:
        self._engine, self._featuriser, self._spec = engine, featuriser, featuriser.spec
        # The greedy value, then those that leave it at one step and continue greedily.
        self._deviations = np.full((SEARCH_WIDTH, self._spec.decoding_steps), _GREEDY)
        for row in range(1, SEARCH_WIDTH):
            step, rank = divmod(row - 1, MAX_RANK - 1)
            self._deviations[row, min(step, self._spec.decoding_steps - 1)] = -2 - rank

    def rank_values(
        self, turn: TokenisedTurns, slot: Slot, sources: Sequence[TokenisedText], decode_value: DecodeValue
    ) -> list[tuple[str, float]]:
        """The allowed values, best first, each with the probability of updating the slot to it."""
        schema = self._spec.schema
        best: dict[str, tuple[str, float]] = {}
        decoded = self._decode_choices(turn, slot, self._deviations)
        found = [(decode_value(ids, copied_from), probability) for ids, copied_from, probability in decoded]
        if constraint := schema.slot_constraints.get(slot):
            found += self._score_values(turn, slot, _list_allowed_values(constraint, sources), sources)
        visible = canonicalise_value(";".join(source.text for source in sources))
        for value, probability in sorted(found, key=lambda pair: -pair[1]):
            if allowed := value and schema.find_allowed_value(slot, value):
                key = canonicalise_value(allowed)
                if not constraint or key in visible or probability >= MIN_UNMENTIONED_PROBABILITY:
                    best.setdefault(key, (allowed, probability))
        return list(best.values())

    def _score_values(
        self, turn: TokenisedTurns, slot: Slot, values: Sequence[str], sources: Sequence[TokenisedText]
    ) -> list[tuple[str | None, float]]:
        vocabulary, steps = self._featuriser.vocabulary, self._spec.decoding_steps
        choices = np.full((len(values), steps), self._spec.eos_id)
        for row, value in enumerate(values):
            ids = (
                align_value(value, sources, vocabulary, ignore_case=True) or self._featuriser.tokenise_value(value).ids
            )
            choices[row, : len(ids)] = ids[:steps]
        scored = self._decode_choices(turn, slot, choices)
        return [(value, probability) for value, (_, _, probability) in zip(values, scored, strict=True)]

    def _decode_choices(
        self, turn: TokenisedTurns, slot: Slot, choices: Int[np.ndarray, "candidate step"]
    ) -> list[tuple[list[int], list[int], float]]:
        """Each row's token ids, their sources and their joint probability."""
        results: list[tuple[list[int], list[int], float]] = []
        for start in range(0, len(choices), SEARCH_WIDTH):
            ids, probabilities, copied_from = self._engine.search_values(
                turn, self._spec.schema.slot_index[slot], choices[start : start + SEARCH_WIDTH]
            )
            is_eos = ids == self._spec.eos_id
            joint = probabilities.astype(float).prod(axis=1, where=is_eos.cumsum(axis=1) == is_eos)
            results += zip(ids.tolist(), copied_from.tolist(), joint.tolist(), strict=True)
        return results


def _list_allowed_values(constraint: Constraint, sources: Iterable[TokenisedText]) -> list[str]:
    """The listed values, and the spans of the input that match the pattern."""
    spans: Iterable[str] = ()
    if constraint.pattern:
        pattern = re.sub(r"^\^|(?<!\\)\$$", "", constraint.pattern)
        spans = (match[0].strip() for source in sources for match in re.finditer(pattern, source.text))
    return list(dict.fromkeys([*constraint.values, *filter(None, spans)]))
