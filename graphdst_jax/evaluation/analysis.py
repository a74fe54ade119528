"""Accuracy by turn number and graph size, and the cause of each error."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from graphdst_jax.data.corpus import Dialogue
from graphdst_jax.evaluation.metrics import find_wrong_slots, is_value_correct
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.state import Labels, State, TrackedTurn, compute_changes, to_labels, to_state
from graphdst_jax.topology import measure_graph

ErrorKind = Literal["wrong operation", "wrong value", "inherited"]


class Accuracy(NamedTuple):
    """The number of correct turns, and of all turns."""

    right: int
    turns: int


class Confusion(NamedTuple):
    """A wrong value of a slot. None is an empty slot."""

    slot: Slot
    gold: str | None
    predicted: str | None


class GateStatistics(NamedTuple):
    """A slot's fusion gate (beta of Eq. 10), over the turns in which the slot is fused."""

    mean: float
    low: float  # the 5th percentile
    high: float  # the 95th
    turns: int


class Analysis(NamedTuple):
    """The result of `analyse`."""

    by_turn: dict[int, Accuracy]  # joint, by the turn's number from 1
    by_graph_size: dict[int, Accuracy]  # joint, by the nodes in the graph of the gold previous state
    slot_error_rates: dict[Slot, float]  # the share of turns in which the slot is wrong, worst first
    error_counts: dict[ErrorKind, int]  # of wrong slots, over all turns
    errors: list[list[dict[Slot, ErrorKind]]]  # the wrong slots of each turn of each dialogue
    confusions: Counter[Confusion]  # of the errors that are not inherited
    missed_updates: Counter[Slot]  # the model carried over, where gold changes the slot
    surplus_updates: Counter[Slot]  # the model changed a slot that was correct as it was
    gates: dict[Slot, GateStatistics]  # empty without a graph


def analyse(dialogues: Sequence[Dialogue], tracked: Sequence[Sequence[TrackedTurn]], schema: Schema) -> Analysis:
    """Classify every wrong slot, and break joint accuracy down.

    Args:
        dialogues: The labelled dialogues.
        tracked: For each dialogue, one prediction for each turn.
        schema: Its rule decides when two values are equal.
    """
    by_turn, by_size = defaultdict(list), defaultdict(list)
    errors: list[list[dict[Slot, ErrorKind]]] = []
    confusions, missed, surplus = Counter[Confusion](), Counter[Slot](), Counter[Slot]()
    for dialogue, results in zip(dialogues, tracked, strict=True):
        errors.append([])
        last_gold: Labels = {}
        for number, (turn, result) in enumerate(zip(dialogue.turns, results, strict=True), start=1):
            wrong = _classify_errors(result, last_gold, turn.labels, schema)
            errors[-1].append(wrong)
            for slot in (slot for slot, kind in wrong.items() if kind != "inherited"):
                choices = turn.labels.get(slot)
                confusions[Confusion(slot, choices[0] if choices else None, result.state.get(slot))] += 1
                if slot not in result.changes:
                    missed[slot] += 1
                elif is_value_correct(result.previous.get(slot), choices, schema):
                    surplus[slot] += 1
            by_turn[number].append(not wrong)
            by_size[measure_graph(to_state(last_gold)).nodes].append(not wrong)
            last_gold = turn.labels
    turns = [wrong for dialogue in errors for wrong in dialogue]
    slots = Counter(slot for wrong in turns for slot in wrong)
    kinds = Counter(kind for wrong in turns for kind in wrong.values())
    return Analysis(
        _compute_accuracies(by_turn),
        _compute_accuracies(by_size),
        {slot: count / len(turns) for slot, count in slots.most_common()},
        {kind: kinds[kind] for kind in get_args(ErrorKind)},
        errors,
        confusions,
        missed,
        surplus,
        _summarise_gates(tracked),
    )


def infer_tracked_turns(states: Sequence[State], schema: Schema) -> list[TrackedTurn]:
    """For a dialogue of which only the predicted states are known: the operations that lead from each to the next."""
    return [
        TrackedTurn(previous, compute_changes(previous, to_labels(state), schema), state)
        for previous, state in zip([{}, *states], states, strict=False)
    ]


def _classify_errors(result: TrackedTurn, last_gold: Labels, gold: Labels, schema: Schema) -> dict[Slot, ErrorKind]:
    def classify_error(slot: Slot) -> ErrorKind:
        if slot not in result.changes:
            # Carrying over is what gold does too, so the fault is an earlier turn's.
            return "inherited" if slot in was_wrong and slot not in gold_changes else "wrong operation"
        both_update = slot in needed and needed[slot].operation == result.changes[slot].operation == "update"
        return "wrong value" if both_update else "wrong operation"

    if not (wrong := find_wrong_slots(result.state, gold, schema)):
        return {}
    was_wrong = find_wrong_slots(result.previous, last_gold, schema)
    needed = compute_changes(result.previous, gold, schema)
    gold_changes = compute_changes(to_state(last_gold), gold, schema)
    return {slot: classify_error(slot) for slot in sorted(wrong)}


def _compute_accuracies(outcomes: dict[int, list[bool]]) -> dict[int, Accuracy]:
    return {key: Accuracy(sum(rights), len(rights)) for key, rights in sorted(outcomes.items())}


def _summarise_gates(tracked: Sequence[Sequence[TrackedTurn]]) -> dict[Slot, GateStatistics]:
    gates = defaultdict(list)
    for graph in (turn.graph for turns in tracked for turn in turns if turn.graph):
        for slot, gate in graph.gates.items():
            gates[slot].append(gate)
    statistics = {}
    for slot, values in sorted(gates.items()):
        low, high = np.quantile(values, [0.05, 0.95]).tolist()
        statistics[slot] = GateStatistics(float(np.mean(values)), low, high, len(values))
    return statistics
