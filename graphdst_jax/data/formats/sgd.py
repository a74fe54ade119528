"""Schema-Guided Dialogue and MultiWOZ 2.2, as released or as rows of their Hugging Face datasets."""

from typing import Any, Literal

import msgspec

from graphdst_jax.data.raw import RawDialogue, RawLabel, RawTurn, RawValue, parse_labels
from graphdst_jax.data.records import get_first_item
from graphdst_jax.schema import Constraint
from graphdst_jax.slots import Slot

NAME = "SGD and MultiWOZ 2.2"
ID_KEY = "dialogue_id"

_Columns = dict[str, list[Any]]  # how Hugging Face stores a list of objects
_NAME_AND_VALUE_COLUMNS = (("slots_values_name", "slots_values_list"), ("slot_name", "slot_value_list"))


class _State(msgspec.Struct):
    slot_values: dict[str, Any] | None = None
    slots_values: dict[str, Any] | None = None
    active_intent: str = "NONE"


class _Frame(msgspec.Struct):
    service: str
    state: _State | None = None


class _Utterance(msgspec.Struct):
    speaker: Literal["USER", "SYSTEM", "0", "1"]
    utterance: str
    frames: list[Any] | _Columns


class _Dialogue(msgspec.Struct):
    turns: list[Any] | _Columns


class _ServiceSlot(msgspec.Struct):
    name: str
    is_categorical: bool = False
    possible_values: list[str] = []


class _Service(msgspec.Struct):
    service_name: str
    slots: list[_ServiceSlot]


def matches_record(record: dict[str, Any]) -> bool:
    """Whether `record` is an SGD dialogue."""
    turns = record.get("turns")
    return "frames" in (turns if isinstance(turns, dict) else get_first_item(record, "turns"))


def convert_dialogue(record: Any, dialogue_id: str) -> RawDialogue:
    """Each service is a domain. A frame restates its service in full; services without a frame keep their state."""
    turns, system = [], []
    by_service: dict[str, list[RawLabel]] = {}
    for utterance in _convert_rows(msgspec.convert(record, _Dialogue).turns, list[_Utterance]):
        if utterance.speaker in ("SYSTEM", "1"):
            system.append(utterance.utterance)
            continue
        domain, frames = None, _convert_rows(utterance.frames, list[_Frame])
        for frame in frames:
            if frame.state:
                by_service.pop(frame.service, None)
                by_service[frame.service] = _parse_frame_state(frame.service, frame.state)
                domain = frame.service if frame.state.active_intent != "NONE" else domain
        is_unlabelled = frames and not any(frame.state for frame in frames)
        labels = None if is_unlabelled else [label for labels in by_service.values() for label in labels]
        turns.append(RawTurn(" ".join(system), utterance.utterance, labels, domain))
        system = []
    return RawDialogue(dialogue_id, turns)


def parse_constraints(services: Any) -> list[Constraint]:
    """The allowed values of the categorical slots in an SGD schema."""
    return [
        Constraint(_parse_slot(service.service_name, slot.name), tuple(slot.possible_values))
        for service in msgspec.convert(services, list[_Service])
        for slot in service.slots
        if slot.is_categorical and slot.possible_values
    ]


def _convert_rows[T](table: list[Any] | _Columns, kind: type[T]) -> T:
    if isinstance(table, dict):
        table = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    return msgspec.convert(table, kind)


def _parse_frame_state(service: str, state: _State) -> list[RawLabel]:
    values = state.slots_values if state.slot_values is None else state.slot_values
    if values is None:
        raise ValueError(f"the state of {service} has no `slot_values`")
    pairs: Any = list(values.items())
    for names, lists in _NAME_AND_VALUE_COLUMNS:
        if values.keys() == {names, lists}:
            pairs = [(row[names], row[lists]) for row in _convert_rows(msgspec.convert(values, _Columns), list[Any])]
    return parse_labels(
        (_parse_slot(service, key), value) for key, value in msgspec.convert(pairs, list[tuple[str, RawValue]])
    )


def _parse_slot(service: str, key: str) -> Slot:
    return Slot(service, key.removeprefix(f"{service}-"))
