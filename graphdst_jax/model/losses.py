"""The losses, as sums and counts, so that they add up over devices and micro-batches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from graphdst_jax.arrays import IGNORED, Targets
from graphdst_jax.config import LossWeights
from graphdst_jax.model.graphdst import Outputs


class Losses(NamedTuple):
    """One number for each loss."""

    operation: Float[Array, ""]
    value: Float[Array, ""]
    domain: Float[Array, ""]
    masked_language: Float[Array, ""] | float = 0.0

    def compute_total_loss(self, weights: LossWeights) -> Float[Array, ""]:
        """The weighted sum."""
        total = weights.operation * self.operation + weights.value * self.value + weights.domain * self.domain
        return total + weights.masked_language * self.masked_language


def count_loss_terms(targets: Targets) -> Losses:
    """How many slots, value tokens, turns and masked tokens the losses are means over."""
    masked_labels = targets.masked.labels if targets.masked else IGNORED
    labelled = targets.operations, targets.target_token_indices, targets.domains, masked_labels
    return Losses(*(jnp.sum(labels != IGNORED, dtype=jnp.float32) for labels in labelled))


def mean_losses(outputs: Outputs, targets: Targets, counts: Losses | None = None) -> Losses:
    """The mean losses. Padding is excluded.

    With the `counts` of a larger batch, this is the part that `targets` adds to that batch's means.
    """
    encoded = outputs.encoded
    sums = Losses(
        _sum_cross_entropy(encoded.operation_logits, targets.operations),
        -jnp.where(targets.target_token_indices != IGNORED, outputs.value_log_probabilities, 0).sum(),
        jnp.zeros(()) if encoded.domain_logits is None else _sum_cross_entropy(encoded.domain_logits, targets.domains),
        _sum_cross_entropy(outputs.masked_logits, targets.masked.labels) if targets.masked else jnp.zeros(()),
    )
    return jax.tree.map(lambda total, count: total / jnp.maximum(count, 1), sums, counts or count_loss_terms(targets))


def _sum_cross_entropy(logits: Float[Array, "*batch class"], labels: Int[Array, "*batch"]) -> Float[Array, ""]:
    at_label = jnp.where(jnp.arange(logits.shape[-1]) == labels[..., None], logits, 0).sum(axis=-1)
    return jnp.where(labels != IGNORED, jax.nn.logsumexp(logits, axis=-1) - at_label, 0).sum()
