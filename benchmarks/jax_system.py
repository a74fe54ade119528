"""graphdst-jax, as its commands run it."""

import itertools
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from graphdst_jax.config import Config
from graphdst_jax.inference.jax_engine import JaxEngine
from graphdst_jax.runtime.compilation import Task, run_in_parallel, use_compilation_cache
from graphdst_jax.runtime.devices import detect_hardware
from graphdst_jax.training.trainer import Trainer
from graphdst_jax.weights.bundle import Model


class JaxSystem:
    def __init__(self, cache_directory: str) -> None:
        use_compilation_cache(cache_directory)
        self.hardware = detect_hardware()
        self._compile_tasks: list[Iterable[Task]] = []

    def create_step_runner(self, trainer: Trainer, config: Config) -> "_StepRunner":
        self._compile_tasks.append(trainer.iterate_compile_tasks())
        return _StepRunner(trainer)

    def create_engine(self, model: Model) -> JaxEngine:
        engine = JaxEngine(model.spec, model.params, self.hardware.choose_numerics(), self.hardware)
        if not self.hardware.is_cpu:  # a CPU has many programs, and compiles each on first use
            self._compile_tasks.append(engine.iterate_compile_tasks())
        return engine

    def compile_ahead(self) -> None:
        run_in_parallel(itertools.chain(*self._compile_tasks))

    def get_peak_device_bytes(self) -> int | None:
        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


class _StepRunner:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._state = trainer, trainer.create_initial_state()
        self._in_flight: deque = deque(maxlen=trainer.steps_in_flight)

    def iterate_device_batches(self, steps: list[int]) -> Iterable[object]:
        return self._trainer.iterate_device_batches(steps)

    def run_step(self, batch: Any) -> None:
        self._state, losses = self._trainer.run_step(self._state, batch)
        self._in_flight.append(losses)
        jax.block_until_ready(self._in_flight[0])

    def wait_for_device(self) -> None:
        jax.block_until_ready(self._state)


def describe_device() -> dict[str, Any]:
    """The device, and the best rate it reaches on one large matrix product."""
    hardware = detect_hardware()
    size, dtype = 2048 if hardware.is_cpu else 8192, hardware.choose_numerics().dtype
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)  # constant operands run faster than real ones
    product = jax.jit(lambda a: jnp.dot(a, a))
    seconds = []
    for _ in range(30):
        start = time.perf_counter()
        product(matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    device = jax.devices()[0]
    return {
        "platform": device.platform,
        "kind": device.device_kind,
        "dtype": dtype,
        "memory_bytes": hardware.memory_bytes,
        "flops": 2 * size**3 / min(seconds),
    }
