"""Checks the package's shape annotations at run time, on NumPy and JAX arrays alike.

jaxtyping's own import hook fails on Python 3.15, so the functions are wrapped after they are imported.
"""

import functools
import inspect
import sys
from typing import Any

import jaxtyping

import graphdst_jax.training.sweep  # noqa: F401  (it imports every module that is checked)


def relax_array_type(annotation):
    """`annotation` for any array class, or None if it is not a shape annotation."""
    if isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray):
        return annotation.dtype[Any, annotation.dim_str]
    return None


@functools.cache
def add_shape_checks(function):
    """Wrap `function` to raise TypeError where an argument or the result contradicts its dtype or axis names."""
    signature = inspect.signature(function)
    types = {name: relax_array_type(annotation) for name, annotation in function.__annotations__.items()}

    def check_value(name, value):
        if types.get(name) and not isinstance(value, types[name]):
            found = f"{getattr(value, 'dtype', type(value))}{getattr(value, 'shape', '')}"
            raise TypeError(f"{function.__qualname__}: {name} is {found}, not {types[name]}")

    @functools.wraps(function)
    def call_with_checks(*arguments, **keywords):
        with jaxtyping.jaxtyped("context"):
            for name, value in signature.bind(*arguments, **keywords).arguments.items():
                for item in value if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL else [value]:
                    check_value(name, item)
            result = function(*arguments, **keywords)
            check_value("return", result)
        return result

    return call_with_checks if any(types.values()) else function


def is_in_package(value):
    return getattr(value, "__module__", "").startswith("graphdst_jax")


def install_shape_checks():
    """Wrap the functions and methods of every imported module of the package, wherever they are bound."""
    modules = [module for name, module in sys.modules.items() if name.startswith("graphdst_jax")]
    classes = {value for module in modules for value in vars(module).values() if inspect.isclass(value)}
    for owner in [*modules, *filter(is_in_package, classes)]:
        for name, value in list(vars(owner).items()):
            if inspect.isfunction(value) and is_in_package(value) and (name == "__call__" or not name.startswith("__")):
                setattr(owner, name, add_shape_checks(value))
