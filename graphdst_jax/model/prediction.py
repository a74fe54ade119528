"""Inference as one pure function: encode, choose the operations, select the updates and decode their values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from graphdst_jax.arrays import IGNORED, Candidates, ForcedOutputs, Inputs, Predictions, Updates
from graphdst_jax.model.decoder import Decoder
from graphdst_jax.model.graphdst import Encoded, GraphDST
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.trees import Params


class _SelectionState(NamedTuple):
    is_pending: Bool[Array, "turn slot"]
    initial_states: Float[Array, "turn width"]
    predictions: Predictions


def predict_batch(
    model: GraphDST, params: Params, inputs: Inputs, forced: ForcedOutputs, update_capacity: int
) -> Predictions:
    """Predict every turn of `inputs`. Any number of updates is decoded, in chunks of `update_capacity`."""
    bound, operation_names = model.bind({"params": params}), model.spec.operations
    encoded = bound.encode(inputs)
    probabilities = jax.nn.softmax(encoded.operation_logits)
    operations = jnp.where(forced.operations == IGNORED, probabilities.argmax(axis=-1), forced.operations)
    is_update = (operations == operation_names.index("update")) & inputs.attention_mask[:, :1]
    zeros = jnp.zeros((*operations.shape, model.spec.decoding_steps), jnp.int32)
    predictions = Predictions(
        operations=operations,
        confidences=jnp.take_along_axis(probabilities, operations[..., None], axis=-1)[..., 0],
        value_ids=zeros,
        copied_from=zeros,
        gates=encoded.fusions[-1].gates if encoded.fusions else None,
        graph_attention=_average_graph_attention(encoded, is_update),
    )
    decoder = bound.build_decoder(encoded.encoder_output)
    return jax.lax.while_loop(
        lambda state: state.is_pending.any(),
        lambda state: _decode_chunk(model.spec, decoder, forced, update_capacity, state),
        _SelectionState(is_update, encoded.encoder_output.pooled, predictions),
    ).predictions


def search_values(
    model: GraphDST, params: Params, inputs: Inputs, slot: Int[Array, ""], choices: Int[Array, "candidate step"]
) -> Candidates:
    """Decode one slot of the first turn, once for each row of `choices`. See `Engine.search_values`."""
    bound, (count, steps) = model.bind({"params": params}), choices.shape
    encoded = bound.encode(inputs)
    output = encoded.encoder_output
    updates = Updates(jnp.zeros(count, jnp.int32), jnp.full(count, slot))
    decoded = bound.build_decoder(output).decode_greedy_tokens(
        updates, output.pooled[updates.turn], jnp.full(count, steps), model.spec.eos_id, steps, choices
    )
    update_probability = jax.nn.softmax(encoded.operation_logits[0, slot])[model.spec.operations.index("update")]
    return Candidates(decoded.ids, decoded.probabilities.at[:, 0].multiply(update_probability), decoded.copied_from)


def _decode_chunk(
    spec: ModelSpec, decoder: Decoder, forced: ForcedOutputs, update_capacity: int, state: _SelectionState
) -> _SelectionState:
    turn_count = len(state.is_pending)
    if spec.carry_decoder_state:  # an update starts from the last state of its turn's previous update
        turn = jnp.where(state.is_pending.any(axis=1), jnp.arange(turn_count), turn_count)
        slot = state.is_pending.argmax(axis=1)
    else:
        turn, slot = jnp.nonzero(state.is_pending, size=update_capacity, fill_value=(turn_count, 0))
    # Padding has `turn` out of range, so its writes are dropped.
    updates = Updates(jnp.minimum(turn, turn_count - 1), slot)
    lengths = jnp.asarray(forced.value_lengths)[updates]
    step_counts = jnp.where(turn < turn_count, jnp.where(lengths == IGNORED, spec.decoding_steps, lengths), 0)
    stop_ids = IGNORED if spec.carry_decoder_state else jnp.where(lengths == IGNORED, spec.eos_id, IGNORED)
    decoded = decoder.decode_greedy_tokens(
        updates, state.initial_states[updates.turn], step_counts, stop_ids, spec.decoding_steps
    )
    is_decoded = jnp.arange(spec.decoding_steps) < step_counts[:, None]
    ids = jnp.where(is_decoded, decoded.ids, spec.eos_id)
    is_counted = is_decoded & ((ids == spec.eos_id).cumsum(axis=1) == (ids == spec.eos_id))
    value_probabilities = jnp.where(is_counted, decoded.probabilities, 1).prod(axis=1)
    previous = state.predictions
    return _SelectionState(
        is_pending=state.is_pending.at[turn, slot].set(False, mode="drop"),
        initial_states=decoded.gru_state if spec.carry_decoder_state else state.initial_states,
        predictions=previous._replace(
            confidences=previous.confidences.at[turn, slot].multiply(value_probabilities, mode="drop"),
            value_ids=previous.value_ids.at[turn, slot].set(ids, mode="drop"),
            copied_from=previous.copied_from.at[turn, slot].set(decoded.copied_from, mode="drop"),
        ),
    )


def _average_graph_attention(encoded: Encoded, is_update: Bool[Array, "turn slot"]) -> Float[Array, "turn node"] | None:
    """With a query for each slot, the mean over the updated slots, or over all if none is updated."""
    if encoded.graph_attention is None:
        return None
    if encoded.graph_attention.shape[1] == 1:
        return encoded.graph_attention[:, 0]
    is_included = is_update | ~is_update.any(axis=1, keepdims=True)
    return encoded.graph_attention.mean(axis=1, where=is_included[..., None])
