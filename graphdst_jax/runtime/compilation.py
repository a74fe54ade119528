"""Ahead-of-time compilation, and the persistent cache of compiled programs."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
from jax.stages import Compiled, Lowered, Traced

from graphdst_jax.arrays import BatchCapacity
from graphdst_jax.utils.cache import get_cache_directory

Task = Callable[[], object]

MAX_CACHE_BYTES = 2**32  # beyond it, JAX deletes the least recently used programs


class ProgramSet:
    """One compiled program for each batch capacity."""

    def __init__(self, trace: Callable[[BatchCapacity], Traced]) -> None:
        self._trace = trace
        self._programs: dict[BatchCapacity, Compiled] = {}

    def __getitem__(self, capacity: BatchCapacity) -> Compiled:
        if capacity not in self._programs:
            self._compile_program(capacity, self._trace(capacity).lower())
        return self._programs[capacity]

    def iterate_compile_tasks(self, capacities: Iterable[BatchCapacity]) -> Iterator[Task]:
        """Lower each missing program on the calling thread, since that holds the GIL, and yield its compilation."""
        for capacity in dict.fromkeys(capacities):
            if capacity not in self._programs:
                yield functools.partial(self._compile_program, capacity, self._trace(capacity).lower())

    def _compile_program(self, capacity: BatchCapacity, lowered: Lowered) -> None:
        self._programs[capacity] = lowered.compile()


def run_in_parallel(tasks: Iterable[Task]) -> None:
    """Run `tasks` on a thread for each core. The first exception cancels those that have not started."""
    pool = ThreadPoolExecutor(os.cpu_count(), "compile")
    try:
        for future in [pool.submit(task) for task in tasks]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def use_compilation_cache(directory: str | None = None) -> None:
    """Keep compiled programs between runs: in `directory`, else in JAX's configured directory, else in our cache."""
    if directory or jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", directory or str(get_cache_directory("programs")))
        jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
