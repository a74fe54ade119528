"""PyTorch as an expert runs it on a GPU: static shapes, torch.compile, CUDA graphs and fused AdamW."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Int

from benchmarks.cuda_graphs import GraphRunner
from benchmarks.torch_systems import DEVICE, TorchSystem, synchronise_device
from graphdst_jax.arrays import Batch, BatchCapacity, Inputs, Updates
from graphdst_jax.config import Config
from graphdst_jax.features.batching import resize_axis
from graphdst_jax.features.examples import make_batch
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.features.layout import TokenisedTurns
from graphdst_jax.inference.batch_planning import BatchPlanner
from graphdst_jax.reference.engine import TorchEngine
from graphdst_jax.reference.model import Encoded, GraphDST
from graphdst_jax.reference.training import make_optimiser
from graphdst_jax.runtime.devices import Hardware
from graphdst_jax.training.prefetch import prefetch_batches
from graphdst_jax.training.trainer import Trainer
from graphdst_jax.utils.buffers import PackedTree, pack_tree
from graphdst_jax.weights.bundle import Model

_SHORT_VALUE_STEPS = 8  # most batches need no more decoder steps, so they get a graph of their own


class GpuTorchSystem(TorchSystem):
    """With `encoder_only`, the trainer runs BERT alone on rows without padding: a bound on any PyTorch tracker."""

    def __init__(self, encoder_only: bool = False) -> None:
        super().__init__(tuned=True)
        self.hardware = dataclasses.replace(self.hardware, is_cpu=False, memory_bytes=2**36)
        self._runner_class = _EncoderStepRunner if encoder_only else _GraphedStepRunner
        torch._dynamo.config.recompile_limit = 64

    def create_step_runner(self, trainer: Trainer, config: Config) -> Any:
        return self._runner_class(self.create_module(trainer.model).train(), trainer, config)

    def create_engine(self, model: Model) -> TorchEngine:
        module = self.create_module(model).to(torch.bfloat16).requires_grad_(False)
        module.decoder.gru.flatten_parameters()
        module.encode = torch.compile(module.encode, dynamic=True)
        module.decoder.compute_distribution = torch.compile(module.decoder.compute_distribution, dynamic=True)
        return _GraphedEngine(module, self.hardware)


class _GraphedStepRunner:
    """The forward and backward passes are compiled, and captured with clipping and the optimiser as one graph."""

    def __init__(self, module: GraphDST, trainer: Trainer, config: Config) -> None:
        self._module, self._batches, self._config = module, trainer.batches, config
        self._graphs, self._runner = GraphBuilder(module.spec), GraphRunner()
        self._optimiser, self._scheduler = make_optimiser(
            module, config.optimiser, self._batches.total_steps, fused=True, capturable=DEVICE == "cuda"
        )
        for group in self._optimiser.param_groups:  # a replay reads the scheduler's rate only from a tensor
            group["lr"] = torch.tensor(group["lr"], device=DEVICE)
        weights = config.train.loss
        self._loss_weights = torch.tensor([weights.operation, weights.value, weights.domain], device=DEVICE)
        for owner, name in (module, "encode"), (module, "compute_value_loss"), (module.decoder, "compute_distribution"):
            setattr(owner, name, torch.compile(getattr(owner, name), dynamic=False))

    def iterate_device_batches(self, steps: list[int]) -> Iterable[object]:
        return prefetch_batches(self._build_batch, steps)

    def run_step(self, batch: Any) -> None:
        packed, teacher_forced = batch
        self._runner.run_function(lambda tensors: self._apply_update(tensors, teacher_forced), packed, teacher_forced)
        self._scheduler.step()

    def wait_for_device(self) -> None:
        synchronise_device()

    def _build_batch(self, step: int) -> tuple[PackedTree, bool]:
        examples, teacher_forced = self._batches.build_augmented_examples(step)
        capacity = self._batches.select_capacity(step, examples)
        if examples.value_lengths[examples.value_rows].max() <= _SHORT_VALUE_STEPS:
            examples = examples._replace(values=examples.values[:, :_SHORT_VALUE_STEPS])
        inputs, targets, _ = make_batch(examples, self._graphs, capacity)
        return pack_tree(Batch(inputs, targets)), teacher_forced is None or bool(teacher_forced)

    def _apply_update(self, tensors: Any, teacher_forced: bool) -> None:
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
            loss = self._compute_loss(tensors, teacher_forced)
        loss.backward()
        if self._config.optimiser.clip_norm:
            torch.nn.utils.clip_grad_norm_(self._module.parameters(), self._config.optimiser.clip_norm, foreach=True)
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _compute_loss(self, tensors: Any, teacher_forced: bool) -> torch.Tensor:
        return (self._module.compute_losses(tensors._replace(teacher_forced=teacher_forced)) * self._loss_weights).sum()


class _EncoderStepRunner(_GraphedStepRunner):
    def __init__(self, module: GraphDST, trainer: Trainer, config: Config) -> None:
        super().__init__(module, trainer, config)
        lengths = np.concatenate([self._batches.get_lengths(step) for step in range(self._batches.steps_per_epoch)])
        shape = config.train.batch_size, round(lengths.mean())
        self._ids = pack_tree(
            np.random.default_rng(0).integers(module.spec.bert.vocab_size, size=shape, dtype=np.int32)
        )
        self._encode = torch.compile(lambda ids: module.bert(ids).last_hidden_state.square().mean(), dynamic=False)

    def _build_batch(self, step: int) -> tuple[PackedTree, bool]:
        return self._ids, True

    def _compute_loss(self, tensors: Any, teacher_forced: bool) -> torch.Tensor:
        return self._encode(tensors)


class _GraphedEngine(TorchEngine):
    """Our batch capacities, with one graph for encoding and one for all decoding steps of a batch."""

    def __init__(self, module: GraphDST, hardware: Hardware) -> None:
        super().__init__(module)
        self._planner, self._runner = BatchPlanner(module.spec, hardware), GraphRunner()

    def iterate_batches(self, turns: TokenisedTurns) -> Iterator[tuple[BatchCapacity, Int[np.ndarray, "row"]]]:
        return ((capacity, rows) for capacity, [rows] in self._planner.assign_turns(turns))

    def encode_inputs(self, inputs: Inputs) -> Encoded:
        return self._runner.run_function(self.module.encode, pack_tree(inputs))

    def decode_updates(self, encoded: Encoded, updates: Updates, length: int, stop_at_eos: bool) -> list[torch.Tensor]:
        if stop_at_eos or self.module.spec.carry_decoder_state:
            return super().decode_updates(encoded, updates, length, stop_at_eos)
        count = len(updates.turn)
        padded = Updates(
            *(resize_axis(column.astype(np.int32), max(4, 1 << (count - 1).bit_length())) for column in updates)
        )
        decode = super().decode_updates
        outputs = self._runner.run_function(
            lambda chosen: decode(encoded, chosen, length, False), pack_tree(padded), (id(encoded), length)
        )
        return [column[:count] for column in outputs]
