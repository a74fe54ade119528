"""The whole model: the graph-enhanced encoder, the two heads and the decoder."""

import functools
import pkgutil
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from graphdst_jax.arrays import Batch, Graph, Inputs, Targets
from graphdst_jax.model.bert import Bert, Hidden
from graphdst_jax.model.decoder import Decoder, EncoderOutput, init_decoder
from graphdst_jax.model.fusion import GraphBlockOutput, StateGraph, compute_graph_readout, gather_slot_states
from graphdst_jax.model.layers import apply_affine, apply_dropout, declare_embedding, init_affine, look_up_small_table
from graphdst_jax.model.masked_language import MaskedLanguageHead
from graphdst_jax.model.numerics import FLOAT32, Numerics
from graphdst_jax.model.parameters import (
    MASKED_LANGUAGE_HEAD,
    get_word_embedding,
)
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.trees import Params


class Encoded(NamedTuple):
    """The results of the encoder and the two heads."""

    operation_logits: Float[Array, "turn slot operation"]
    domain_logits: Float[Array, "turn domain"] | None
    encoder_output: EncoderOutput
    # For inspection. Under jit they cost nothing unless they are used.
    hidden_states: list[Hidden]  # the embeddings, then each block's output
    fusions: list[GraphBlockOutput]
    graph_attention: Float[Array, "turn query node"] | None


class Outputs(NamedTuple):
    """The results of `apply`."""

    encoded: Encoded
    value_log_probabilities: Float[Array, "value_token"]  # of `targets.target_token_indices`
    masked_logits: Any = None  # [turn, masked, maskable], if the batch has masked tokens


class GraphDST(nn.Module):
    """The model as a Linen module. Dropout is on exactly when it is applied with `rngs={"dropout": key}`."""

    spec: ModelSpec
    numerics: Numerics = Numerics()
    custom_layer: type[nn.Module] | None = None  # a field, so that a layer redefined in a notebook is compiled afresh

    def __post_init__(self) -> None:
        if self.custom_layer is None and (name := self.spec.options.graph.custom_layer):
            self.custom_layer = pkgutil.resolve_name(name)  # imported already, where the user named it
        super().__post_init__()

    def setup(self) -> None:
        """Declare the submodules and parameters."""
        spec, options, width = self.spec, self.spec.options, self.spec.bert.hidden_size
        self.bert = Bert(spec.bert, self.numerics, options.dropout, options.attention_dropout)
        if options.layout == "compact":
            self.e_slots = declare_embedding(self, "slot_embeddings", len(spec.schema.slots), width)
        if options.graph.enabled:
            self.graph = StateGraph(spec, self.numerics, self.custom_layer)
        self.operation_head = self.param("operation_head", init_affine, width, len(spec.operations))
        if spec.turn_domains:
            self.domain_head = self.param("domain_head", init_affine, width, len(spec.turn_domains))
        self.decoder_weights = self.param("decoder", init_decoder, width, options.graph.enabled)

    def __call__(self, batch: Batch) -> Outputs:
        encoded = self.encode(batch.inputs)
        targets, decoder = batch.targets, self.build_decoder(encoded.encoder_output)
        tokens = targets.values
        if batch.teacher_forced is not None:
            tokens = jax.lax.cond(
                batch.teacher_forced, lambda: targets.values, lambda: decoder.generate_feedback_tokens(targets)
            )
        drop_inputs = functools.partial(apply_dropout, self, rate=self.spec.options.dropout)
        return Outputs(encoded, decoder.compute_target_log_probabilities(targets, tokens, drop_inputs))

    def encode(self, inputs: Inputs) -> Encoded:
        """Run the graph-enhanced encoder and the two heads."""
        inputs = jax.tree.map(jnp.asarray, inputs)
        options = self.spec.options
        fusions: list[GraphBlockOutput] = []

        def fuse_graph(context: Hidden) -> Hidden:
            fusions.append(self.graph(len(fusions), context, inputs))
            return fusions[-1].context

        hidden_states, pooled = self.bert(
            inputs.input_ids,
            inputs.token_type_ids,
            inputs.attention_mask,
            look_up_small_table(self.e_slots, inputs.token_slots, self.numerics)
            if options.layout == "compact"
            else 0.0,
            dict.fromkeys(self.spec.graph_blocks, fuse_graph),
        )
        hidden = hidden_states[-1]
        slots = gather_slot_states(hidden, inputs.slot_positions)
        queries = hidden[:, :1] if options.graph.query == "cls" else slots
        graph, graph_attention = compute_graph_readout(queries, fusions[-1]) if fusions else (None, None)
        return Encoded(
            self._apply_head(self.operation_head, slots),
            self._apply_head(self.domain_head, pooled) if self.spec.turn_domains else None,
            EncoderOutput(inputs.input_ids, inputs.attention_mask, hidden, pooled, slots, graph),
            hidden_states,
            fusions,
            graph_attention,
        )

    def compute_value_distributions(
        self, encoder_output: EncoderOutput, targets: Targets
    ) -> Float[Array, "update step vocabulary"]:
        """Eq. 3 at every step, under teacher forcing."""
        return self.build_decoder(encoder_output).compute_distributions(targets)

    def build_decoder(self, encoder_output: EncoderOutput) -> Decoder:
        """Bind the decoder's weights and the shared word embedding to an encoded batch."""
        words = get_word_embedding(self.variables["params"])
        return Decoder(self.decoder_weights, jnp.asarray(words), encoder_output, self.numerics, self.spec.output_ids)

    def _apply_head(self, head: Params, x: Float[Array, "*batch width"]) -> Float[Array, "*batch class"]:
        return apply_affine(head, apply_dropout(self, x, self.spec.options.dropout), FLOAT32)


def init(spec: ModelSpec, key: Array) -> Params:
    """Initialise the parameters: weights from N(0, 0.02), biases of zero and scales of one."""
    tokens, slots = jnp.zeros((1, 1), jnp.int32), jnp.zeros((1, len(spec.schema.slots)), jnp.int32)
    padding_graph = Graph(tokens[0], tokens[0], tokens[0], tokens[0], jnp.array([0, 1]), jnp.array([0, 1]))
    inputs = Inputs(
        input_ids=tokens,
        token_type_ids=tokens,
        attention_mask=tokens == 0,
        token_slots=tokens,
        slot_positions=slots,
        filled=slots != 0,
        graph=padding_graph,
    )
    return GraphDST(spec).init(key, inputs, method=GraphDST.encode)["params"]


def get_parameter_shapes(spec: ModelSpec) -> Params:
    """The parameter tree of `spec`, with shapes and dtypes as leaves."""
    return _trace_parameter_shapes(GraphDST(spec))


@functools.cache
def _trace_parameter_shapes(model: GraphDST) -> Params:
    return jax.eval_shape(lambda: init(model.spec, jax.random.key(0)))


def apply(
    spec: ModelSpec,
    params: Params,
    batch: Batch,
    dropout_key: Array | None = None,
    numerics: Numerics = Numerics(),
) -> Outputs:
    """Run the model on a labelled batch.

    Args:
        spec: The architecture. It is hashable, for use as a static argument.
        params: From `init`, or `Model.params`. A batch with masked tokens also needs `draw_masked_language_head`'s.
        batch: From `make_batch`. Outputs for its padding are finite and meaningless.
        dropout_key: Enables dropout.
        numerics: The dtype and attention kernel.
    """
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    outputs = cast(Outputs, GraphDST(spec, numerics).apply({"params": params}, batch, rngs=rngs))
    if (masked := batch.targets.masked) is None:
        return outputs
    words = jnp.asarray(get_word_embedding(params))[masked.maskable_ids]
    head, hidden = {"params": params[MASKED_LANGUAGE_HEAD]}, outputs.encoded.encoder_output.hidden
    return outputs._replace(masked_logits=MaskedLanguageHead(numerics).apply(head, hidden, masked, words))
