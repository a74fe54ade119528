"""Predictions in the layouts that other tools score."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphdst_jax.data import Corpus, multiwoz_protocol
from graphdst_jax.data.corpus import canonicalise_id
from graphdst_jax.errors import UserError
from graphdst_jax.evaluation.turn_alignment import restore_left_out_turns
from graphdst_jax.schema import DONTCARE, canonicalise_value
from graphdst_jax.slots import CONVLAB_NAMES, Slot, canonicalise_name
from graphdst_jax.state import State, nest_state


def build_mwzeval_predictions(corpus: Corpus, split: str, states: Sequence[Sequence[State]]) -> dict[str, Any]:
    """MultiWOZ_Evaluation's input. It pairs turns by position, so a left-out turn repeats the state before it."""
    exported: dict[str, Any] = {}
    for dialogue, kept_states in zip(corpus.split(split), states, strict=True):
        if (key := canonicalise_id(dialogue.id)) in exported:
            raise UserError(f"two dialogues have the id {key} once case and .json are removed, as mwzeval requires")
        left_out: dict[int, State | None] = dict.fromkeys(corpus.left_out_turns.get(split, {}).get(dialogue.id, {}))
        exported[key], nested = [], {}
        for state in restore_left_out_turns(kept_states, left_out):
            if state is not None:
                nested = nest_state({
                    Slot(slot.domain, canonicalise_name(slot.name)): value
                    for slot, value in state.items()
                    if canonicalise_value(value) != DONTCARE
                })  # fmt: skip
            exported[key].append({"response": "", "state": nested})
    return exported


def build_convlab_predictions(corpus: Corpus, split: str, states: Sequence[Sequence[State]]) -> list[dict[str, Any]]:
    """ConvLab's list of user turns, each with the gold and the predicted state. Both have every slot."""
    names = CONVLAB_NAMES if multiwoz_protocol.has_protocol_slots(corpus.schema) else {}
    empty_state = dict.fromkeys(corpus.schema.slots, "")

    def format_state(state: Mapping[Slot, str]) -> dict[str, dict[str, str]]:
        values = {**empty_state, **state}.items()
        return nest_state({Slot(slot.domain, names.get(slot.name, slot.name)): value for slot, value in values})

    return [
        {
            "dialogue_id": dialogue.id,
            "speaker": "user",
            "utterance": turn.user,
            "state": format_state({slot: "|".join(choices) for slot, choices in turn.labels.items()}),
            "predictions": {"state": format_state(state)},
        }
        for dialogue, dialogue_states in zip(corpus.split(split), states, strict=True)
        for turn, state in zip(dialogue.turns, dialogue_states, strict=True)
    ]
