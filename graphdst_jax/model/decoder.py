"""The GRU copy decoder (Eq. 1 to 4). It computes flat lists of rows, each for one step of one update."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from graphdst_jax.arrays import IGNORED, MAX_RANK, Targets, Updates
from graphdst_jax.model.layers import apply_affine, init_affine, look_up_embeddings
from graphdst_jax.model.numerics import MASKED, Numerics
from graphdst_jax.utils.trees import Params

Rows = Float[Array, "row width"]


class EncoderOutput(NamedTuple):
    """All that the decoder reads of the encoder."""

    ids: Int[Array, "turn token"]
    mask: Bool[Array, "turn token"]
    hidden: Float[Array, "turn token width"]  # H^L
    pooled: Float[Array, "turn width"]  # the GRU's initial state
    slots: Float[Array, "turn slot width"]  # the GRU's first input
    graph: Float[Array, "turn query width"] | None  # Eq. 5, for [CLS] or for each slot


class DecodingState(NamedTuple):
    """The carry of greedy decoding, and its result. An update's columns after its last step are zero."""

    step: Int[Array, ""]
    is_running: Bool[Array, "update"]
    gru_input: Float[Array, "update width"]
    gru_state: Float[Array, "update width"]
    ids: Int[Array, "update step"]
    probabilities: Float[Array, "update step"]
    copied_from: Int[Array, "update step"]  # the most attended input position that holds the token


def init_decoder(key: Array, width: int, with_graph: bool) -> Params:
    """Initialise the GRU and the copy gate."""
    keys = jax.random.split(key, 4)
    return {
        "gru_input": init_affine(keys[0], width, 3 * width),
        "gru_state": init_affine(keys[1], width, 3 * width),
        "gate": init_affine(keys[2], 3 * width, 1),
    } | ({"graph_gate": init_affine(keys[3], width, 1, bias=False)} if with_graph else {})


@dataclasses.dataclass
class Decoder:
    """The decoder's weights, bound to one encoded batch. `updates` gives the turn and slot of each row."""

    weights: Params
    words: Float[Array, "vocabulary width"]  # W_e, shared with the encoder
    encoded: EncoderOutput
    numerics: Numerics
    output_ids: tuple[int, ...] | None = None  # the tokens of Eq. 1, sorted; any token of the input can be copied

    def __post_init__(self) -> None:
        self._output_ids = jnp.arange(len(self.words)) if self.output_ids is None else jnp.array(self.output_ids)
        self._output_words = self.words if self.output_ids is None else self.words[self._output_ids]
        # Eq. 4 reads the context vector through one weight vector, so the tokens are projected before they are mixed.
        self._input_gate, self._state_gate, context_gate = jnp.split(self.weights["gate"]["kernel"][:, 0], 3)
        self._token_gates = (self.encoded.hidden * context_gate).sum(axis=-1)

    def step_gru(self, state: Rows, projected_input: Float[Array, "row 3*width"]) -> Rows:
        """One step of PyTorch's GRU, which has two more biases than Flax's."""
        projected_state = apply_affine(self.weights["gru_state"], state, self.numerics)
        input_r, input_z, input_n = jnp.split(projected_input.astype(jnp.float32), 3, axis=-1)
        state_r, state_z, state_n = jnp.split(projected_state.astype(jnp.float32), 3, axis=-1)
        reset, keep = jax.nn.sigmoid(input_r + state_r), jax.nn.sigmoid(input_z + state_z)
        return keep * state + (1 - keep) * jnp.tanh(input_n + reset * state_n)

    def compute_vocabulary_logits(self, states: Rows) -> Float[Array, "row output"]:
        """Eq. 1, before the softmax."""
        return self.numerics.einsum_to_float32(
            "vd,nd->vn", self._output_words, states
        ).T  # a CPU packs the right operand

    def compute_copy_attention(self, updates: Updates, states: Rows) -> Float[Array, "row token"]:
        """Eq. 2, as logarithms. One product against all turns costs less than copying H^L for each row."""
        turn_count, length, width = self.encoded.hidden.shape
        scores = self.numerics.einsum_to_float32("nd,td->nt", states, self.encoded.hidden.reshape(-1, width))
        scores = scores.reshape(-1, turn_count, length)[jnp.arange(len(states)), updates.turn]
        return jax.nn.log_softmax(jnp.where(self.encoded.mask[updates.turn], scores, MASKED))

    def compute_gate_logit(
        self, updates: Updates, inputs: Rows, states: Rows, copy: Float[Array, "row token"]
    ) -> Float[Array, "row"]:
        """Eq. 4, before the sigmoid. Alpha weighs the vocabulary."""
        logit = (inputs * self._input_gate + states * self._state_gate).sum(axis=-1) + self.weights["gate"]["bias"]
        logit += (copy * self._token_gates[updates.turn]).sum(axis=-1)
        if self.encoded.graph is None:
            return logit
        graph = self.encoded.graph[updates.turn, updates.slot % self.encoded.graph.shape[1]]
        return logit + (graph * self.weights["graph_gate"]["kernel"][:, 0]).sum(axis=-1)

    def compute_distributions(self, targets: Targets) -> Float[Array, "update step vocabulary"]:
        """Eq. 3 in full, under teacher forcing."""
        updates, inputs, states = self._unroll_gru(targets.updates, targets.values, jnp.arange(targets.values.size))
        return self._mix_distributions(updates, inputs, states)[0].reshape(*targets.values.shape, -1)

    def compute_target_log_probabilities(
        self, targets: Targets, fed_tokens: Int[Array, "update step"], apply_dropout: Callable[[Rows], Rows]
    ) -> Float[Array, "value_token"]:
        """Eq. 3 at `targets.target_token_indices` alone, with `fed_tokens` as the decoder's previous outputs."""
        updates, inputs, states = self._unroll_gru(
            targets.updates, fed_tokens, targets.target_token_indices, apply_dropout
        )
        target = jnp.asarray(targets.values).ravel()[targets.target_token_indices, None]
        log_copy = self.compute_copy_attention(updates, states)
        gate = self.compute_gate_logit(updates, inputs, states, jnp.exp(log_copy))
        copied = jax.nn.logsumexp(jnp.where(self.encoded.ids[updates.turn] == target, log_copy, MASKED), axis=-1)
        logits = self.compute_vocabulary_logits(states)
        # A select, whose gradient fuses with the softmax's; a gather's would be a scatter into another such array.
        is_target = self._output_ids == target
        generated = jnp.where(is_target, logits, 0).sum(axis=-1) - jax.nn.logsumexp(logits, axis=-1)
        if self.output_ids is not None:
            generated = jnp.where(is_target.any(axis=-1), generated, MASKED)
        mixed = jnp.logaddexp(jax.nn.log_sigmoid(gate) + generated, jax.nn.log_sigmoid(-gate) + copied)
        return jnp.where(mixed > MASKED / 2, mixed, 0)  # masking can hide a token that only copying gives

    def select_next_token(
        self, updates: Updates, inputs: Rows, states: Rows
    ) -> tuple[Int[Array, "row"], Float[Array, "row"], Int[Array, "row"]]:
        """Eq. 3's most probable token, its probability and its source. It is in the input or is Eq. 1's argmax."""
        ids, copy = self.encoded.ids[updates.turn], jnp.exp(self.compute_copy_attention(updates, states))
        alpha = jax.nn.sigmoid(self.compute_gate_logit(updates, inputs, states, copy))[:, None]
        logits = self.compute_vocabulary_logits(states)
        top = logits.max(axis=-1, keepdims=True)
        # On a CPU, two plain reductions take a fraction of argmax's time.
        words = jnp.arange(logits.shape[-1], dtype=jnp.float32)
        best_word = jnp.where(logits == top, words, words[-1]).min(axis=-1, keepdims=True).astype(jnp.int32)
        candidates = columns = jnp.concatenate([ids, best_word], axis=1)
        if self.output_ids is not None:
            candidates = jnp.concatenate([ids, self._output_ids[best_word]], axis=1)
            columns = jnp.searchsorted(self._output_ids, candidates, method="scan_unrolled").clip(max=len(words) - 1)
        total = jnp.exp(logits - top).sum(axis=-1, keepdims=True)
        generated = jnp.exp(jnp.take_along_axis(logits, columns, axis=1) - top) / total
        if self.output_ids is not None:
            generated *= self._output_ids[columns] == candidates
        copied = jnp.where(candidates[..., None] == ids[:, None], copy[:, None], 0).sum(axis=-1)
        probabilities = alpha * generated + (1 - alpha) * copied
        token = jnp.take_along_axis(candidates, probabilities.argmax(axis=-1, keepdims=True), axis=1)
        return token[:, 0], probabilities.max(axis=-1), jnp.where(ids == token, copy, -1).argmax(axis=-1)

    def select_chosen_token(
        self, updates: Updates, inputs: Rows, states: Rows, choices: Int[Array, "row"]
    ) -> tuple[Int[Array, "row"], Float[Array, "row"], Int[Array, "row"]]:
        """Like `select_next_token`, for a choice that is a token, or -k for the k-th most probable one."""
        distributions, copy = self._mix_distributions(updates, inputs, states)
        ranked = jnp.take_along_axis(jax.lax.top_k(distributions, MAX_RANK)[1], (-choices[:, None] - 1).clip(0), axis=1)
        token = jnp.where(choices[:, None] >= 0, choices[:, None], ranked)
        source = jnp.where(self.encoded.ids[updates.turn] == token, copy, -1).argmax(axis=-1)
        return token[:, 0], jnp.take_along_axis(distributions, token, axis=1)[:, 0], source

    def decode_greedy_tokens(
        self,
        updates: Updates,
        initial_states: Float[Array, "update width"],
        step_counts: Int[Array, "update"],
        stop_ids: Int[Array, "update"] | int,
        max_steps: int,
        choices: Int[Array, "update step"] | None = None,
    ) -> DecodingState:
        """Decode each update until it has taken its `step_counts` or generated its `stop_ids`.

        `choices` overrides the most probable token, as in `select_chosen_token`.
        """

        def take_step(carry: DecodingState) -> DecodingState:
            projected = apply_affine(self.weights["gru_input"], carry.gru_input, self.numerics)
            state = self.step_gru(carry.gru_state, projected)
            token, probability, source = (
                self.select_next_token(updates, carry.gru_input, state)
                if choices is None
                else self.select_chosen_token(updates, carry.gru_input, state, choices[:, carry.step])
            )
            is_written = carry.is_running[:, None] & (jnp.arange(max_steps) == carry.step)
            return DecodingState(
                step=carry.step + 1,
                is_running=carry.is_running & (carry.step + 1 < step_counts) & (token != stop_ids),
                gru_input=look_up_embeddings(self.words, token),
                gru_state=state,
                ids=jnp.where(is_written, token[:, None], carry.ids),
                probabilities=jnp.where(is_written, probability[:, None], carry.probabilities),
                copied_from=jnp.where(is_written, source[:, None], carry.copied_from),
            )

        zeros = jnp.zeros((len(step_counts), max_steps), jnp.int32)
        initial = DecodingState(
            step=jnp.int32(0),
            is_running=step_counts > 0,
            gru_input=self.encoded.slots[updates.turn, updates.slot].astype(jnp.float32),
            gru_state=initial_states,
            ids=zeros,
            probabilities=zeros.astype(jnp.float32),
            copied_from=zeros,
        )
        return jax.lax.while_loop(lambda carry: carry.is_running.any(), take_step, initial)

    def generate_feedback_tokens(self, targets: Targets) -> Int[Array, "update step"]:
        """The tokens that the decoder would feed itself. A value's last token is never fed, so it is not generated."""
        frozen = Decoder(
            *jax.lax.stop_gradient((self.weights, self.words, self.encoded)), self.numerics, self.output_ids
        )
        states, max_steps = frozen.encoded.pooled[targets.updates.turn], targets.values.shape[1]
        return frozen.decode_greedy_tokens(targets.updates, states, targets.value_lengths - 1, IGNORED, max_steps).ids

    def _mix_distributions(
        self, updates: Updates, inputs: Rows, states: Rows
    ) -> tuple[Float[Array, "row vocabulary"], Float[Array, "row token"]]:
        """Eq. 3 and Eq. 2."""
        copy = jnp.exp(self.compute_copy_attention(updates, states))
        alpha = jax.nn.sigmoid(self.compute_gate_logit(updates, inputs, states, copy))[:, None]
        generated = alpha * jax.nn.softmax(self.compute_vocabulary_logits(states))
        if self.output_ids is not None:
            generated = jnp.zeros((len(states), len(self.words))).at[:, self._output_ids].set(generated)
        rows = jnp.arange(len(states))[:, None]
        return generated.at[rows, self.encoded.ids[updates.turn]].add((1 - alpha) * copy), copy

    def _unroll_gru(
        self,
        updates: Updates,
        tokens: Int[Array, "update step"],
        token_indices: Int[Array, "row"],
        apply_dropout: Callable[[Rows], Rows] = lambda inputs: inputs,
    ) -> tuple[Updates, Rows, Rows]:
        """The update, input and state at each of `token_indices`, which index the flattened `tokens`."""
        update_count, step_count = tokens.shape
        update, step = jnp.divmod(token_indices, step_count)
        rows = Updates(*(jnp.asarray(column)[update] for column in updates))
        previous = look_up_embeddings(self.words, jnp.asarray(tokens)[update, step - 1])
        inputs = apply_dropout(jnp.where(step[:, None] == 0, self.encoded.slots[rows.turn, rows.slot], previous))
        projected = apply_affine(self.weights["gru_input"], inputs, self.numerics)
        step = jnp.where(token_indices == IGNORED, step_count, step)
        by_step = jnp.zeros((step_count, update_count, projected.shape[-1]), projected.dtype)

        def take_step(state: Array, projected_input: Array) -> tuple[Array, Array]:
            state = self.step_gru(state, projected_input)
            return state, state

        by_step = by_step.at[step, update].add(projected, mode="drop")
        _, states = jax.lax.scan(take_step, self.encoded.pooled[updates.turn], by_step)
        return rows, inputs, states.at[step, update].get(mode="fill", fill_value=0)
