"""Combines the turns of concurrent requests into batches, through a bounded queue."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from graphdst_jax.inference.conversation import Step
from graphdst_jax.inference.tracker import PreparedTurn, Tracker

MAX_PENDING_TURNS = 256  # queued or running
MAX_BATCH_TURNS = 64
# The timeout for refilling the queue after a batch: a share of that batch's duration, up to a maximum.
_REFILL_TIMEOUT_SHARE, _MAX_REFILL_TIMEOUT_SECONDS = 0.1, 0.05


class QueueFullError(Exception):
    """The batcher already holds its maximum number of turns."""


class _Job(NamedTuple):
    turn: PreparedTurn
    future: asyncio.Future[Step]


class Batcher:
    """Runs one batch at a time on a worker thread. A turn that finds the batcher idle starts at once.

    Its methods must be called on one event loop. `record_batch` receives each batch's size.
    """

    def __init__(
        self, tracker: Tracker, record_batch: Callable[[int], None], max_pending_turns: int = MAX_PENDING_TURNS
    ) -> None:
        self.pending_count = 0
        self._tracker = tracker
        self._record_batch = record_batch
        self._max_pending_turns = max_pending_turns
        self._queue: deque[_Job] = deque()
        self._has_new_job = asyncio.Event()
        self._consumer: asyncio.Task[None] | None = None
        self._executor = ThreadPoolExecutor(1, "batch")

    def check_capacity(self) -> None:
        """Raise QueueFullError if another turn would exceed the limit."""
        if self.pending_count >= self._max_pending_turns:
            raise QueueFullError(f"the queue is full: {self._max_pending_turns} turns are pending")

    async def track_turn(self, turn: PreparedTurn) -> Step:
        """Queue `turn` and wait for its step. Raises QueueFullError."""
        self.check_capacity()
        job = _Job(turn, asyncio.get_running_loop().create_future())
        self._queue.append(job)
        self.pending_count += 1
        self._has_new_job.set()
        if self._consumer is None or self._consumer.done():
            self._consumer = asyncio.create_task(self._consume_queue())
        return await job.future

    async def _consume_queue(self) -> None:
        while self._queue:
            jobs = [self._queue.popleft() for _ in range(min(len(self._queue), MAX_BATCH_TURNS))]
            self._record_batch(len(jobs))
            start, turns = time.perf_counter(), [job.turn for job in jobs]
            results = await asyncio.get_running_loop().run_in_executor(self._executor, self._run_batch, turns)
            concurrency = self.pending_count
            self.pending_count -= len(jobs)
            for job, result in zip(jobs, results, strict=True):
                _resolve_future(job.future, result)
            # The answered clients may send their next turns at once. Without this wait they would stay in a batch
            # of their own, and smaller batches have more padding.
            timeout = min(_REFILL_TIMEOUT_SHARE * (time.perf_counter() - start), _MAX_REFILL_TIMEOUT_SECONDS)
            await self._wait_for_jobs(min(concurrency, MAX_BATCH_TURNS), timeout)

    async def _wait_for_jobs(self, job_count: int, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while len(self._queue) < job_count:
                    self._has_new_job.clear()
                    await self._has_new_job.wait()

    def _run_batch(self, turns: Sequence[PreparedTurn]) -> Sequence[Step | Exception]:
        """If the batch raises, each turn runs alone, so that an exception reaches only the request that caused it."""
        try:
            return self._tracker.run_turns(turns)
        except Exception as error:
            return [error] if len(turns) == 1 else [self._run_batch([turn])[0] for turn in turns]


def _resolve_future(future: asyncio.Future[Step], result: Step | Exception) -> None:
    if future.cancelled():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)
