"""Pauses the cycle collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """For code that creates many containers and no cycles, where collections would only rescan the corpus."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
