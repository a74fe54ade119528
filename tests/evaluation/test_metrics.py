import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphdst_jax.data import Dialogue, Turn
from graphdst_jax.evaluation.alignment import SchemaAlignment
from graphdst_jax.evaluation.bootstrap import DialogueCounts, draw_seed_weights
from graphdst_jax.evaluation.compare import compare_runs
from graphdst_jax.evaluation.metrics import collect_change_outcomes, compute_calibration_error, compute_state_metrics
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.state import Change, Edge, GraphView, TrackedTurn, to_labels

NAME, DAY, TO = SLOTS = Slot("hotel", "name"), Slot("hotel", "day"), Slot("taxi", "to")
STATES = st.dictionaries(st.sampled_from(SLOTS), st.sampled_from(["ely", "Ely", "ritz", "dontcare"]), min_size=1)


@settings(max_examples=60)
@given(st.lists(st.tuples(STATES, STATES), min_size=2, max_size=6))
def test_transfer_accuracy_equals_plain_loop(turns):
    outcomes, previous = [], {}
    for gold, predicted in turns:
        for slot, value in gold.items():
            others = [held.lower() for other, held in previous.items() if other != slot]
            if value != "dontcare" and value.lower() != previous.get(slot, "").lower() and value.lower() in others:
                outcomes.append(predicted.get(slot, "").lower() == value.lower())
        previous = gold
    dialogue = Dialogue("d", [Turn("", "", to_labels(gold)) for gold, _ in turns])
    metrics = compute_state_metrics([dialogue], [[predicted for _, predicted in turns]], Schema(SLOTS))
    assert metrics["transfer_updates"] == len(outcomes)
    assert metrics["transfer_accuracy"] == (sum(outcomes) / len(outcomes) if outcomes else None)


def test_calibration_error_covers_changes_that_alter_a_value():
    gold = [{NAME: "ritz", DAY: "fri"}, {NAME: "ritz"}]
    first = {NAME: Change("update", "Ritz", 1.0), DAY: Change("update", "sat", 0.92), TO: Change("delete", None, 0.5)}
    second = {NAME: Change("update", "Ritz", 0.1), DAY: Change("delete", None, 0.6), TO: Change("update", "ely", 0.3)}
    state = {NAME: "Ritz", DAY: "sat"}
    tracked = [TrackedTurn({}, first, state), TrackedTurn(state, second, {NAME: "Ritz", TO: "ely"})]
    dialogue = Dialogue("d", [Turn("", "", to_labels(labels)) for labels in gold])
    confidences, is_correct = collect_change_outcomes([dialogue], [tracked], Schema(SLOTS))
    assert (confidences.tolist(), is_correct.tolist()) == ([1.0, 0.92, 0.6, 0.3], [True, False, True, False])
    expected = (2 * abs(0.96 - 0.5) + abs(0.6 - 1) + abs(0.3 - 0)) / 4
    assert compute_calibration_error(confidences, is_correct) == pytest.approx(expected)


def test_shared_seeds_are_paired_and_other_seeds_are_not():
    def build_runs(seeds, correct_counts):
        return {
            seed: {"d": DialogueCounts((count, 10), {}, "", (count, 20))}
            for seed, count in zip(seeds, correct_counts, strict=True)
        }

    baseline = build_runs("abc", [1, 4, 8])
    paired = compare_runs(baseline, build_runs("cab", [9, 2, 5]))
    assert paired["interval"] == pytest.approx([0.1, 0.1])
    assert paired["transfer_accuracy"]["interval"] == pytest.approx([0.05, 0.05])
    low, high = compare_runs(baseline, build_runs("xyz", [9, 2, 5]))["interval"]
    assert low < -0.2 and high > 0.4


def test_partly_shared_seeds_are_drawn_uniformly_with_replacement():
    a, b = draw_seed_weights("abc", "cd")
    for weights, count in [(a, 3), (b, 2)]:
        np.testing.assert_allclose(weights.mean(axis=0), 1 / count, atol=0.015)
        np.testing.assert_allclose(weights.var(axis=0), (1 - 1 / count) / count**2, atol=0.006)
    assert np.corrcoef(a[:, 2], b[:, 0])[0, 1] > 0.2


def test_transfer_accuracy_is_unknown_if_one_side_did_not_count_transfers():
    old, new = ({"": {"d": DialogueCounts((1, 2), {}, "", transfer)}} for transfer in [None, (1, 1)])
    assert compare_runs(old, new)["transfer_accuracy"] is compare_runs(new, old)["transfer_accuracy"] is None


def test_predictions_take_corpus_spellings_and_empty_values():
    name, day = Slot("Hotel", "Name"), Slot("Hotel", "book day")
    alignment = SchemaAlignment(Schema(SLOTS), Schema((name, day), empty_values=("n/a",)))

    def build_turn(domain, name, day, day_value):
        state = {name: "none", TO: "ely"} | ({day: day_value} if day_value else {})
        view = GraphView({name: 0.5}, {domain: 0.5}, {name: 0.5}, (Edge(domain, "name", name),))
        return TrackedTurn(state, {day: Change("update", day_value)}, state, view, dict.fromkeys(state, 0.5))

    converted = alignment.convert_predictions([[build_turn("hotel", NAME, DAY, "N/A")]])
    assert converted == [[build_turn("Hotel", name, day, None)]]


def test_two_corpus_slots_never_share_a_model_slot():
    alignment = SchemaAlignment(Schema((DAY,)), Schema((Slot("hotel", "book day"), DAY)))
    labels = {Slot("hotel", "book day"): ("fri",), DAY: ("sat",)}
    assert alignment.convert_dialogues([Dialogue("d", [Turn("", "", labels)])])[0].turns[0].labels == labels
