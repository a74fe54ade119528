"""The building blocks that the encoder, the graph and the decoder share."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, UInt32

from graphdst_jax.model.numerics import Numerics
from graphdst_jax.model.parameters import (
    INITIAL_STANDARD_DEVIATION,
)
from graphdst_jax.utils.trees import Params

normal = nn.initializers.normal(INITIAL_STANDARD_DEVIATION)


def init_affine(key: Array, inputs: int, outputs: int, bias: bool = True) -> Params:
    """Initialise a linear layer's kernel and bias."""
    return {"kernel": normal(key, (inputs, outputs))} | ({"bias": jnp.zeros(outputs)} if bias else {})


def apply_affine(
    weights: Params, x: Float[Array, "*batch inputs"], numerics: Numerics
) -> Float[Array, "*batch outputs"]:
    """`x @ kernel + bias`, in `numerics.dtype`."""
    y = numerics.einsum("ni,io->no", x.reshape(-1, x.shape[-1]), weights["kernel"])
    if "bias" in weights:  # broadcast before the cast, so that its gradient is summed in float32
        y += jnp.broadcast_to(weights["bias"], y.shape).astype(y.dtype)
    return y.reshape(*x.shape[:-1], y.shape[-1])


def apply_dense(
    module: nn.Module, name: str, x: Float[Array, "*batch inputs"], outputs: int, numerics: Numerics
) -> Array:
    """A linear layer whose `kernel` and `bias` live under `name` in a compact module."""
    return apply_affine(module.param(name, init_affine, x.shape[-1], outputs), x, numerics)


def declare_embedding(module: nn.Module, name: str, rows: int, width: int) -> Float[Array, "rows width"]:
    """Declare the parameter `name/embedding` in `module`, and return it."""
    return jnp.asarray(module.param(name, lambda key: {"embedding": normal(key, (rows, width))})["embedding"])


def look_up_embeddings(table: Float[Array, "rows width"], ids: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
    """The rows of `table` at `ids`, in float32."""
    return table[ids].astype(jnp.float32)


def look_up_small_table(
    table: Float[Array, "rows width"], ids: Int[Array, "*batch"], numerics: Numerics
) -> Float[Array, "*batch width"]:
    """A one-hot product, whose gradient is no scatter with many collisions. An id out of range gives zeros."""
    return apply_affine({"kernel": table}, jax.nn.one_hot(ids, len(table)), numerics)


def apply_layer_norm(
    module: nn.Module, x: Float[Array, "*batch width"], epsilon: float, numerics: Numerics
) -> Float[Array, "*batch width"]:
    """Layer normalisation with float32 statistics, from and to `numerics.dtype`.

    The derivative is written out, and barriers fix what is stored between kernels. With autodiff, XLA stores several
    float32 copies of `x`, which doubles this layer's memory traffic on a GPU.
    """
    weights = module.param("LayerNorm", lambda _: {"scale": jnp.ones(x.shape[-1]), "bias": jnp.zeros(x.shape[-1])})
    rows = x.reshape(-1, x.shape[-1]).astype(numerics.dtype)
    return _normalise_rows(epsilon, rows, weights["scale"], weights["bias"]).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalise_rows(epsilon: float, x: Array, scale: Array, bias: Array) -> Array:
    return _normalise_forward(epsilon, x, scale, bias)[0]


def _normalise_forward(epsilon: float, x: Array, scale: Array, bias: Array) -> tuple[Array, tuple[Array, ...]]:
    wide = x.astype(jnp.float32)
    mean = wide.mean(axis=-1, keepdims=True)
    inverse_deviation = jax.lax.rsqrt(jnp.maximum(jnp.square(wide).mean(axis=-1, keepdims=True) - mean**2, 0) + epsilon)
    x, mean, inverse_deviation = jax.lax.optimization_barrier((x, mean, inverse_deviation))
    y = (x - mean) * inverse_deviation * scale + bias
    return y.astype(x.dtype), (x, mean, inverse_deviation, scale)


def _normalise_backward(epsilon: float, residuals: tuple[Array, ...], dy: Array) -> tuple[Array, Array, Array]:
    x, mean, inverse_deviation, scale = residuals
    normalised, scaled = (x - mean) * inverse_deviation, dy * scale
    means = scaled.mean(axis=-1, keepdims=True), (scaled * normalised).mean(axis=-1, keepdims=True)
    x, dy, means = jax.lax.optimization_barrier((x, dy, means))
    normalised, scaled = (x - mean) * inverse_deviation, dy * scale
    dx = (scaled - means[0] - normalised * means[1]) * inverse_deviation
    return dx.astype(x.dtype), (dy * normalised).sum(axis=0), dy.sum(axis=0, dtype=jnp.float32)


_normalise_rows.defvjp(_normalise_forward, _normalise_backward)


def apply_dropout(module: nn.Module, x: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
    """Active only when the module is applied with a `dropout` key."""
    if not rate or not module.has_rng("dropout"):
        return x
    keep = generate_random_bits(module.make_rng("dropout"), x.shape) >= jnp.uint32(int(rate * 2**32))
    # The scale is applied in float32: 1 / 0.9 is 0.16% off in bfloat16.
    return jnp.where(keep, x.astype(jnp.float32) * (1 / (1 - rate)), 0).astype(x.dtype)


def generate_random_bits(key: Array, shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    """A keyed hash of each element's index.

    It fuses into the operation that uses it, whereas jax.random's generators cost more than the matrix products
    around them on a CPU. The multipliers are those of MurmurHash3's finaliser and the golden ratio.
    """
    words = jax.random.key_data(key)
    x = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    x = (x ^ words[0]) * jnp.uint32(0x9E3779B1)
    x = ((x ^ (x >> 16)) + words[-1]) * jnp.uint32(0x85EBCA6B)
    return (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
