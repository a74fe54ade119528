"""Reads a file of predictions as states of a corpus."""

import itertools
import logging
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from graphdst_jax.data import Corpus, multiwoz_protocol
from graphdst_jax.data.labels import LabelResolver, drop_empty_choices
from graphdst_jax.data.raw import RawLabel
from graphdst_jax.data.validation import MAX_UTTERANCE_CHARACTERS, validate_text
from graphdst_jax.errors import prefix_errors
from graphdst_jax.evaluation.metrics import count_unknown_slots
from graphdst_jax.evaluation.prediction_formats import read_predicted_turns
from graphdst_jax.evaluation.provenance import get_predicted_empty_values
from graphdst_jax.evaluation.turn_alignment import align_turns
from graphdst_jax.schema import Schema
from graphdst_jax.state import State, to_state
from graphdst_jax.utils.garbage_collection import disable_garbage_collection

log = logging.getLogger(__name__)

PREDICTIONS = "predictions.jsonl"


class Predictions(NamedTuple):
    """A state for each turn of a split, and the number of turns that predict each slot that the corpus lacks."""

    states: list[list[State]]
    unknown_slots: dict[str, int]


def read_predictions(path: Path, corpus: Corpus, split: str) -> Predictions:
    """Read an evaluation directory or a file in any supported format, in the corpus's spellings. Logs what it skips."""
    path = path.expanduser()
    file = path / PREDICTIONS if path.is_dir() else path
    skipped: Counter[str] = Counter()
    resolver = LabelResolver(lambda label: _resolve_label(label, corpus.schema))
    states = []
    with disable_garbage_collection():
        turns = read_predicted_turns(file, corpus.schema)
        with prefix_errors(file):
            for dialogue, predicted in zip(
                corpus.split(split), align_turns(turns, corpus, split, skipped), strict=True
            ):
                with prefix_errors(f"dialogue {dialogue.id}"):
                    states.append([to_state(resolver.resolve_labels(turn.labels, skipped)) for turn in predicted])
    unknown_slots = count_unknown_slots(itertools.chain(*states), corpus.schema)
    for spelling, slot in resolver.list_respellings().items():
        log.info("the predicted slot %r is read as %r", spelling, slot)
    for reason, count in (+skipped).items():
        log.info("skipped in the predictions: %s (%d)", reason, count)
    for slot, count in unknown_slots.items():
        log.warning("the predictions have the slot %s, which the corpus lacks (%d turns)", slot, count)
    return Predictions(states, unknown_slots)


def _resolve_label(label: RawLabel, schema: Schema) -> RawLabel | str:
    for text in (*label[0], *label[1]):
        validate_text(text, MAX_UTTERANCE_CHARACTERS, "a predicted slot or value")
    if isinstance(filled := drop_empty_choices(label, get_predicted_empty_values(schema)), str):
        return filled
    slot, choices = filled
    if multiwoz_protocol.is_untracked_slot(slot) and multiwoz_protocol.has_protocol_slots(schema):
        return f"{multiwoz_protocol.UNTRACKED_LABELS} {slot}"
    return schema.find_slot(slot) or slot, choices
