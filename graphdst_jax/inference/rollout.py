"""Whole dialogues, turn by turn, each turn read with the state that the model itself predicted."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence

from tqdm import tqdm

from graphdst_jax.data.corpus import Dialogue, Turn, iterate_gold_transitions
from graphdst_jax.features.validation import validate_dialogues
from graphdst_jax.features.vocabulary import TokenisedText
from graphdst_jax.history import format_turn, select_context
from graphdst_jax.inference.predictor import Predictor, TurnRequest
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.state import Change, Oracle, State, TrackedTurn, apply_changes, compute_changes, track_confidence
from graphdst_jax.utils.garbage_collection import disable_garbage_collection

_MAX_GROUP_SIZE = 2048  # dialogues; it bounds the memory for features, however large the corpus
_GROUPS_IN_FLIGHT = 2  # the device runs one group's turn while the host processes the other's


def roll_out(
    predictor: Predictor,
    dialogues: Sequence[Dialogue],
    oracles: Collection[Oracle] = (),
    progress: bool = False,
    return_graph_view: bool = False,
    schema: Schema | None = None,
    validate: bool = True,
) -> list[list[TrackedTurn]]:
    """Track `dialogues`, whose text must be normalised for the model already.

    `return_graph_view` fills each turn's `graph`. The oracles compare values by `schema`, by default the model's own.
    With `validate`, text that the model would read only in part raises UserError.
    """
    if validate:
        validate_dialogues(dialogues, predictor.featuriser)
    spec, scoring_schema = predictor.spec, schema or predictor.spec.schema
    tracked: list[list[TrackedTurn]] = [[] for _ in dialogues]

    def build_states(index: int) -> Iterator[State]:
        if "state" in oracles:
            yield from (
                state for state, _ in iterate_gold_transitions(dialogues[index], scoring_schema, spec.operations)
            )
        else:
            yield {}
            while True:
                yield tracked[index][-1].state

    def track_group(indices: range) -> Iterator[int]:
        """Yield the number of turns submitted, at each point where the host would wait for the device."""
        states = {index: build_states(index) for index in indices}
        texts: dict[int, list[TokenisedText]] = {index: [] for index in indices}
        empty_text = predictor.vocabulary.tokenise_text("")
        for number in range(max(len(dialogues[index].turns) for index in indices)):
            turns = {index: dialogues[index].turns[number] for index in texts if number < len(dialogues[index].turns)}
            tokenised = predictor.vocabulary.tokenise_texts([format_turn(t.system, t.user) for t in turns.values()])
            texts = {index: [*texts[index][-1:], text] for index, text in zip(turns, tokenised, strict=True)}
            requests = []
            for index, turn in turns.items():
                state, forced = next(states[index]), None
                if "operation" in oracles:
                    forced = compute_changes(state, turn.labels, scoring_schema, spec.operations)
                requests.append(
                    TurnRequest(*select_context(texts[index], len(texts[index]) - 1, empty_text), state, forced)
                )
            wait_for_predictions = predictor.submit_requests(requests, return_graph_view)
            yield len(requests)
            for index, request, (changes, graph, truncated, _) in zip(
                turns, requests, wait_for_predictions(), strict=True
            ):
                if "value" in oracles:
                    changes = _substitute_gold_values(changes, turns[index], "delete" in spec.operations)
                known = tracked[index][-1].confidence if number and "state" not in oracles else None
                state, confidence = (
                    apply_changes(request.state, changes),
                    track_confidence(known or {}, request.state, changes),
                )
                tracked[index].append(TrackedTurn(request.state, changes, state, graph, confidence, truncated))

    group_count = min(len(dialogues), max(_GROUPS_IN_FLIGHT, math.ceil(len(dialogues) / _MAX_GROUP_SIZE)))
    groups = deque(track_group(range(first, len(dialogues), group_count)) for first in range(group_count))
    total = sum(len(dialogue.turns) for dialogue in dialogues)
    bar = tqdm(total=total, unit="turn", desc="tracking", leave=False, disable=None if progress else True)
    with bar, disable_garbage_collection():
        while groups:
            group = groups.popleft()
            if turn_count := next(group, 0):
                bar.update(turn_count)
                groups.insert(_GROUPS_IN_FLIGHT - 1, group)
    return tracked


def _substitute_gold_values(changes: dict[Slot, Change], turn: Turn, has_delete: bool) -> dict[Slot, Change]:
    """A wrongly updated slot has no gold value and keeps the decoder's, unless updating is how the model deletes."""
    return changes | {
        slot: Change("update", turn.labels.get(slot, (None,))[0], change.confidence)
        for slot, change in changes.items()
        if change.operation == "update" and (slot in turn.labels or not has_delete)
    }
