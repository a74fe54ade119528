"""Dispatches turns to the compiled inference programs, on every local device."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.stages import Compiled
from jaxtyping import Int

from graphdst_jax.arrays import Candidates, ForcedOutputs, Predictions
from graphdst_jax.features.layout import TokenisedTurns
from graphdst_jax.inference.batch_planning import BatchPlanner
from graphdst_jax.inference.programs import InferenceProgram
from graphdst_jax.model import Numerics
from graphdst_jax.runtime.compilation import ProgramSet, Task, run_in_parallel
from graphdst_jax.runtime.devices import Hardware, detect_hardware
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.buffers import PackedTree
from graphdst_jax.utils.trees import Params

# A program with a data-dependent loop blocks its caller, so calls run on threads while the host prepares more.
_CPU_THREAD_COUNT, _ACCELERATOR_THREAD_COUNT = 2, 4
# XLA loads a program's cuDNN kernels on its first call, and crashes if two threads do so at once.
_CUDNN_LOCK = threading.Lock()


class JaxEngine:
    """Runs a model in JAX. `minimal` compiles few programs, at the price of more padding."""

    def __init__(
        self,
        spec: ModelSpec,
        params: Params | None,
        numerics: Numerics,
        hardware: Hardware | None = None,
        minimal: bool = False,
    ) -> None:
        self.hardware = hardware or detect_hardware(jax.local_devices())
        self.planner = BatchPlanner(spec, self.hardware, minimal)
        self.program = InferenceProgram(spec, numerics, self.hardware)
        self._compiled = ProgramSet(self.program.trace_prediction)
        self._searches = ProgramSet(self.program.trace_search)
        self._can_search = bool(spec.schema.constraints) or not minimal
        self._pool = ThreadPoolExecutor(_CPU_THREAD_COUNT if self.hardware.is_cpu else _ACCELERATOR_THREAD_COUNT)
        self._call_lock = _CUDNN_LOCK if numerics.fused_attention else contextlib.nullcontext()
        self.set_params(params)

    def set_params(self, params: Params | None) -> None:
        """Replace the weights, which compiles nothing. None frees their device memory."""
        prepared = params and self.program.prepare_params(jax.device_get(params))
        self._params = jax.device_put(prepared, self.program.replicated)

    def iterate_compile_tasks(self) -> Iterator[Task]:
        """The compilation of every program that this engine can need."""
        yield from self._compiled.iterate_compile_tasks(self.planner.capacities)
        yield from self._searches.iterate_compile_tasks(self.planner.search_capacities if self._can_search else ())

    def warm_up(self) -> None:
        """Compile those programs in parallel."""
        run_in_parallel(self.iterate_compile_tasks())

    def search_values(self, turn: TokenisedTurns, slot: int, choices: Int[np.ndarray, "candidate step"]) -> Candidates:
        """See `Engine.search_values`."""
        capacity = next(capacity for capacity in self.planner.search_capacities if capacity.length >= turn.lengths[0])
        packed = self._run_program(self._searches[capacity], self.program.pack_search(turn, slot, choices, capacity))
        return Candidates(*(column[: len(choices)] for column in packed.unpack_tree()))

    def submit_turns(self, turns: TokenisedTurns, forced: ForcedOutputs) -> Callable[[], Predictions]:
        """Start predicting `turns`. The returned function waits for the predictions."""
        calls = list(self.planner.assign_turns(turns))
        if len(turns.lengths) == 1:  # a thread would only add latency
            [(capacity, rows)] = calls
            inputs = self.program.pack_inputs(turns, forced, capacity, rows)
            outputs = self._run_program(self._compiled[capacity], inputs).unpack_tree()
            return lambda: jax.tree.map(lambda array: array[0, :1], outputs)
        # An accelerator has few programs, which compile sooner together than each on first use.
        needed = [capacity for capacity, _ in calls] if self.hardware.is_cpu else self.planner.capacities
        run_in_parallel(self._compiled.iterate_compile_tasks(needed))
        futures = [
            self._pool.submit(
                self._run_program, self._compiled[capacity], self.program.pack_inputs(turns, forced, capacity, rows)
            )
            for capacity, rows in calls
        ]

        def wait_for_predictions() -> Predictions:
            outputs = [future.result().unpack_tree() for future in futures]
            predictions = jax.tree.map(lambda a: np.empty((len(turns.lengths), *a.shape[2:]), a.dtype), outputs[0])
            for (_, rows_by_device), output in zip(calls, outputs, strict=True):
                for column, by_device in zip(jax.tree.leaves(predictions), jax.tree.leaves(output), strict=True):
                    for rows, padded in zip(rows_by_device, by_device, strict=True):
                        column[rows] = padded[: len(rows)]
            return predictions

        return wait_for_predictions

    def _run_program(self, program: Compiled, inputs: PackedTree) -> PackedTree:
        with self._call_lock:
            return jax.tree.map(np.asarray, program(self._params, inputs))
