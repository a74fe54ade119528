"""The masked-language head. Only training has it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from graphdst_jax.arrays import MaskedTokens
from graphdst_jax.model.bert import Hidden
from graphdst_jax.model.layers import apply_dense, apply_layer_norm
from graphdst_jax.model.numerics import Numerics
from graphdst_jax.model.parameters import MASKED_LANGUAGE_HEAD, draw_parameter
from graphdst_jax.utils.trees import Params, unflatten_params

_WORD_MAGNITUDE = 0.05  # BERT's root mean square; scaled embeddings would start the softmax saturated


class MaskedLanguageHead(nn.Module):
    """A dense layer, GELU and layer normalisation, then the word embeddings."""

    numerics: Numerics

    @nn.compact
    def __call__(
        self, hidden: Hidden, masked: MaskedTokens, words: Float[Array, "maskable width"]
    ) -> Float[Array, "turn masked maskable"]:
        positions: Int[Array, "turn masked"] = jnp.asarray(masked.positions)
        x = hidden[jnp.arange(len(hidden))[:, None], positions].reshape(-1, hidden.shape[-1])
        x = jax.nn.gelu(apply_dense(self, "dense", x, x.shape[-1], self.numerics).astype(jnp.float32))
        x = apply_layer_norm(self, x, 1e-12, self.numerics)
        scale = _WORD_MAGNITUDE * jax.lax.rsqrt(jnp.square(jax.lax.stop_gradient(words)).mean())
        logits = self.numerics.einsum_to_float32("nd,vd->nv", x * scale, words)
        return (logits + self.param("bias", nn.initializers.zeros, len(words))).reshape(*positions.shape, -1)


def draw_masked_language_head(width: int, maskable_count: int, seed: int) -> Params:
    """The head's initial parameters, as a tree to merge with the model's."""
    shapes = {"dense/kernel": (width, width), "bias": (maskable_count,)}
    shapes |= dict.fromkeys(["dense/bias", "LayerNorm/scale", "LayerNorm/bias"], (width,))
    paths = {f"{MASKED_LANGUAGE_HEAD}/{name}": shape for name, shape in shapes.items()}
    return unflatten_params({path: draw_parameter(path, shape, seed) for path, shape in paths.items()})
