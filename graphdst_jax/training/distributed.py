"""Several processes training one model. With one process, all of this does nothing."""

import contextlib
import os
from collections.abc import Iterator

import jax
import msgspec
import numpy as np
from jax._src.clusters import ClusterEnv
from jax.experimental import multihost_utils

from graphdst_jax.errors import UserError, prefix_errors

_CONNECTION_SECONDS, _HEARTBEAT_SECONDS = 300, 30


def connect_hosts(coordinator: str | None = None, processes: int | None = None, process_id: int | None = None) -> None:
    """Join the other hosts. Without arguments, JAX reads them from SLURM, Open MPI, Kubernetes or a TPU pod."""
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM away from us
    with prefix_errors("could not join the other hosts", ValueError, RuntimeError):
        local_devices = None
        if coordinator is None:  # `initialize` would detect the same, but then listen on every interface
            detected = ClusterEnv.auto_detect_unset_distributed_params(
                os.environ.get("JAX_COORDINATOR_ADDRESS"), None, None, None, None, _CONNECTION_SECONDS
            )
            coordinator, processes, process_id, local_devices = detected
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            None if "JAX_LOCAL_DEVICE_IDS" in os.environ else local_devices,
            cluster_detection_method="deactivate",
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator),
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )


def is_leader() -> bool:
    """Whether this is the one process that writes logs and models."""
    return jax.process_index() == 0


def all_gather_values[T](value: T, kind: type[T]) -> list[T]:
    """Every process's `value`, in process order. All processes must call this together."""
    if jax.process_count() == 1:
        return [value]
    packed = np.frombuffer(msgspec.msgpack.encode(value), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(packed)))
    rows = multihost_utils.process_allgather(np.pad(packed, (0, sizes.max() - len(packed))))
    return [msgspec.msgpack.decode(row[:size].tobytes(), type=kind) for row, size in zip(rows, sizes, strict=True)]


@contextlib.contextmanager
def broadcast_user_errors() -> Iterator[None]:
    """Wait for all processes at the end of the block. If one raised UserError, all raise it."""
    error_message = ""
    try:
        yield
    except UserError as error:
        error_message = str(error)
    if messages := [message for message in all_gather_values(error_message, str) if message]:
        raise UserError(messages[0])
