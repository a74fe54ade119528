"""Parses the prediction files of this and other tools."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from graphdst_jax.data.files import READ_ERRORS
from graphdst_jax.data.formats import chat, sgd
from graphdst_jax.data.formats.detection import convert_records, find_format
from graphdst_jax.data.raw import RawLabel, RawState, RawValue, parse_labels, parse_state
from graphdst_jax.data.records import Record, get_first_item, iterate_records
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot

SUPPORTED_FORMATS = (
    "The supported prediction formats are native dialogues, chat messages, SGD, MultiWOZ_Evaluation, ConvLab, "
    "TRADE's all_prediction_*.json and SOM-DST's preds_N.json. See docs/data.md"
)

_SOMDST_KEY = re.compile(r"(.+)_([0-9]{1,9})")
_TURN_NUMBER = re.compile("[0-9]{1,9}")


class PredictedTurn(NamedTuple):
    """A predicted state. ConvLab's turns have the user's utterance, and may lack `dialogue_id`."""

    dialogue_id: str | None
    labels: list[RawLabel]
    utterance: str | None = None


class _ConvLabPrediction(msgspec.Struct):
    state: Any


class _ConvLabTurn(msgspec.Struct):
    utterance: str
    predictions: _ConvLabPrediction


class _TradeTurn(msgspec.Struct):
    pred_bs_ptr: list[str]


def read_predicted_turns(file: Path, schema: Schema) -> list[PredictedTurn]:
    """The turns of `file`, in order within each dialogue. `schema` tells where a slot ends in `domain-slot-value`."""
    records = iterate_records(file, _is_record, SUPPORTED_FORMATS)
    if (first := next(records, None)) is None:
        raise UserError(f"{file} holds no predictions")
    value, all_records = first.value, chain([first], records)
    if (corpus_format := find_format(value)) in (sgd, chat):
        return _convert_dialogues(file, corpus_format, all_records)
    if first.key is not None and isinstance(value, list) and value and isinstance(value[0], list):
        return _parse_somdst(all_records, schema)
    if isinstance(value, dict) and "utterance" in value:
        parse_record = _parse_convlab_turn
    elif get_first_item(value, "turns") or (first.key is not None and isinstance(value, list)):
        parse_record = _parse_turn_list
    elif first.key is not None and isinstance(value, dict) and value and all(map(_TURN_NUMBER.fullmatch, value)):
        parse_record = _parse_numbered_turns
    else:
        raise UserError(f"{file} is valid JSON, but not predictions in a known layout. {SUPPORTED_FORMATS}")
    turns, seen_ids = [], set()
    for record in all_records:
        # A single turn's `id` or key is not its dialogue's.
        dialogue_id = record.get_text("dialogue_id") if parse_record is _parse_convlab_turn else record.find_id("id")
        with prefix_errors(record.location + (f", dialogue {dialogue_id}" if dialogue_id else ""), *READ_ERRORS):
            if parse_record is not _parse_convlab_turn:
                if dialogue_id is None or dialogue_id in seen_ids:
                    raise UserError("its `id` is missing or repeated")
                seen_ids.add(dialogue_id)
            turns += parse_record(record.value, dialogue_id, schema)
    return turns


def _is_record(value: dict[str, Any]) -> bool:
    return bool(find_format(value) or get_first_item(value, "turns") or isinstance(value.get("utterance"), str))


def _convert_dialogues(file: Path, corpus_format: Any, records: Iterable[Record]) -> list[PredictedTurn]:
    turns = []
    for dialogue in convert_records(file, corpus_format, records):
        for number, turn in enumerate(dialogue.turns, start=1):
            if turn.labels is None:
                raise UserError(f"{dialogue.location}: turn {number} has no state")
            turns.append(PredictedTurn(dialogue.id, turn.labels))
    return turns


def _parse_convlab_turn(value: Any, dialogue_id: str | None, schema: Schema) -> list[PredictedTurn]:
    """Its `state` is the gold one."""
    if isinstance(value, dict) and value.get("speaker") == "system":
        return []
    turn = msgspec.convert(value, _ConvLabTurn)
    return [PredictedTurn(dialogue_id, _parse_predicted_state(turn.predictions.state, schema), turn.utterance)]


def _parse_turn_list(value: Any, dialogue_id: str | None, schema: Schema) -> list[PredictedTurn]:
    """Native, MultiWOZ_Evaluation's or ConvLab's turns of one dialogue."""
    turns = []
    entries = msgspec.convert(value.get("turns") if isinstance(value, dict) else value, list[dict[str, Any]])
    for number, entry in enumerate(entries, start=1):
        if "utterance" in entry and "speaker" in entry:
            turns += _parse_convlab_turn(entry, dialogue_id, schema)
        elif other_key := next((key for key in entry if key.lower().startswith("pred")), None):
            raise UserError(f"turn {number} has `{other_key}`, but predictions are read from `state`; put them there")
        elif entry.get("state") is None:
            raise UserError(f"turn {number} has no state; write {{}} if it is empty")
        else:
            turns.append(PredictedTurn(dialogue_id, _parse_predicted_state(entry["state"], schema)))
    return turns


def _parse_numbered_turns(value: Any, dialogue_id: str | None, schema: Schema) -> list[PredictedTurn]:
    """TRADE's: its `turn_belief` is the gold state."""
    numbered = msgspec.convert(value, dict[int, _TradeTurn], str_keys=True)
    states = (numbered[number].pred_bs_ptr for number in sorted(numbered))
    return [PredictedTurn(dialogue_id, _parse_predicted_state(state, schema)) for state in states]


def _parse_somdst(records: Iterable[Record], schema: Schema) -> list[PredictedTurn]:
    """Its turn numbers skip the turns that the protocol leaves out, so only their order is used."""
    numbered: dict[str, dict[int, list[RawLabel]]] = defaultdict(dict)
    for value, location, key in records:
        expected = f'{location}: the entry {key} is not of the form "<id>_<turn>": [["domain-slot-value"], [...]]'
        if not (match := _SOMDST_KEY.fullmatch(key or "")):
            raise UserError(expected)
        with prefix_errors(expected, *READ_ERRORS):
            predicted, _gold = msgspec.convert(value, tuple[list[str], list[str]])
            numbered[match[1]][int(match[2])] = _parse_predicted_state(predicted, schema)
    return [PredictedTurn(name, turns[number]) for name, turns in numbered.items() for number in sorted(turns)]


def _parse_predicted_state(state: Any, schema: Schema) -> list[RawLabel]:
    """A state nested by domain, a mapping from `domain-slot`, or a list of `domain-slot-value`."""
    if isinstance(state, list):
        return parse_labels(_split_triple(triple, schema) for triple in msgspec.convert(state, list[str]))
    if isinstance(state, dict) and all("-" in key and not isinstance(state[key], dict) for key in state):
        values = msgspec.convert(state, dict[str, RawValue])
        return parse_labels((Slot(*key.split("-", 1)), value) for key, value in values.items())
    return parse_state(msgspec.convert(state, RawState))


def _split_triple(triple: str, schema: Schema) -> tuple[Slot, str]:
    """Names and values may have hyphens too: `hotel-book-day-friday`, `hotel-name-a-and-b`."""
    domain, *parts = triple.split("-", 4)
    if len(parts) < 2:
        raise UserError(f"{triple!r} is not domain-slot-value")
    candidates = [(Slot(domain, "-".join(parts[:end])), "-".join(parts[end:])) for end in range(1, len(parts))]
    return next((candidate for candidate in candidates if schema.find_slot(candidate[0])), candidates[0])
