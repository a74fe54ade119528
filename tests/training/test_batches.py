import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.training.batches import Batches
from graphdst_jax.training.capacity import choose_bucket_lengths
from tests.helpers import build_random_model, build_training_examples, load_small_config


@pytest.mark.parametrize("micro_batch_count", [1, 3])
@pytest.mark.parametrize(
    "recipe",
    ["{epochs: 9}", "{epochs: 9, value_swap: 1, state_corruption: 1}", "{epochs: 230, batch_size: 40, value_swap: 1}"],
)
def test_every_step_has_a_planned_capacity(recipe, micro_batch_count):
    model, config = build_random_model(), load_small_config("train.batch_size=5", f"train={recipe}").train
    batches = Batches(
        build_training_examples(model), Featuriser(model.spec, model.vocabulary), config, 0, micro_batch_count
    )
    used = {batches.build_micro_batches(step)[0] for step in range(batches.total_steps)}
    assert used and used <= set(batches.capacities)


def test_epoch_contains_every_turn_and_update_once():
    config = load_small_config("train={batch_size: 8, length_buckets: 3}").train
    model = build_random_model()
    examples, featuriser = build_training_examples(model), Featuriser(model.spec, model.vocabulary)
    batches, twin = (Batches(examples, featuriser, config, 0, 3) for _ in range(2))
    epoch = range(5 * batches.steps_per_epoch, 6 * batches.steps_per_epoch)
    assert sorted(np.concatenate([batches.get_rows(step) for step in epoch])) == list(range(len(examples.domains)))
    assert sum((batches(step).targets.value_lengths > 0).sum() for step in epoch) == (examples.value_rows > 0).sum()
    np.testing.assert_equal(batches(77).inputs.input_ids, twin(77).inputs.input_ids)


def test_bucket_lengths_follow_length_distribution():
    assert choose_bucket_lengths(np.array([30] * 100 + [50, 70] + [99] * 100), 2, 100).tolist() == [32, 100]


@given(st.lists(st.integers(1, 70), min_size=1, max_size=30), st.integers(1, 4))
def test_bucket_lengths_minimise_padding(lengths, count):
    def count_tokens(bounds):
        return sum(min((bound for bound in bounds if bound >= length), default=10**6) for length in lengths)

    bounds = choose_bucket_lengths(np.array(lengths), count, 72)
    assert len(bounds) <= count
    assert count_tokens(bounds) == min(map(count_tokens, itertools.combinations(range(8, 73, 8), count)))
