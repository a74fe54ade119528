"""The PyTorch reference twice: as SOM-DST's code runs, and tuned for a CPU."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from benchmarks.jobs import StepRunner
from graphdst_jax.arrays import Batch, Targets, Updates
from graphdst_jax.config import Config
from graphdst_jax.features.batching import round_up
from graphdst_jax.features.examples import compute_min_capacity, make_batch
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.reference.engine import TorchEngine
from graphdst_jax.reference.model import Encoded, GraphDST, from_model, to_tensors
from graphdst_jax.reference.training import make_optimiser
from graphdst_jax.runtime.devices import detect_hardware
from graphdst_jax.training.prefetch import prefetch_batches
from graphdst_jax.training.trainer import CPU_MICRO_BATCH_TOKENS, Trainer
from graphdst_jax.weights.bundle import Model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SOMDST_LENGTH = 256


class TorchSystem:
    def __init__(self, tuned: bool) -> None:
        self.tuned = tuned
        self.hardware = detect_hardware()

    def compile_ahead(self) -> None:
        """PyTorch compiles on first use."""

    def create_step_runner(self, trainer: Trainer, config: Config) -> StepRunner:
        # On a CPU, SDPA's backward pass in bf16 takes longer than all the linear layers.
        module = self.create_module(trainer.model, fused_attention=False).train()
        # On a CPU, compiled attention dropout is slower than the eager kind.
        if self.tuned and not config.model.attention_dropout:
            _compile_blocks(module)
        return _StepRunner(module, trainer, config, self.tuned)

    def create_engine(self, model: Model) -> TorchEngine:
        module = self.create_module(model)
        if not self.tuned:
            return TorchEngine(module, batch_size=1, pad_to=SOMDST_LENGTH)
        module = module.to(_get_compute_dtype()).requires_grad_(False)
        torch._inductor.config.freezing = True  # packs the weights for oneDNN
        module.encode = torch.compile(module.encode, dynamic=True)
        return TorchEngine(module, batch_size=8)

    def get_peak_device_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None

    def create_module(self, model: Model, fused_attention: bool = True) -> GraphDST:
        module = from_model(model, "sdpa" if self.tuned and fused_attention else "eager").to(DEVICE)
        if self.tuned:
            torch.set_float32_matmul_precision("high")
            module.__class__ = _OptimisedGraphDST
        return module


def _get_compute_dtype() -> torch.dtype:
    return getattr(torch, detect_hardware().choose_numerics().dtype)


def _compile_blocks(module: GraphDST) -> None:
    """Part by part, so that one compilation serves all twelve blocks."""
    for block in module.bert.encoder.layer:
        block.attention.self.compile()
        block.attention.output.compile()
        block.feed_forward_chunk = torch.compile(block.feed_forward_chunk)


class _OptimisedGraphDST(GraphDST):
    """With our decoder's savings: one GRU call, only real tokens meet the vocabulary, and nothing is scattered."""

    def compute_mean_value_loss(
        self, encoded: Encoded, targets: Targets, teacher_forced: bool = True
    ) -> Float[Tensor, ""]:
        tokens = targets.values[:, :-1]
        if not teacher_forced:
            tokens = self._generate_tokens(encoded, targets.updates, tokens.shape[1])
        return self.compute_value_loss(encoded, targets, tokens.contiguous())

    @torch.no_grad()
    def _generate_tokens(self, encoded: Encoded, updates: Updates, step_count: int) -> Tensor:
        (memory, gru_inputs, state), tokens = self.start_decoding(encoded, updates), []
        for _ in range(step_count):
            step = self.decoder.take_step(memory, gru_inputs, state)
            tokens.append(self.decoder.compute_distribution(memory, step).argmax(-1))
            gru_inputs, state = self.words(tokens[-1]), step.state
        return torch.stack(tokens, dim=1)

    def compute_value_loss(self, encoded: Encoded, targets: Targets, tokens: Tensor) -> Float[Tensor, ""]:
        """The value loss when the decoder is fed `tokens`."""
        memory, first, start = self.start_decoding(encoded, targets.updates)
        decoder, values = self.decoder, targets.values
        gru_inputs = decoder.dropout(torch.cat([first[:, None], self.words(tokens)], dim=1))
        states = decoder.gru(gru_inputs.transpose(0, 1), start[None].float())[0].transpose(0, 1)
        copy = (states @ memory.hidden.mT).masked_fill(~memory.attention_mask[:, None], -torch.inf).float().softmax(-1)
        gate = decoder.gate(torch.cat([gru_inputs, states, copy @ memory.hidden], dim=-1))[..., 0]
        if decoder.graph_gate is not None:
            gate = gate + decoder.graph_gate(memory.graph_summary)
        copied = (copy * (memory.input_ids[:, None] == values[..., None])).sum(-1)
        states, values, alpha, copied = (
            array.flatten(0, 1)[targets.target_token_indices]
            for array in (states, values, gate.float().sigmoid(), copied)
        )
        generated = torch.nn.functional.cross_entropy(states @ memory.words.T, values, reduction="none").neg().exp()
        real = targets.target_token_indices >= 0
        return -((alpha * generated + (1 - alpha) * copied).log() * real).sum() / real.sum().clamp(min=1)


class _StepRunner:
    def __init__(self, module: GraphDST, trainer: Trainer, config: Config, tuned: bool) -> None:
        self._module, self._batches, self._config, self._tuned = module, trainer.batches, config, tuned
        self._graphs = GraphBuilder(module.spec)
        total = trainer.batches.total_steps
        self._optimiser, self._scheduler = make_optimiser(module, config.optimiser, total, fused=tuned or None)

    def iterate_device_batches(self, steps: list[int]) -> Iterable[object]:
        return prefetch_batches(lambda step: list(self._iterate_micro_batches(step)), steps)

    def _iterate_micro_batches(self, step: int) -> Iterator[tuple[Batch, Float[Tensor, "3"]]]:
        """The step's very turns. PyTorch takes any shape, so each micro-batch is trimmed to what it holds."""
        examples, teacher_forced = self._batches.build_augmented_examples(step)
        lengths = examples.turns.lengths
        count = max(1, round(lengths.sum() / CPU_MICRO_BATCH_TOKENS)) if DEVICE == "cpu" else 1
        all_tokens = max(1, examples.value_lengths[examples.value_rows].sum())
        for rows in np.array_split(lengths.argsort(), count):
            part = examples.take(rows)
            value_lengths = part.value_lengths[part.value_rows]
            shape = compute_min_capacity(part, self._graphs)
            shape = shape._replace(length=round_up(shape.length, 8) if self._tuned else SOMDST_LENGTH)
            batch = make_batch(part._replace(values=part.values[:, : max(2, value_lengths.max())]), self._graphs, shape)
            turns, weights = len(rows) / len(lengths), self._config.train.loss
            shares = turns * weights.operation, value_lengths.sum() / all_tokens * weights.value, turns * weights.domain
            yield to_tensors(batch._replace(teacher_forced=teacher_forced), DEVICE), torch.tensor(shares, device=DEVICE)

    def run_step(self, batch: Any) -> None:
        for micro_batch, shares in batch:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=self._tuned and _get_compute_dtype() == torch.bfloat16):
                losses = self._module.compute_losses(micro_batch)
            (losses * shares).sum().backward()
        if self._config.optimiser.clip_norm:
            torch.nn.utils.clip_grad_norm_(self._module.parameters(), self._config.optimiser.clip_norm, foreach=True)
        self._optimiser.step()
        self._scheduler.step()
        self._optimiser.zero_grad()

    def wait_for_device(self) -> None:
        synchronise_device()


def synchronise_device() -> None:
    """Wait for the GPU's queued work, if there is a GPU."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
