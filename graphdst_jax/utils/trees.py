"""Nested dictionaries of arrays, and their flat form with paths joined by slashes."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

Params = dict[str, Any]

Tensors = dict[str, np.ndarray]


def flatten_params(params: Mapping[str, Any], prefix: str = "") -> Tensors:
    """The leaves of `params`, by path. Flax has the same function, but tracking in PyTorch must not import it."""
    tensors: Tensors = {}
    for name, child in params.items():
        tensors |= flatten_params(child, f"{prefix}{name}/") if isinstance(child, Mapping) else {prefix + name: child}
    return tensors


def unflatten_params(tensors: Mapping[str, Any]) -> Params:
    """The inverse of `flatten_params`."""
    params: Params = {}
    for path, array in tensors.items():
        *parents, name = path.split("/")
        functools.reduce(lambda node, parent: node.setdefault(parent, {}), parents, params)[name] = array
    return params


def is_kernel(path: str) -> bool:
    """Whether `path` is a linear layer's [input, output] matrix."""
    return path.endswith("kernel")


def exclude_params(params: Params, frozen: Collection[str]) -> Params:
    """`params` without the `frozen` paths."""
    return unflatten_params({path: array for path, array in flatten_params(params).items() if path not in frozen})


def merge_params(params: Params, trained: Params) -> Params:
    """`params`, with the leaves of `trained` replacing its own."""
    return unflatten_params(flatten_params(params) | flatten_params(trained))
