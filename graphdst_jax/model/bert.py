"""BERT with FlaxBert's parameter tree, and a hook after each block's self-attention."""

import functools
from collections.abc import Callable, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from graphdst_jax.config import EncoderConfig
from graphdst_jax.model.attention import compute_attention, compute_cudnn_attention, is_cudnn_compatible
from graphdst_jax.model.layers import (
    apply_affine,
    apply_dense,
    apply_dropout,
    apply_layer_norm,
    declare_embedding,
    init_affine,
    look_up_embeddings,
    look_up_small_table,
)
from graphdst_jax.model.numerics import Numerics
from graphdst_jax.utils.trees import Params

Hidden = Float[Array, "turn token width"]
Mask = Bool[Array, "turn token"]
Fusion = Callable[[Hidden], Hidden]

PROJECTIONS = ("query", "key", "value")
JOINT_PROJECTION = "query_key_value"  # replaces PROJECTIONS in parameters prepared for inference; never stored


class _EncoderModule(nn.Module):
    size: EncoderConfig
    numerics: Numerics
    dropout_rate: float = 0.0
    attention_dropout_rate: float = 0.0

    @nn.nowrap
    def create_submodule(self, kind: type["_EncoderModule"], name: str) -> Callable:
        return kind(self.size, self.numerics, self.dropout_rate, self.attention_dropout_rate, name=name)


class Embeddings(_EncoderModule):
    """The normalised sum of word, position, token type and `extra` embeddings."""

    @nn.compact
    def __call__(
        self, ids: Int[Array, "turn token"], segments: Int[Array, "turn token"], extra: Hidden | float
    ) -> Hidden:
        width = self.size.hidden_size
        words = declare_embedding(self, "word_embeddings", self.size.vocab_size, width)
        positions = declare_embedding(self, "position_embeddings", self.size.max_position_embeddings, width)
        types = declare_embedding(self, "token_type_embeddings", self.size.type_vocab_size, width)
        x = (
            look_up_embeddings(words, ids)
            + positions[: ids.shape[1]]
            + look_up_small_table(types, segments, self.numerics)
            + extra
        )
        return apply_dropout(
            self, apply_layer_norm(self, x, self.size.layer_norm_eps, self.numerics), self.dropout_rate
        )


class SelfAttention(_EncoderModule):
    """Eq. 6 and 7: the concatenated heads."""

    @nn.compact
    def __call__(self, x: Hidden, mask: Mask) -> Hidden:
        by_head = (*x.shape[:2], self.size.num_attention_heads, -1)
        projected = apply_affine(self._get_projection(x.shape[-1]), x, self.numerics)
        q, k, v = (array.reshape(by_head) for array in jnp.split(projected, 3, axis=-1))
        has_dropout = self.attention_dropout_rate and self.has_rng("dropout")
        if self.numerics.fused_attention and not has_dropout and is_cudnn_compatible(q):
            return compute_cudnn_attention(q, k, v, mask).reshape(x.shape)
        drop_weights = functools.partial(apply_dropout, self, rate=self.attention_dropout_rate)
        return compute_attention(q, k, v, mask, drop_weights, self.numerics).reshape(x.shape)

    def _get_projection(self, width: int) -> Params:
        if self.has_variable("params", JOINT_PROJECTION):
            return self.get_variable("params", JOINT_PROJECTION)
        return join_projections({name: self.param(name, init_affine, width, width) for name in PROJECTIONS})


def join_projections(weights: Params) -> Params:
    """Concatenate the query, key and value layers, so that one product computes all three."""
    # NumPy arrays stay on the host, where joining them compiles nothing.
    return jax.tree.map(
        lambda *arrays: arrays[0].__array_namespace__().concat(arrays, axis=-1),
        *(weights[name] for name in PROJECTIONS),
    )


def join_all_projections(params: Params) -> Params:
    """BERT's tree, with each block's query, key and value layers replaced by their concatenation."""
    if params.keys() == set(PROJECTIONS):
        return {JOINT_PROJECTION: join_projections(params)}
    return {name: join_all_projections(child) if isinstance(child, dict) else child for name, child in params.items()}


class Output(_EncoderModule):
    """A projection, dropout, the residual connection and layer normalisation."""

    @nn.compact
    def __call__(self, x: Float[Array, "turn token any"], residual: Hidden) -> Hidden:
        x = apply_dropout(self, apply_dense(self, "dense", x, self.size.hidden_size, self.numerics), self.dropout_rate)
        return apply_layer_norm(self, x.astype(jnp.float32) + residual, self.size.layer_norm_eps, self.numerics)


class Attention(_EncoderModule):
    """Self-attention, then `fuse` if the block is graph-enhanced, then the output projection."""

    @nn.compact
    def __call__(self, x: Hidden, mask: Mask, fuse: Fusion | None) -> Hidden:
        context = self.create_submodule(SelfAttention, "self")(x, mask)
        return self.create_submodule(Output, "output")(fuse(context) if fuse else context, x)


class Intermediate(_EncoderModule):
    """The first layer of the feed-forward network, with GELU."""

    @nn.compact
    def __call__(self, x: Hidden) -> Float[Array, "turn token intermediate"]:
        x = apply_dense(self, "dense", x, self.size.intermediate_size, self.numerics)
        return _apply_gelu(x)


@jax.checkpoint  # the backward pass then reads one array, not three
def _apply_gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Exact GELU, in float32. jax.nn.gelu's erfc is slower."""
    y = x.astype(jnp.float32)
    return (0.5 * y * (1 + jax.lax.erf(y * 2**-0.5))).astype(x.dtype)


class Block(_EncoderModule):
    """One transformer block."""

    @nn.compact
    def __call__(self, x: Hidden, mask: Mask, fuse: Fusion | None) -> Hidden:
        x = self.create_submodule(Attention, "attention")(x, mask, fuse)
        return self.create_submodule(Output, "output")(self.create_submodule(Intermediate, "intermediate")(x), x)


class Blocks(_EncoderModule):
    """All blocks. It returns its input, followed by each block's output."""

    @nn.compact
    def __call__(self, x: Hidden, mask: Mask, fusions: Mapping[int, Fusion]) -> list[Hidden]:
        states = [x]
        for index in range(self.size.num_hidden_layers):
            # A fusion reaches into another module, which a rematerialised block may not do.
            kind = nn.remat(Block) if self.numerics.remat and index not in fusions else Block
            states.append(self.create_submodule(kind, str(index))(states[-1], mask, fusions.get(index)))
        return states


class Encoder(_EncoderModule):
    """A level of FlaxBert's parameter tree, around `Blocks`."""

    @nn.compact
    def __call__(self, x: Hidden, mask: Mask, fusions: Mapping[int, Fusion]) -> list[Hidden]:
        return self.create_submodule(Blocks, "layer")(x, mask, fusions)


class Pooler(_EncoderModule):
    """A tanh layer on [CLS]."""

    @nn.compact
    def __call__(self, x: Hidden) -> Float[Array, "turn width"]:
        return jnp.tanh(apply_dense(self, "dense", x[:, 0], self.size.hidden_size, self.numerics).astype(jnp.float32))


class Bert(_EncoderModule):
    """Embeddings, blocks and pooler."""

    @nn.compact
    def __call__(
        self,
        ids: Int[Array, "turn token"],
        segments: Int[Array, "turn token"],
        mask: Mask,
        extra_embeddings: Hidden | float = 0.0,
        fusions: Mapping[int, Fusion] | None = None,
    ) -> tuple[list[Hidden], Float[Array, "turn width"]]:
        """The embeddings followed by each block's output, and the pooled [CLS]. `fusions` is by block index."""
        embedded = self.create_submodule(Embeddings, "embeddings")(ids, segments, extra_embeddings)
        states = self.create_submodule(Encoder, "encoder")(embedded, mask, fusions or {})
        return states, self.create_submodule(Pooler, "pooler")(states[-1])
