"""Aligns predicted turns with the turns of a split."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from graphdst_jax.data import Corpus, Dialogue
from graphdst_jax.data.corpus import canonicalise_id
from graphdst_jax.data.normalise import normalise_text
from graphdst_jax.errors import UserError
from graphdst_jax.evaluation.prediction_formats import PredictedTurn
from graphdst_jax.schema import Normaliser, canonicalise_value


def restore_left_out_turns[T](kept: Sequence[T], left_out: dict[int, T]) -> list[T]:
    """The items of all a dialogue's original turns, given those of the kept turns and the others by index."""
    remaining = iter(kept)
    return [left_out[index] if index in left_out else next(remaining) for index in range(len(kept) + len(left_out))]


def align_turns(
    turns: Sequence[PredictedTurn], corpus: Corpus, split: str, skipped: Counter[str]
) -> list[list[PredictedTurn]]:
    """The prediction for each turn of each dialogue. Those for left-out dialogues and turns count in `skipped`."""
    dialogues, left_out = corpus.split(split), corpus.left_out_turns.get(split, {})
    if all(turn.dialogue_id is not None for turn in turns):
        by_id = _group_by_id(turns, {dialogue.id for dialogue in dialogues} | left_out.keys())
    else:
        by_id = _group_by_utterances(turns, dialogues, left_out, corpus.schema.normaliser)
    aligned = []
    for dialogue in dialogues:
        predicted, left_out_indices = by_id.pop(dialogue.id, []), left_out.get(dialogue.id, {})
        if len(predicted) == len(dialogue.turns) + len(left_out_indices):
            predicted = [turn for index, turn in enumerate(predicted) if index not in left_out_indices]
            skipped["turns that the corpus leaves out"] += len(left_out_indices)
        if len(predicted) != len(dialogue.turns):
            raise UserError(f"dialogue {dialogue.id} has {len(dialogue.turns)} turns, but {len(predicted)} predictions")
        _require_equal_utterances(dialogue, predicted, corpus.schema.normaliser)
        aligned.append(predicted)
    skipped["dialogues that the corpus leaves out"] += len(by_id)
    return aligned


def _group_by_id(turns: Sequence[PredictedTurn], known_ids: set[str]) -> dict[str, list[PredictedTurn]]:
    by_spelling, by_canonical_id = defaultdict(list), defaultdict(list)
    for turn in turns:
        by_spelling[str(turn.dialogue_id)].append(turn)
    for dialogue_id in known_ids:
        by_canonical_id[canonicalise_id(dialogue_id)].append(dialogue_id)
    by_id, surplus = {}, []
    for spelling, predicted in by_spelling.items():
        matches = [spelling] if spelling in known_ids else by_canonical_id[canonicalise_id(spelling)]
        if len(matches) != 1:
            surplus.append(spelling)
        elif matches[0] in by_id:
            raise UserError(f"dialogue {matches[0]} is predicted twice, once as {spelling}")
        else:
            by_id[matches[0]] = predicted
    if surplus:
        raise UserError(f"dialogue {min(surplus)} is not in the split ({len(surplus)} such dialogues)")
    return by_id


def _canonicalise_utterance(text: str, normaliser: Normaliser) -> str:
    """Equal for raw and normalised text. Twice, since the normaliser replaces only the first of a repeated word."""
    return re.sub(r"\W", "", canonicalise_value(normalise_text(normalise_text(text, normaliser), normaliser)))


def _require_equal_utterances(dialogue: Dialogue, predicted: Sequence[PredictedTurn], normaliser: Normaliser) -> None:
    for number, (turn, prediction) in enumerate(zip(dialogue.turns, predicted, strict=True), start=1):
        if prediction.utterance is not None and prediction.utterance != turn.user:
            actual, expected = (_canonicalise_utterance(text, normaliser) for text in (prediction.utterance, turn.user))
            if actual != expected:
                raise UserError(
                    f"turn {number} of dialogue {dialogue.id} is {turn.user[:80]!r}, "
                    f"but its prediction is for {prediction.utterance[:80]!r}"
                )


def _group_by_utterances(
    turns: Sequence[PredictedTurn],
    dialogues: Sequence[Dialogue],
    left_out: dict[str, dict[int, str]],
    normaliser: Normaliser,
) -> dict[str, list[PredictedTurn]]:
    """Cut a flat list into dialogues, in any order: each is the longest whose utterances come next."""
    kept_texts = {dialogue.id: [turn.user for turn in dialogue.turns] for dialogue in dialogues}
    sequences: dict[str, list[tuple[str, ...]]] = {}  # with and without the left-out turns
    ids_by_sequence: dict[tuple[str, ...], deque[str]] = defaultdict(deque)
    lengths: dict[str, set[int]] = defaultdict(set)  # by first utterance
    for dialogue_id in kept_texts | left_out:
        kept = kept_texts.get(dialogue_id, [])
        versions = [restore_left_out_turns(kept, left_out[dialogue_id])] if dialogue_id in left_out else []
        sequences[dialogue_id] = [
            tuple(_canonicalise_utterance(text, normaliser) for text in texts) for texts in (*versions, kept) if texts
        ]
        for sequence in sequences[dialogue_id]:
            ids_by_sequence[sequence].append(dialogue_id)
            lengths[sequence[0]].add(len(sequence))
    keys = tuple(_canonicalise_utterance(turn.utterance or "", normaliser) for turn in turns)
    by_id: dict[str, list[PredictedTurn]] = {}

    def find_next_dialogue(start: int) -> tuple[str, int]:
        for length in sorted(lengths[keys[start]], reverse=True):
            candidates = ids_by_sequence[keys[start : start + length]]
            while candidates and candidates[0] in by_id:
                candidates.popleft()
            if candidates:
                return candidates[0], length
        raise UserError(
            f"the utterances from prediction {start + 1} on, {(turns[start].utterance or '')[:80]!r}, "
            "are those of no remaining dialogue in the split"
        )

    # In corpus order, a short dialogue and its successor cannot be mistaken for a longer one.
    in_order = [(dialogue_id, sequences[dialogue_id][-1]) for dialogue_id in kept_texts]
    is_in_order = keys == tuple(key for _, sequence in in_order for key in sequence)
    start = 0
    while start < len(keys):
        if is_in_order:
            dialogue_id, length = in_order[len(by_id)][0], len(in_order[len(by_id)][1])
        else:
            dialogue_id, length = find_next_dialogue(start)
        by_id[dialogue_id] = list(turns[start : start + length])
        start += length
    return by_id
