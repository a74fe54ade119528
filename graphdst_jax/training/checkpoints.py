"""Orbax checkpoints of everything that a run needs in order to resume exactly."""

import contextlib
import errno
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import msgspec
import orbax.checkpoint as ocp
from jax import Array
from jaxtyping import UInt32

from graphdst_jax.errors import UserError
from graphdst_jax.training import distributed
from graphdst_jax.training.step import TrainState
from graphdst_jax.utils.storage import compute_digest

log = logging.getLogger(__name__)

_LATEST_TWO = ocp.checkpoint_managers.LatestN(2)


class Progress(msgspec.Struct):
    """The loop's state outside TrainState. The checksum covers the serialised names and their order."""

    step: int = 0
    elapsed_seconds: float = msgspec.field(default=0.0, name="seconds")
    best_step: int | None = None
    best_accuracy: float | None = msgspec.field(default=None, name="best_score")
    unlogged_losses: list[list[float]] = []


class Checkpoints:
    """Keeps the latest two, so that a damaged one has a fallback, and the best on dev."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._policy = ocp.checkpoint_managers.AnyPreservationPolicy([_LATEST_TWO])
        options = ocp.CheckpointManagerOptions(preservation_policy=self._policy, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(self._directory, options=options)

    def save_state(self, state: TrainState, progress: Progress) -> None:
        """Returns once the state is copied off the devices; the files are written in the background."""
        best = ocp.checkpoint_managers.CustomSteps([progress.best_step] if progress.best_step else [])
        self._policy.policies = [_LATEST_TWO, best]
        record = {"progress": msgspec.to_builtins(progress), "checksum": compute_checksum(state, progress)}
        items = ocp.args.Composite(state=ocp.args.StandardSave(state), progress=ocp.args.JsonSave(record))
        with self._translate_write_errors():
            self._manager.save(progress.step, args=items, force=True)

    def restore_state(self, like: TrainState, step: int | None = None) -> tuple[TrainState, Progress] | None:
        """The checkpoint at `step` or the latest valid one, sharded as `like` is. Corrupt later ones are moved away."""
        steps = [step] if step else sorted(self._manager.all_steps(), reverse=True)
        for index, step in enumerate(steps):
            restored = self._read_checkpoint(step, like)
            if all(distributed.all_gather_values(restored is not None, bool)):
                if index:
                    log.warning("falling back to the checkpoint at step %d", step)
                    self._move_corrupt_checkpoints(steps[:index])
                return restored
        if steps:
            raise UserError(
                f"every checkpoint in {self._directory} is damaged; restore the directory, or train into a new one"
            )
        return None

    def wait_for_save(self) -> None:
        """Block until the pending save is written."""
        with self._translate_write_errors():
            self._manager.wait_until_finished()

    def close(self) -> None:
        """Finish the pending save, and release the manager."""
        with self._translate_write_errors():
            self._manager.close()

    def _read_checkpoint(self, step: int, like: TrainState) -> tuple[TrainState, Progress] | None:
        try:
            items = ocp.args.Composite(state=ocp.args.StandardRestore(like), progress=ocp.args.JsonRestore())
            restored = self._manager.restore(step, args=items)
            progress = msgspec.convert(restored.progress["progress"], Progress)
            if compute_checksum(restored.state, progress) != restored.progress["checksum"]:
                raise ValueError("its checksum is wrong")
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise  # a fault of the device or host, not of the checkpoint
        except Exception as error:  # orbax has no error type for a damaged checkpoint
            if reason := _find_io_failure(error):
                raise UserError(
                    f"could not read the checkpoint at step {step} in {self._directory}: {reason}. "
                    "It is kept; run the same command again once it can be read"
                ) from error
            log.warning("the checkpoint at step %d is damaged (%s)", step, str(error).partition("\n")[0][:200])
            return None
        return restored.state, progress

    def _move_corrupt_checkpoints(self, steps: list[int]) -> None:
        with distributed.broadcast_user_errors():
            for step in steps if distributed.is_leader() else ():
                aside = Path(tempfile.mkdtemp(prefix="damaged-checkpoint-", dir=self._directory.parent))
                (self._directory / str(step)).rename(aside / str(step))
        self._manager.reload()

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # tensorstore reports a full disk as a ValueError
            reason = re.search(r"OS error [0-9]+: ([^\]]*)", str(error))
            raise UserError(
                f"could not write a checkpoint to {self._directory}: {reason[1] if reason else str(error)[:300]}. "
                "Earlier checkpoints are kept; free some space and run the same command again"
            ) from error


def _find_io_failure(error: BaseException | None) -> str | None:
    """Why the system could not read a file that exists. That says nothing of the checkpoint's content."""
    while error is not None:
        reported = re.search(r"OS error ([0-9]+)", str(error))  # by tensorstore, in a ValueError
        code = int(reported[1]) if reported else error.errno if isinstance(error, OSError) else None
        if code and code != errno.ENOENT:
            return os.strerror(code)
        error = error.__cause__ or error.__context__
    return None


def compute_checksum(state: TrainState, progress: Progress) -> str:
    """A digest of `state` and `progress`, equal on every device."""
    return compute_digest(progress, jax.device_get(_sum_leaf_words(state)).tolist())


@jax.jit
def _sum_leaf_words(state: TrainState) -> UInt32[Array, "leaf"]:
    """Orbax does not notice a flipped bit in an array. Integer sums do, and are the same on any device."""
    return jnp.stack([jax.lax.bitcast_convert_type(leaf, jnp.uint32).sum() for leaf in jax.tree.leaves(state)])
