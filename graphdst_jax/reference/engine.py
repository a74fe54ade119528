"""Runs the PyTorch model for a roll-out, with greedy decoding."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from graphdst_jax.arrays import (
    IGNORED,
    MAX_RANK,
    BatchCapacity,
    Candidates,
    ForcedOutputs,
    Inputs,
    Predictions,
    Updates,
)
from graphdst_jax.features.batching import collate_inputs, compute_input_capacity
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.features.layout import TokenisedTurns
from graphdst_jax.reference.decoder import Memory
from graphdst_jax.reference.model import Encoded, GraphDST, to_tensors


class TorchEngine:
    """The `Engine` of the PyTorch reference."""

    def __init__(self, module: GraphDST, batch_size: int = 32, pad_to: int | None = None) -> None:
        """With `pad_to`, turns keep their order and are padded to that length; no turn is ever cut."""
        self.module = module
        self.batch_size = batch_size
        self.pad_to = pad_to
        self._graphs = GraphBuilder(module.spec)

    @torch.inference_mode()
    def submit_turns(self, turns: TokenisedTurns, forced: ForcedOutputs) -> Callable[[], Predictions]:
        """Predict `turns` now. The returned function gives the predictions."""
        if self.module.training:
            self.module.eval()
        spec, shape = self.module.spec, turns.filled.shape
        ids, sources = (np.full((*shape, spec.decoding_steps), fill, np.int32) for fill in (spec.eos_id, 0))
        result = Predictions(np.zeros(shape, np.int32), np.zeros(shape, np.float32), ids, sources)
        for capacity, rows in self.iterate_batches(turns):
            encoded = self.encode_inputs(collate_inputs(turns.take(rows), self._graphs, capacity))
            probabilities = encoded.operation_logits[: len(rows)].float().softmax(-1).cpu().numpy()
            operations = np.where(forced.operations[rows] == IGNORED, probabilities.argmax(-1), forced.operations[rows])
            result.operations[rows] = operations
            result.confidences[rows] = np.take_along_axis(probabilities, operations[..., None], axis=-1)[..., 0]
            updates = Updates(*np.nonzero(operations == spec.operations.index("update")))
            if len(updates.turn):
                self._decode_values(encoded, updates, rows, forced, result)
        return lambda: result

    @torch.inference_mode()
    def search_values(self, turn: TokenisedTurns, slot: int, choices: Int[np.ndarray, "candidate step"]) -> Candidates:
        """See `Engine.search_values`."""
        encoded = self.encode_inputs(collate_inputs(turn, self._graphs, compute_input_capacity(turn, self._graphs)))
        updates = to_tensors(Updates(np.zeros(len(choices), int), np.full(len(choices), slot)), self.module.device)
        start = self.module.start_decoding(encoded, updates)
        columns, _ = self._decode_greedy_tokens(*start, choices.shape[1], True, to_tensors(choices, self.module.device))
        columns[1][:, 0] *= encoded.operation_logits[0, slot].softmax(-1)[self.module.spec.operations.index("update")]
        return Candidates(*(column.cpu().numpy() for column in columns))

    def warm_up(self) -> None:
        """Eager PyTorch compiles nothing."""

    def iterate_batches(self, turns: TokenisedTurns) -> Iterator[tuple[BatchCapacity, Int[np.ndarray, "row"]]]:
        """Each batch's capacity and its rows of `turns`."""
        order = np.arange(len(turns.lengths)) if self.pad_to else np.argsort(turns.lengths, kind="stable")
        for rows in np.split(order, range(self.batch_size, len(order), self.batch_size)):
            capacity = compute_input_capacity(turns.take(rows), self._graphs)
            yield capacity._replace(length=max(capacity.length, self.pad_to or 0)), rows

    def encode_inputs(self, inputs: Inputs) -> Encoded:
        """Run the encoder on NumPy inputs."""
        return self.module.encode(to_tensors(inputs, self.module.device))

    def decode_updates(self, encoded: Encoded, updates: Updates, length: int, stop_at_eos: bool) -> list[Tensor]:
        """Each update's token ids, their probabilities and their sources, for up to `length` steps."""
        updates = to_tensors(updates, self.module.device)
        if not self.module.spec.carry_decoder_state:
            return self._decode_greedy_tokens(*self.module.start_decoding(encoded, updates), length, stop_at_eos)[0]
        states, rows = encoded.pooled.clone(), []
        for turn, slot in zip(updates.turn[:, None], updates.slot[:, None], strict=True):
            memory, gru_input, _ = self.module.start_decoding(encoded, Updates(turn, slot))
            columns, states[turn] = self._decode_greedy_tokens(
                memory, gru_input, states[turn], length, stop_at_eos=False
            )
            rows.append(columns)
        return [torch.cat(column) for column in zip(*rows, strict=True)]

    def _decode_values(
        self,
        encoded: Encoded,
        updates: Updates,
        rows: Int[np.ndarray, "row"],
        forced: ForcedOutputs,
        result: Predictions,
    ) -> None:
        spec, turn, slot = self.module.spec, rows[updates.turn], updates.slot
        lengths = forced.value_lengths[turn, slot]
        is_forced = bool((lengths != IGNORED).all())
        columns = self.decode_updates(
            encoded, updates, int(lengths.max()) if is_forced else spec.decoding_steps, not is_forced
        )
        ids, probabilities, sources = (column.cpu().numpy() for column in columns)
        result.value_ids[turn, slot, : ids.shape[1]] = ids
        result.copied_from[turn, slot, : ids.shape[1]] = sources
        is_eos = ids == spec.eos_id
        result.confidences[turn, slot] *= probabilities.prod(axis=1, where=is_eos.cumsum(axis=1) == is_eos)

    def _decode_greedy_tokens(
        self,
        memory: Memory,
        gru_input: Float[Tensor, "update hidden"],
        state: Float[Tensor, "update hidden"],
        length: int,
        stop_at_eos: bool,
        choices: Int[Tensor, "update step"] | None = None,
    ) -> tuple[list[Tensor], Float[Tensor, "update hidden"]]:
        decoder, outputs = self.module.decoder, []
        ended = torch.zeros(len(gru_input), dtype=torch.bool, device=gru_input.device)
        for index in range(length):
            step = decoder.take_step(memory, gru_input, state)
            distribution = decoder.compute_distribution(memory, step)
            probabilities, ids = distribution.max(-1)
            if choices is not None:
                choice = choices[:, index, None]
                ranked = distribution.topk(MAX_RANK).indices.gather(1, (-choice - 1).clamp(min=0))
                ids = torch.where(choice >= 0, choice, ranked)[:, 0]
                probabilities = distribution.gather(1, ids[:, None])[:, 0]
            # A token that is nowhere in the input comes out as position 0, [CLS], which is part of no text.
            holds_token = (memory.input_ids == ids[:, None]) & memory.attention_mask
            outputs.append((ids, probabilities.float(), step.attention.masked_fill(~holds_token, -1).argmax(-1)))
            gru_input, state = self.module.words(ids), step.state
            ended |= ids == self.module.spec.eos_id
            if stop_at_eos and ended.all():
                break
        return [torch.stack(column, dim=1) for column in zip(*outputs, strict=True)], state
