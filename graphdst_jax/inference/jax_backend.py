"""What `load_predictor` needs of JAX."""

import contextlib

import jax

from graphdst_jax.config import Precision
from graphdst_jax.inference.jax_engine import JaxEngine
from graphdst_jax.runtime.compilation import use_compilation_cache
from graphdst_jax.runtime.devices import detect_hardware
from graphdst_jax.weights.bundle import Model
from graphdst_jax.weights.folder import restore_model

__all__ = ["create_engine", "restore_model"]


def create_engine(model: Model, precision: Precision) -> tuple[JaxEngine, str]:
    """An engine on every local device, and the dtype that it computes in."""
    with contextlib.suppress(OSError):  # a read-only container serves as well, after compiling
        use_compilation_cache()
    hardware = detect_hardware(jax.local_devices())
    numerics = hardware.choose_numerics(precision)
    return JaxEngine(model.spec, model.params, numerics, hardware), numerics.dtype
