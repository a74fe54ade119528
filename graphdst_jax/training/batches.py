"""The training data as a pure function of the seed and the step."""

import functools
import math

import jax
import numpy as np
from jaxtyping import Bool, Int

from graphdst_jax.arrays import IGNORED, Batch, BatchCapacity
from graphdst_jax.config import StateNoise, TrainConfig
from graphdst_jax.features.batching import resize_axis
from graphdst_jax.features.examples import Examples, make_batch
from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.features.masking import Masker
from graphdst_jax.features.token_augmentation import drop_words, shuffle_slots
from graphdst_jax.features.value_augmentation import ValueAugmenter
from graphdst_jax.training.capacity import Sizes, build_capacity, choose_bucket_lengths, compute_peak_sizes, count_sizes

_ORDER, _AUGMENTATION = 0, 1  # separate random streams
_MIN_STEPS_PER_BUCKET = 100  # fewer do not amortise a compilation
_MAX_PLANNED_EPOCHS = 200
_NOISE_GRAPH_GROWTH = 12  # nodes and edges, on average over a batch, that surplus values may add to a turn
_AUGMENTATION_MARGIN = 1.25  # the plan only estimates corrections, and swapped values may be longer


class Batches:
    """The batch of each step. Its turns and their augmentation never depend on `micro_batches`.

    Args:
        examples: The training split.
        featuriser: The one that built `examples`.
        config: The schedule, batch size and augmentation.
        seed: Of the order and the augmentation.
        micro_batches: The length of each batch's leading axis. Each is padded to the same capacity.
    """

    def __init__(
        self, examples: Examples, featuriser: Featuriser, config: TrainConfig, seed: int, micro_batches: int = 1
    ) -> None:
        self._examples, self._config, self._seed = examples, config, seed
        self._unk = featuriser.vocabulary.unk
        self._graphs = GraphBuilder(featuriser.spec)
        self._micro_batches = micro_batches
        self._micro_size = math.ceil(config.batch_size / micro_batches)
        self.steps_per_epoch = math.ceil(len(examples.domains) / config.batch_size)
        planned = max(math.ceil(config.epochs * self.steps_per_epoch), config.min_steps)
        self.total_steps = min(planned, config.max_steps or planned)
        self._plain_steps = math.ceil(config.plain_epochs * self.steps_per_epoch)
        has_late_steps = self.total_steps > self._plain_steps
        swap, self._corruption = config.value_swap * has_late_steps, config.state_corruption * has_late_steps
        self._has_noise = config.state_noise != StateNoise()
        self._augment_values = (
            ValueAugmenter(examples, featuriser, swap, self._corruption, config.state_noise)
            if swap or self._corruption or self._has_noise
            else None
        )
        self.masker = Masker(examples, featuriser.vocabulary, config.masking) if config.masking else None
        self._epoch = functools.lru_cache(maxsize=2)(self._plan_epoch)

        # A batch drawn at random nearly always holds one of the longest turns.
        buckets = (
            min(config.length_buckets, max(1, self.total_steps // _MIN_STEPS_PER_BUCKET))
            if config.batch_by_length
            else 1
        )
        lengths = choose_bucket_lengths(examples.turns.lengths, buckets, featuriser.spec.options.max_length)
        self._padded_lengths = lengths[np.searchsorted(lengths, examples.turns.lengths)]
        self._capacities, self._overflow_capacity = self._plan_capacities()

    @property
    def capacities(self) -> list[BatchCapacity]:
        """Every capacity that a step of this run can have."""
        return [*self._capacities.values(), *filter(None, [self._overflow_capacity])]

    def get_rows(self, step: int) -> Int[np.ndarray, "turn"]:
        """The indices of the step's examples."""
        epoch, index = divmod(step, self.steps_per_epoch)
        rows = self._epoch(epoch)[index].ravel()
        return rows[rows != IGNORED]

    def get_lengths(self, step: int) -> Int[np.ndarray, "turn"]:
        """The token counts of the step's examples, before augmentation."""
        return self._examples.turns.lengths[self.get_rows(step)]

    def build_augmented_examples(self, step: int) -> tuple[Examples, Bool[np.ndarray, ""] | None]:
        """The step's turns after every random change, and whether they are teacher-forced."""
        config, rng = self._config, np.random.default_rng([self._seed, _AUGMENTATION, step])
        examples = self._examples.take(self.get_rows(step))
        teacher_forced = None if config.teacher_forcing == 1 else np.array(rng.random() < config.teacher_forcing)
        length, is_early = self._get_padded_length(step), step < self._plain_steps
        if self._augment_values and (self._has_noise or not is_early):
            examples = self._augment_values(examples, length, rng, noise_only=is_early)
        if self.masker:
            examples = self.masker.mask_tokens(examples, length, rng)
        if config.word_dropout:
            examples = examples._replace(turns=drop_words(examples.turns, config.word_dropout, self._unk, rng))
        if config.slot_shuffle:
            examples = examples._replace(turns=shuffle_slots(examples.turns, config.slot_shuffle, rng))
        return examples, teacher_forced

    def __call__(self, step: int) -> Batch:
        """The step's micro-batches, stacked on a leading axis."""
        return jax.tree.map(lambda *arrays: np.stack(arrays), *self.build_micro_batches(step)[1])

    def build_micro_batches(self, step: int, indices: range | None = None) -> tuple[BatchCapacity, list[Batch]]:
        """The step's capacity and its micro-batches, or those at `indices`."""
        examples, teacher_forced = self.build_augmented_examples(step)
        capacity, parts = (
            self.select_capacity(step, examples),
            self._split_micro_batches(np.arange(len(examples.domains))),
        )
        return capacity, [
            self._make_batch(examples.take(parts[index]), capacity, teacher_forced)
            for index in indices or range(self._micro_batches)
        ]

    def build_empty_batch(self, capacity: BatchCapacity) -> Batch:
        """A micro-batch of padding alone, with the shapes of `capacity`."""
        teacher_forced = None if self._config.teacher_forcing == 1 else np.array(True)
        return self._make_batch(self._examples.take(np.arange(0)), capacity, teacher_forced)

    def select_capacity(self, step: int, examples: Examples) -> BatchCapacity:
        """The capacity that holds each micro-batch of the step's `examples`."""
        sizes = count_sizes(self._graphs, examples.turns, examples.value_lengths[examples.value_rows])
        length, required = (
            self._get_padded_length(step),
            np.max([part.sum(axis=0) for part in self._split_micro_batches(sizes)], axis=0),
        )
        planned = self._capacities.get(length)
        if planned and (required <= planned[2:]).all():
            return planned
        # Only a step beyond `total_steps` can lack a planned capacity and an overflow capacity.
        candidates = [self._overflow_capacity] if self._overflow_capacity else []
        fitting = (capacity for capacity in candidates if (required <= capacity[2:]).all())
        return next(fitting, build_capacity(self._micro_size, length, required))

    def _make_batch(self, examples: Examples, capacity: BatchCapacity, teacher_forced: np.ndarray | None) -> Batch:
        inputs, targets, _ = make_batch(examples, self._graphs, capacity)
        masked = self.masker.collate_labels(examples, capacity) if self.masker else None
        return Batch(inputs, targets._replace(masked=masked), teacher_forced)

    def _get_padded_length(self, step: int) -> int:
        return int(self._padded_lengths[self.get_rows(step)].max())

    def _split_micro_batches(self, array: np.ndarray) -> list[np.ndarray]:
        return [array[index :: self._micro_batches] for index in range(self._micro_batches)]

    def _plan_capacities(self) -> tuple[dict[int, BatchCapacity], BatchCapacity | None]:
        """One capacity for each length and, unless those provably hold every step, one that does."""
        examples, epoch_count = self._examples, math.ceil(self.total_steps / self.steps_per_epoch)

        def compute_peaks(sizes: Sizes) -> dict[int, np.ndarray]:
            epochs = range(min(epoch_count, _MAX_PLANNED_EPOCHS))
            rows = (self._plan_epoch(epoch)[: self.total_steps - epoch * self.steps_per_epoch] for epoch in epochs)
            return compute_peak_sizes(sizes, self._padded_lengths, rows)

        expected = bounds = count_sizes(self._graphs, examples.turns, examples.value_lengths[examples.value_rows])
        if self._augment_values:
            noise = self._config.state_noise
            rate = self._corruption + noise.drop + noise.replace
            is_corrupted = np.random.default_rng(0).random(examples.recent.shape) < rate
            likely_rows = np.where(examples.recent & is_corrupted, examples.state_rows, examples.value_rows)
            expected = count_sizes(self._graphs, examples.turns, examples.value_lengths[likely_rows])
            filled, value_lengths = self._augment_values.bound_outputs(examples)
            bounds = count_sizes(self._graphs, examples.turns._replace(filled=filled), value_lengths)
            if self._has_noise:
                bounds[:, :2] = np.minimum(
                    bounds[:, :2] + _NOISE_GRAPH_GROWTH, self._graphs.topology.bound_graph_size()
                )
        margin = _AUGMENTATION_MARGIN if self._augment_values else 1
        capacities = {
            length: build_capacity(self._micro_size, length, margin * peak)
            for length, peak in compute_peaks(expected).items()
        }
        if epoch_count > _MAX_PLANNED_EPOCHS:
            worst = np.sort(bounds, axis=0)[-self._micro_size :].sum(axis=0)
        elif self._augment_values:
            worst = np.max(list(compute_peaks(bounds).values()), axis=0)
        else:
            return capacities, None
        return capacities, build_capacity(self._micro_size, int(self._padded_lengths.max()), worst)

    def _plan_epoch(self, epoch: int) -> Int[np.ndarray, "step row micro_batch"]:
        """The turns of each step, padded with IGNORED."""
        rng, batch_size = np.random.default_rng([self._seed, _ORDER, epoch]), self._config.batch_size
        order = rng.permutation(len(self._padded_lengths))
        order = order[self._padded_lengths[order].argsort(kind="stable")]
        steps = resize_axis(order, self.steps_per_epoch * batch_size, IGNORED).reshape(-1, batch_size)
        steps = resize_axis(steps, self._micro_size * self._micro_batches, IGNORED, axis=1)
        return steps[rng.permutation(len(steps))].reshape(len(steps), self._micro_size, self._micro_batches)
