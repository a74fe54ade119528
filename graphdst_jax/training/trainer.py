"""A model, its data and the compiled step, ready to take steps. It touches no run directory."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.stages import Traced

from graphdst_jax.arrays import BatchCapacity
from graphdst_jax.config import Config
from graphdst_jax.data.corpus import Corpus
from graphdst_jax.features.example_cache import load_or_build_examples
from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.model.losses import Losses
from graphdst_jax.model.masked_language import draw_masked_language_head
from graphdst_jax.runtime.compilation import ProgramSet, Task
from graphdst_jax.runtime.devices import Hardware, detect_hardware
from graphdst_jax.training.batches import Batches
from graphdst_jax.training.initialisation import apply_operation_priors
from graphdst_jax.training.optimiser import get_frozen_paths, make_optimiser
from graphdst_jax.training.prefetch import prefetch_batches
from graphdst_jax.training.step import DataParallel, TrainState, initial_state, train_step
from graphdst_jax.utils.buffers import PackedTree, pack_trees
from graphdst_jax.weights.bundle import Model

# On a CPU, the products for the weight gradients halve in speed on more tokens than this.
CPU_MICRO_BATCH_TOKENS = 2048


class DeviceBatch(NamedTuple):
    """A step's packed micro-batches, on the devices."""

    capacity: BatchCapacity
    arrays: PackedTree


class Trainer:
    """The batches, optimiser and compiled steps of `config` on `hardware`, by default all devices."""

    def __init__(self, config: Config, corpus: Corpus, model: Model, hardware: Hardware | None = None) -> None:
        featuriser = Featuriser(model.spec, model.vocabulary)
        examples = load_or_build_examples(corpus.split("train"), featuriser)
        from_priors = config.train.operation_priors and not config.init_from
        self.model = apply_operation_priors(model, examples) if from_priors else model
        self.hardware = hardware or detect_hardware()
        self.numerics = self.hardware.choose_numerics(config.runtime.precision, config.runtime.remat)
        self.parallel = DataParallel(self.hardware)
        # A second step keeps an accelerator busy. On a CPU it would only hold a second set of activations.
        self.steps_in_flight = 1 if self.hardware.is_cpu else 2

        per_device = math.ceil(config.train.batch_size / self.parallel.mesh.size)
        fits_cache = 2 ** max(0, int(math.log2(CPU_MICRO_BATCH_TOKENS / examples.turns.lengths.mean())))
        micro_size = config.runtime.micro_batch_size or (fits_cache if self.hardware.is_cpu else per_device)
        self.accumulation = math.ceil(per_device / micro_size)
        self.batches = Batches(
            examples, featuriser, config.train, config.seed, self.accumulation * self.parallel.mesh.size
        )
        self.truncated_turn_count = int(examples.turns.truncated.sum())
        self._initial_params = self.model.params
        if masker := self.batches.masker:
            head = draw_masked_language_head(model.spec.bert.hidden_size, len(masker.maskable_ids), config.seed)
            self._initial_params = self.model.params | head
        self.optimiser = make_optimiser(config.optimiser, self.batches.total_steps)
        shared = {"optimiser": self.optimiser, "frozen": get_frozen_paths(model.spec, config.train.trained_blocks)}
        build = functools.partial(initial_state, seed=config.seed, **shared)
        self._initial_state = jax.jit(build, out_shardings=self.parallel.replicated)
        self._jitted_step = self.parallel.jit_step(
            functools.partial(train_step, spec=model.spec, weights=config.train.loss, numerics=self.numerics, **shared)
        )
        self.programs = ProgramSet(self.trace_step)

    def create_initial_state(self) -> TrainState:
        """The replicated state at step 0."""
        return self._initial_state(self._initial_params)

    def get_state_shapes(self) -> TrainState:
        """The shapes, dtypes and sharding of the state."""
        return self._initial_state.eval_shape(self._initial_params)

    def extract_model(self, state: TrainState) -> Model:
        """The model with a host copy of the parameters in `state`, without the masked-language head."""
        params = {name: state.params[name] for name in self.model.params}
        return dataclasses.replace(self.model, params=jax.tree.map(np.array, params))

    def trace_step(self, capacity: BatchCapacity) -> Traced:
        """Trace the data-parallel step for batches of `capacity`."""
        packed = pack_trees([self.batches.build_empty_batch(capacity)])
        shape = self.accumulation * self.parallel.mesh.size, packed.buffer.shape[1]
        batch = jax.tree.map(lambda a: jax.ShapeDtypeStruct(shape, a.dtype, sharding=self.parallel.sharded), packed)
        return self._jitted_step.trace(self.get_state_shapes(), batch)

    def iterate_compile_tasks(self) -> Iterator[Task]:
        """The compilation of every program that `run_step` can need."""
        return self.programs.iterate_compile_tasks(self.batches.capacities)

    def run_step(self, state: TrainState, batch: DeviceBatch) -> tuple[TrainState, Losses]:
        """Dispatch one optimiser step. `state` is donated."""
        return self.programs[batch.capacity](state, batch.arrays)

    def iterate_device_batches(self, steps: Iterable[int]) -> Iterator[DeviceBatch]:
        """These steps' batches, on the devices. Each host builds only the micro-batches of its own devices."""
        local = [i for i, device in enumerate(self.hardware.devices) if device.process_index == jax.process_index()]
        indices = range(local[0] * self.accumulation, (local[-1] + 1) * self.accumulation)

        def build_device_batch(step: int) -> DeviceBatch:
            capacity, micro_batches = self.batches.build_micro_batches(step, indices)
            arrays = jax.make_array_from_process_local_data(self.parallel.sharded, pack_trees(micro_batches))
            return DeviceBatch(capacity, arrays)

        return prefetch_batches(build_device_batch, steps)
