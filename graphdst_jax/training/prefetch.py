"""Builds batches ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

_STEPS_AHEAD = 4


def prefetch_batches[T](build: Callable[[int], T], steps: Iterable[int]) -> Iterator[T]:
    """`build(step)` for each step, computed a few steps early on another thread."""
    with ThreadPoolExecutor(1, "batches") as pool:
        pending: deque = deque()
        for step in steps:
            pending.append(pool.submit(build, step))
            if len(pending) > _STEPS_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
