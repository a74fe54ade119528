"""The published MultiWOZ metrics, for any schema."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from graphdst_jax.data.corpus import Dialogue, collect_used_slots
from graphdst_jax.evaluation.bootstrap import DialogueCounts, bootstrap_accuracy, score_counts, stack_counts
from graphdst_jax.evaluation.provenance import describe_scoring_rule
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.state import Labels, Operation, State, TrackedTurn, compute_changes
from graphdst_jax.utils.storage import compute_digest

_CALIBRATION_BIN_COUNT = 10


class Evaluation(NamedTuple):
    """The metrics of a split, with its dialogues and their predictions."""

    metrics: dict[str, Any]
    dialogues: Sequence[Dialogue]
    tracked: list[list[TrackedTurn]]

    def count_by_dialogue(self, schema: Schema) -> dict[str, DialogueCounts]:
        """The counts that `compare` needs, by dialogue id."""
        counts = {}
        for dialogue, results in zip(self.dialogues, self.tracked, strict=True):
            pairs = zip(dialogue.turns, results, strict=True)
            wrong_slots = [find_wrong_slots(result.state, turn.labels, schema) for turn, result in pairs]
            counts[dialogue.id] = count_correct_turns(dialogue, wrong_slots, schema)
        return counts


def is_value_correct(value: str | None, choices: Sequence[str] | None, schema: Schema) -> bool:
    """Whether `value` matches one of a slot's gold `choices`, or both are empty."""
    return schema.matches_label(value, choices) if choices else value is None


def find_wrong_slots(state: State, gold: Labels, schema: Schema) -> set[Slot]:
    """The slots in which `state` and `gold` differ."""
    wrong = gold.keys() - state.keys()
    for slot, value in state.items():
        # The first test only saves the call in the common case.
        if value not in (choices := gold.get(slot, ())) and not schema.matches_label(value, choices):
            wrong.add(slot)
    return wrong


def find_transfers(previous_gold: Labels, gold: Labels, schema: Schema) -> list[Slot]:
    """The slots that gold updates to a value that another slot of `previous_gold` holds."""
    changed = {slot: choices for slot, choices in gold.items() if previous_gold.get(slot) != choices}
    if not changed:
        return []
    previous = {slot: previous_gold[slot][0] for slot in changed if slot in previous_gold}
    return [
        slot
        for slot, change in compute_changes(previous, changed, schema).items()
        if change.operation == "update"
        and any(
            schema.matches_label(value, gold[slot])
            for source, values in previous_gold.items()
            if source != slot
            for value in values
        )
    ]


def count_correct_turns(dialogue: Dialogue, wrong_slots: Sequence[set[Slot]], schema: Schema) -> DialogueCounts:
    """Count the correct turns, overall and by domain, and the correct transfers. `wrong_slots` are each turn's."""
    by_domain, transfers = defaultdict(list), list[bool]()
    previous_gold: Labels = {}
    for turn, wrong in zip(dialogue.turns, wrong_slots, strict=True):
        wrong_domains = {slot.domain for slot in wrong}
        for domain in sorted({slot.domain for slot in turn.labels}):
            by_domain[domain].append(domain not in wrong_domains)
        transfers += (slot not in wrong for slot in find_transfers(previous_gold, turn.labels, schema))
        previous_gold = turn.labels
    return DialogueCounts(
        joint=(sum(not wrong for wrong in wrong_slots), len(wrong_slots)),
        domains={name: (sum(outcomes), len(outcomes)) for name, outcomes in by_domain.items()},
        gold=compute_digest([sorted(turn.labels.items()) for turn in dialogue.turns])[:16],
        transfer=(sum(transfers), len(transfers)) if transfers else None,
    )


def compute_state_metrics(
    dialogues: Sequence[Dialogue], states: Sequence[Sequence[State]], schema: Schema
) -> dict[str, Any]:
    """Joint, slot, domain and transfer accuracy, and slot F1."""
    slots = set(schema.slots)
    counts, slot_accuracy, slot_f1, final = {}, [], [], []
    for dialogue, predicted in zip(dialogues, states, strict=True):
        wrong_slots = []
        for turn, state in zip(dialogue.turns, predicted, strict=True):
            wrong_slots.append(wrong := find_wrong_slots(state, turn.labels, schema))
            slot_accuracy.append(1 - len(wrong) / max(len(slots) + len(wrong - slots), 1))
            filled = len(state) + len(turn.labels)
            slot_f1.append(2 * len(state.keys() - wrong) / filled if filled else 1.0)
        counts[dialogue.id] = count_correct_turns(dialogue, wrong_slots, schema)
        final.append(not wrong_slots[-1])
    tables = stack_counts([counts])
    joint = bootstrap_accuracy(tables.joint)
    transfer = None if tables.transfer is None else bootstrap_accuracy(tables.transfer)
    metrics = {
        "dialogues": len(dialogues),
        "turns": len(slot_f1),
        "slots": len(slots),
        "joint_goal_accuracy": joint.value,
        "joint_goal_accuracy_interval": joint.interval,
        "slot_accuracy": fmean(slot_accuracy),
        "slot_f1": fmean(slot_f1),
        "final_turn_joint_accuracy": fmean(final),
        "domain_joint_accuracy": {domain: score_counts(table) for domain, table in tables.domains.items()},
        "transfer_accuracy": transfer and transfer.value,
        "transfer_accuracy_interval": transfer and transfer.interval,
        "transfer_updates": sum(own.transfer[1] for own in counts.values() if own.transfer),
        "scoring": describe_scoring_rule(schema),
    }
    if unknown := count_unknown_slots(chain.from_iterable(states), schema):
        metrics["unknown_predicted_slots"] = unknown
    return metrics


def count_unknown_slots(states: Iterable[Iterable[Slot]], schema: Schema) -> dict[str, int]:
    """For each slot that `schema` lacks, the number of `states` that fill it."""
    counts = Counter(chain.from_iterable(states))
    return {str(slot): counts[slot] for slot in sorted(counts.keys() - schema.slot_index.keys())}


def compute_operation_metrics(
    dialogues: Sequence[Dialogue],
    tracked: Sequence[Sequence[TrackedTurn]],
    schema: Schema,
    operations: Sequence[Operation],
) -> dict[str, Any]:
    """Scored against the operations that lead to gold from the state that the model was given."""
    slots = len({*schema.slots, *collect_used_slots(dialogues)})
    confusion: Counter[tuple[Operation, Operation]] = Counter()
    for dialogue, results in zip(dialogues, tracked, strict=True):
        for turn, result in zip(dialogue.turns, results, strict=True):
            gold = compute_changes(result.previous, turn.labels, schema, operations)
            touched = gold.keys() | result.changes.keys()
            confusion["carryover", "carryover"] += slots - len(touched)
            for slot in touched:
                expected, predicted = (
                    side[slot].operation if slot in side else "carryover" for side in (gold, result.changes)
                )
                confusion[expected, predicted] += 1

    def compute_f1(operation: Operation) -> float:
        mentions = sum(count * pair.count(operation) for pair, count in confusion.items())
        return 2 * confusion[operation, operation] / mentions if mentions else 0.0

    return {
        "operation_accuracy": sum(confusion[operation, operation] for operation in operations) / confusion.total(),
        "operation_f1": {operation: compute_f1(operation) for operation in operations},
    }


def collect_change_outcomes(
    dialogues: Sequence[Dialogue], tracked: Sequence[Sequence[TrackedTurn]], schema: Schema
) -> tuple[Float[np.ndarray, "change"], Bool[np.ndarray, "change"]]:
    """The confidence of each change that alters a slot's value, and whether the new value is that turn's gold."""
    confidences, is_correct = [], []
    for dialogue, results in zip(dialogues, tracked, strict=True):
        for turn, result in zip(dialogue.turns, results, strict=True):
            for slot, change in result.changes.items():
                if change.value != result.previous.get(slot):
                    confidences.append(change.confidence)
                    is_correct.append(is_value_correct(change.value, turn.labels.get(slot), schema))
    return np.array(confidences, float), np.array(is_correct, bool)


def compute_calibration_error(
    confidences: Float[np.ndarray, "change"], is_correct: Bool[np.ndarray, "change"]
) -> float:
    """The expected calibration error, over equal-width bins of `confidences`, which must not be empty."""
    bins = np.minimum(confidences * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(confidences))
