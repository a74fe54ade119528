"""State noise and masking, against plain loops over states and tokens."""

from collections import Counter

import jax
import numpy as np
import pytest

from graphdst_jax.config import load_config
from graphdst_jax.data.corpus import iterate_gold_transitions
from graphdst_jax.data.demo import generate_demo_corpus
from graphdst_jax.features.featuriser import Featuriser, TurnContext
from graphdst_jax.history import format_turn
from graphdst_jax.state import apply_changes
from graphdst_jax.training.batches import Batches
from tests.helpers import build_random_model, build_training_examples, load_small_config

CORPUS = generate_demo_corpus(sizes={"train": 150})
MODEL = build_random_model("model.graph.same_value_edges=true", corpus=CORPUS)
FEATURISER, EXAMPLES = Featuriser(MODEL.spec, MODEL.vocabulary), build_training_examples(MODEL, CORPUS)
SLOTS, NOISE = MODEL.spec.schema.slots, "train.state_noise={drop: 0.2, replace: 0.1, surplus: 0.3}"


def list_turns():
    for dialogue in CORPUS.split("train"):
        last_text, last_changes = "", {}
        for turn, (state, changes) in zip(
            dialogue.turns, iterate_gold_transitions(dialogue, MODEL.spec.schema), strict=True
        ):
            text = format_turn(turn.system, turn.user)
            yield last_text, text, state, apply_changes(state, changes), last_changes, turn.domain
            last_text, last_changes = text, changes


TURNS = list(list_turns())


def create_batches(*settings, seed=0, micro_batches=1):
    config = load_small_config("train={epochs: 4, batch_size: 64}", *settings).train
    return Batches(EXAMPLES, FEATURISER, config, seed, micro_batches)


def read_state(examples, rows):
    return {slot: examples.value_texts[row] for slot, row in zip(SLOTS, rows, strict=True) if row}


def iterate_noisy_turns(batches):
    for step in range(batches.total_steps):
        examples, _ = batches.build_augmented_examples(step)
        assert batches.select_capacity(step, examples) in batches.capacities
        for index, row in enumerate(batches.get_rows(step)):
            yield examples, index, read_state(examples, examples.state_rows[index]), TURNS[row]


@pytest.mark.parametrize("corruption", [0, 0.5])
def test_labels_lead_from_the_noisy_state_to_gold(corruption):
    batches = create_batches(NOISE, f"train.state_corruption={corruption}")
    for examples, index, noisy, (last_text, text, _, gold, _, _) in iterate_noisy_turns(batches):
        written, state = read_state(examples, examples.value_rows[index]), {}
        for slot, operation in zip(SLOTS, examples.operations[index], strict=True):
            results = {
                "update": written.get(slot),
                "dontcare": "dontcare",
                "delete": None,
                "carryover": noisy.get(slot),
            }
            state[slot] = results[MODEL.spec.operations[operation]]
        assert {slot: value for slot, value in state.items() if value} == gold
        expected = FEATURISER([TurnContext(*map(MODEL.vocabulary.get_ids, (last_text, text)), noisy)])
        assert (
            examples.turns.input_ids[index, : examples.turns.lengths[index]].tolist() == expected.input_ids[0].tolist()
        )
        edges = examples.turns.value_edges[index]
        assert edges[edges.any(axis=1)].tolist() == expected.value_edges[0].tolist()


def test_only_recent_slots_are_dropped_or_replaced_at_the_given_rates():
    counts = Counter()
    for _, _, noisy, (_, _, state, _, last_changes, _) in iterate_noisy_turns(
        create_batches(NOISE, "train.state_noise.surplus=0")
    ):
        assert {s: v for s, v in noisy.items() if s not in last_changes} == {
            s: v for s, v in state.items() if s not in last_changes
        }
        counts.update(
            "drop" if s not in noisy else "keep" if noisy[s] == state[s] else "replace"
            for s in last_changes.keys() & state
        )
    assert [counts[kind] / counts.total() for kind in ("drop", "replace")] == pytest.approx([0.2, 0.1], abs=0.025)


def test_surplus_value_is_of_the_turns_domain_and_in_the_previous_text():
    surplus_count = 0
    for _, _, noisy, (last_text, _, state, _, _, domain) in iterate_noisy_turns(
        create_batches("train.state_noise.surplus=1")
    ):
        surplus = noisy.items() - state.items()
        assert len(surplus) <= 1 and all(slot.domain == domain and value in last_text for slot, value in surplus)
        surplus_count += len(surplus)
    assert surplus_count > 100


def test_masking_hides_only_text_and_labels_restore_it():
    masked, plain, counts = create_batches("train.masking=0.1"), create_batches(), Counter()
    for step in range(12):
        batch, expected = (jax.tree.map(lambda array: array[0], batches(step)) for batches in (masked, plain))
        ids, (positions, labels, maskable_ids) = batch.inputs.input_ids.copy(), batch.targets.masked
        for turn, row in enumerate(masked.get_rows(step)):
            state_start = batch.inputs.slot_positions[turn].min()
            for position, label in zip(positions[turn], labels[turn], strict=True):
                if label >= 0:
                    assert ids[turn, position] == MODEL.vocabulary.mask and position < state_start
                    assert maskable_ids[label] not in MODEL.vocabulary.markers
                    ids[turn, position] = maskable_ids[label]
                    counts["masked"] += 1
            counts["text"] += sum(len(MODEL.vocabulary.get_ids(text)) for text in TURNS[row][:2])
        np.testing.assert_equal(ids, expected.inputs.input_ids)
    assert counts["masked"] / counts["text"] == pytest.approx(0.1, abs=0.01)


def test_batches_depend_only_on_seed_and_step():
    settings = NOISE, "train.masking=0.1"
    first, other_seed, split = (
        create_batches(*settings),
        create_batches(*settings, seed=1),
        create_batches(*settings, micro_batches=4),
    )
    first(3)
    np.testing.assert_equal(jax.tree.leaves(first(7)), jax.tree.leaves(create_batches(*settings)(7)))
    np.testing.assert_equal(*(jax.tree.leaves(batches.build_augmented_examples(7)[0]) for batches in (first, split)))
    assert not np.array_equal(first(7).targets.masked.labels, other_seed(7).targets.masked.labels)


def test_cpu_corrupts_and_swaps_only_in_the_steps_that_min_steps_adds():
    shipped, without_corruption, without_both = (
        Batches(EXAMPLES, FEATURISER, load_config("cpu", settings).train, 0)
        for settings in ([], ["train.state_corruption=0"], ["train.state_corruption=0", "train.value_swap=0"])
    )

    def build_state_rows(batches, step):
        return batches.build_augmented_examples(step)[0].state_rows

    first_added_step = int(load_config("cpu").train.epochs * shipped.steps_per_epoch)
    assert first_added_step < shipped.total_steps
    np.testing.assert_equal(*(build_state_rows(batches, first_added_step - 1) for batches in (shipped, without_both)))
    assert not np.array_equal(*(build_state_rows(b, first_added_step) for b in (shipped, without_corruption)))
