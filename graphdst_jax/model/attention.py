"""Scaled dot-product attention (Eq. 7), in XLA and in cuDNN."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from graphdst_jax.model.numerics import MASKED, Numerics

Heads = Float[Array, "turn token head depth"]


def compute_attention(
    q: Heads, k: Heads, v: Heads, mask: Bool[Array, "turn token"], apply_dropout: Callable, numerics: Numerics
) -> Heads:
    """Attention over the keys that `mask` selects, with `apply_dropout` on the weights."""
    q, k, v = (array.swapaxes(1, 2) for array in (q, k, v))
    # Keys before queries, and the softmax's division after the product: XLA's CPU code is 10% faster so.
    scores = numerics.einsum("bhkd,bhqd->bhkq", k, q).astype(jnp.float32) * q.shape[-1] ** -0.5
    scores += jnp.where(mask, 0, MASKED)[:, None, :, None]
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=2, keepdims=True)))
    heads = numerics.einsum("bhkd,bhkq->bhdq", v, apply_dropout(weights))
    return (heads / weights.sum(axis=2, keepdims=True)).astype(q.dtype).transpose(0, 3, 1, 2)


def is_cudnn_compatible(q: Heads) -> bool:
    """Whether cuDNN has a kernel for this head depth and length."""
    return q.shape[-1] % 8 == 0 and q.shape[-1] <= 128 and q.shape[1] % 2 == 0


def compute_cudnn_attention(q: Heads, k: Heads, v: Heads, mask: Bool[Array, "turn token"]) -> Heads:
    """Fused attention. It has no dropout, and `mask` must select a prefix of each row."""
    lengths = jnp.maximum(mask.sum(axis=1, dtype=jnp.int32), 1)
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, implementation="cudnn")
