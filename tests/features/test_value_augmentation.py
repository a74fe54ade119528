import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphdst_jax.data import Corpus, Dialogue, Turn
from graphdst_jax.features.examples import build_examples
from graphdst_jax.features.featuriser import Featuriser, TurnContext
from graphdst_jax.features.value_augmentation import ValueAugmenter
from graphdst_jax.history import format_turn
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.training.batches import Batches
from tests.helpers import CORPUS, build_random_model, build_training_examples, load_small_config

NAME, AREA, TO = Slot("inn", "name"), Slot("inn", "area"), Slot("taxi", "to")
NAMES = [f"n{number}" + f" lodge{number}" * (number % 3) for number in range(30)]


def build_dialogue(name, area="north"):
    inn = {NAME: (name,), AREA: (area,)}
    turns = [Turn("", f"{name} in the {area}", inn), Turn(f"{name} it is", "a taxi there", inn | {TO: (name,)})]
    return Dialogue(name, [*turns, Turn("done", "any area", inn | {TO: (name,), AREA: ("dontcare",)})])


INNS = Corpus(
    Schema((AREA, NAME, TO)), {"train": [build_dialogue(name, area) for name in NAMES for area in ("north", "south")]}
)
MODEL = build_random_model(corpus=INNS)
FEATURISER, EXAMPLES = Featuriser(MODEL.spec, MODEL.vocabulary), build_training_examples(MODEL, INNS)


def augment_examples(swap, corruption, seed=0, length=64):
    return ValueAugmenter(EXAMPLES, FEATURISER, swap, corruption)(EXAMPLES, length, np.random.default_rng(seed))


def decode_state(examples, rows):
    values = (examples.values[row, : examples.value_lengths[row] - 1] for row in rows)
    return {
        slot: MODEL.vocabulary.join_pieces(ids)
        for slot, ids, row in zip(MODEL.spec.schema.slots, values, rows, strict=True)
        if row
    }


def compute_next_state(examples, turn):
    before, written = (
        decode_state(examples, examples.state_rows[turn]),
        decode_state(examples, examples.value_rows[turn]),
    )
    for slot, operation in zip(MODEL.spec.schema.slots, examples.operations[turn], strict=True):
        results = {"update": written.get(slot), "dontcare": "dontcare", "delete": None, "carryover": before.get(slot)}
        before[slot] = results[MODEL.spec.operations[operation]]
    return {slot: value for slot, value in before.items() if value}


def assert_same_input(turns, row, expected, expected_row):
    length = expected.lengths[expected_row]
    assert turns.input_ids[row].tolist() == [*expected.input_ids[expected_row, :length], *[0] * (64 - length)]
    for ours, theirs in zip(turns[1:], expected[1:], strict=True):
        np.testing.assert_equal(ours[row], theirs[expected_row])


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_swapped_turn_equals_turn_built_with_new_value(seed):
    examples, changed = augment_examples(1, 0, seed), 0
    for turn in range(len(examples.domains)):
        after, original = compute_next_state(examples, turn), compute_next_state(EXAMPLES, turn)
        changed += after != original
        area = compute_next_state(EXAMPLES, turn - turn % 3)[AREA]
        expected = build_examples([build_dialogue(after[NAME], area)], FEATURISER)
        assert_same_input(examples.turns, turn, expected.turns, turn % 3)
        assert after == compute_next_state(expected, turn % 3)
    assert changed > 0.9 * len(examples.domains)


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_operations_restore_gold_from_corrupted_state(seed):
    examples = augment_examples(0, 0.7, seed)
    for turn in range(len(examples.domains)):
        spoken = INNS.split("train")[turn // 3].turns[max(0, turn % 3 - 1) : turn % 3 + 1]
        texts = [[], *(MODEL.vocabulary.get_ids(format_turn(said.system, said.user)) for said in spoken)][-2:]
        assert_same_input(
            examples.turns,
            turn,
            FEATURISER([TurnContext(*texts, decode_state(examples, examples.state_rows[turn]))]),
            0,
        )
        assert compute_next_state(examples, turn) == compute_next_state(EXAMPLES, turn)
    name, is_corrupted = MODEL.spec.schema.slot_index[NAME], examples.state_rows != EXAMPLES.state_rows
    assert 0.5 < is_corrupted[1::3, name].mean() < 0.9
    assert not is_corrupted[2::3, name].any()  # it was said two turns ago, where the model cannot see it


def test_augmentation_adds_no_target_absent_from_input():
    def build_dialogue_without_mention(name):
        return Dialogue(name, [Turn("", user, {NAME: (name,)}) for user in ("that inn", "there")])

    examples = build_examples([build_dialogue_without_mention(name) for name in NAMES], FEATURISER)
    changed = ValueAugmenter(examples, FEATURISER, 1, 1)(examples, 64, np.random.default_rng(0))
    turns = np.flatnonzero(changed.value_rows.any(axis=1))
    assert len(turns) >= len(NAMES)
    assert [compute_next_state(changed, turn) for turn in turns] == [
        compute_next_state(examples, turn) for turn in turns
    ]


def test_augmentation_respects_length_and_does_not_mutate_input():
    longest = EXAMPLES.turns.lengths.max()
    assert augment_examples(1, 1, length=longest).turns.lengths.max() == longest
    np.testing.assert_equal(tuple(EXAMPLES), tuple(build_training_examples(MODEL, INNS)))


@pytest.mark.parametrize("layout", ["compact", "spelled"])
def test_augmented_batches_are_independent_of_micro_batch_count(layout):
    model = build_random_model(f"model.layout={layout}")
    config = load_small_config("train={value_swap: 0.5, state_corruption: 0.5, batch_size: 8}").train
    whole, split = (
        Batches(build_training_examples(model, CORPUS), Featuriser(model.spec, model.vocabulary), config, 0, n)
        for n in (1, 3)
    )
    for step in range(20):
        examples = whole.build_augmented_examples(step)[0]
        np.testing.assert_equal(tuple(split.build_augmented_examples(step)[0]), tuple(examples))
        assert np.count_nonzero(split(step).targets.value_lengths) == np.count_nonzero(examples.value_rows)


def test_augmentation_starts_after_plain_epochs():
    config = load_small_config("train={value_swap: 1, state_corruption: 1, plain_epochs: 2, batch_size: 90}").train
    batches = Batches(EXAMPLES, FEATURISER, config, 0)
    untouched = [
        np.array_equal(
            batches.build_augmented_examples(step)[0].value_rows, EXAMPLES.value_rows[batches.get_rows(step)]
        )
        for step in range(6)
    ]
    assert untouched == 4 * [True] + 2 * [False]
