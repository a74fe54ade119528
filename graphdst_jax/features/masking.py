"""Masks text tokens, for the masked-language loss."""

import math

import numpy as np
from jaxtyping import Int

from graphdst_jax.arrays import IGNORED, BatchCapacity, MaskedTokens
from graphdst_jax.features.batching import resize_axis
from graphdst_jax.features.examples import Examples
from graphdst_jax.features.layout import get_text_mask
from graphdst_jax.features.vocabulary import Vocabulary

MAX_MASKABLE_TOKENS = 8192


class Masker:
    """Masks a fraction `rate` of the text. The loss is a softmax over `maskable_ids`, not the whole vocabulary.

    Those are the commonest tokens of the training text, so the loss costs the same for any encoder.
    """

    def __init__(self, examples: Examples, vocabulary: Vocabulary, rate: float) -> None:
        self._rate, self._mask = rate, vocabulary.mask
        counts = np.bincount(examples.turns.input_ids[get_text_mask(examples.turns)], minlength=vocabulary.size)
        counts[vocabulary.unk] = 0
        commonest = np.argsort(-counts, kind="stable")[: np.clip(np.count_nonzero(counts), 1, MAX_MASKABLE_TOKENS)]
        self.maskable_ids: Int[np.ndarray, "maskable"] = np.sort(commonest).astype(np.int32)
        self._labels = np.full(len(counts), IGNORED, np.int32)
        self._labels[self.maskable_ids] = np.arange(len(commonest))

    def mask_tokens(self, examples: Examples, length: int, rng: np.random.Generator) -> Examples:
        """Mask `examples`, which are at most `length` tokens long. No marker and nothing in the state is masked."""
        turns = examples.turns._replace(input_ids=resize_axis(examples.turns.input_ids, length, axis=1))
        labels, draws = self._labels[turns.input_ids], rng.random(turns.input_ids.shape)
        draws[~get_text_mask(turns) | (labels == IGNORED)] = 1
        limits = np.minimum(self._rate, np.sort(draws, axis=1)[:, min(self._count_columns(length), length - 1)])
        is_masked = draws < limits[:, None]
        return examples._replace(
            turns=turns._replace(input_ids=np.where(is_masked, self._mask, turns.input_ids).astype(np.int32)),
            masked_labels=np.where(is_masked, labels, IGNORED).astype(np.int32),
        )

    def collate_labels(self, examples: Examples, capacity: BatchCapacity) -> MaskedTokens:
        """The masked tokens of `examples`, padded to `capacity`."""
        labels = examples.masked_labels if examples.masked_labels is not None else np.zeros((0, 0), np.int32)
        labels = resize_axis(resize_axis(labels, capacity.turns, IGNORED), capacity.length, IGNORED, axis=1)
        positions = np.argsort(labels == IGNORED, axis=1, kind="stable")[:, : self._count_columns(capacity.length)]
        return MaskedTokens(
            positions.astype(np.int32), np.take_along_axis(labels, positions, axis=1), self.maskable_ids
        )

    def _count_columns(self, length: int) -> int:
        """The most masked tokens in a turn. The state fills part of `length`, so few draws exceed this."""
        return min(length, math.ceil(self._rate * length) + 1)
