"""How our parameter tree maps to PyTorch's names and layouts, and whether a set of weights fits a model."""

import re
from collections.abc import Mapping

import numpy as np

from graphdst_jax.errors import UserError
from graphdst_jax.utils.trees import Params, Tensors, flatten_params, is_kernel, unflatten_params

_RENAMINGS = (
    (r"gru_input/(kernel|bias)$", r"gru/\1_ih_l0"),
    (r"gru_state/(kernel|bias)$", r"gru/\1_hh_l0"),
    (r"/(kernel|embedding|scale)(?=$|_[ih]h)", "/weight"),
    (r"_([0-9]+)/", r"/\1/"),
    ("/", "."),
)


def to_torch_name(path: str) -> str:
    """The reference's name for the parameter at `path`."""
    for pattern, replacement in _RENAMINGS:
        path = re.sub(pattern, replacement, path)
    return path


def _transpose_kernel(path: str, array: np.ndarray) -> np.ndarray:
    return array.T if is_kernel(path) else array


def to_torch(params: Params) -> Tensors:
    """`params` with PyTorch's names and layouts."""
    return {
        to_torch_name(path): np.ascontiguousarray(_transpose_kernel(path, array))
        for path, array in flatten_params(params).items()
    }


def from_torch(tensors: Mapping[str, np.ndarray], shapes: Params) -> Tensors:
    """The tensors that `shapes` defines, under our paths and layouts."""
    return {
        path: _transpose_kernel(path, tensors[to_torch_name(path)])
        for path in flatten_params(shapes)
        if to_torch_name(path) in tensors
    }


def validate_params(tensors: Mapping[str, np.ndarray], shapes: Params) -> Params:
    """The float32 tree that `shapes` describes. Nothing is ever filled in."""
    expected = flatten_params(shapes)
    if missing := [path for path in expected if path not in tensors]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise UserError(f"missing parameter {', '.join(missing[:3])}{more}")
    for path in expected:
        if tensors[path].shape != expected[path].shape:
            raise UserError(
                f"parameter {path} has shape {tensors[path].shape}, but the config requires {expected[path].shape}"
            )
    require_finite({path: tensors[path] for path in expected})
    return unflatten_params({path: np.ascontiguousarray(tensors[path], np.float32) for path in expected})


def require_finite(tensors: Mapping[str, np.ndarray]) -> None:
    """Raise UserError if a parameter has a NaN or an infinity."""
    for name, array in tensors.items():
        if not np.isfinite(array).all():
            raise UserError(f"parameter {name} holds NaN or infinite values")


def require_all_parameters_used(names: set[str], used: set[str]) -> None:
    """Raise UserError if any of `names` is not in `used`."""
    if unexpected := sorted(names - used):
        raise UserError(
            f"unexpected parameter {unexpected[0]!r}: the config does not define it "
            f"({len(unexpected)} unexpected parameters)"
        )
