"""Graph-DST in JAX. The tracker loads on first use, so that the command line starts without JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graphdst_jax.errors import UserError

if TYPE_CHECKING:
    from graphdst_jax.inference.tracker import Conversation, Tracker

__version__ = "0.2.0"
__all__ = ["Conversation", "Tracker", "UserError"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("graphdst_jax.inference.tracker"), name)
