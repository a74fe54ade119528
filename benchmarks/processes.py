"""A worker process, so that each system has its own memory and thread pools."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from graphdst_jax.cli.allocator import allocator_environment


class WorkerProcess(ProcessPoolExecutor):
    """One started process. With `tuned`, it has the settings of `allocator_environment`."""

    def __init__(self, tuned: bool = True) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, allocator_environment() if tuned else {}):
            self._process_id = self.submit(os.getpid)

    def kill_process(self) -> None:
        """End the process, even in the middle of a call."""
        for child in multiprocessing.active_children():
            if child.pid == self._process_id.result():
                os.kill(self._process_id.result(), signal.SIGKILL)
