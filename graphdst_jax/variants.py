"""The variants of a sweep, and the file that lists them."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from graphdst_jax.config import CONFIG_DIRECTORY, Config, build_config, parse_overrides, read_yaml
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.utils.flattening import flatten_record

MAX_SEEDS = 100
DEFAULT_SEEDS = 3
MAX_GRID_SIZE = 1000

_GRID = "grid"
_SeedCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_SEEDS)]


class Variant(NamedTuple):
    """One named config of a sweep."""

    name: str
    config: Config
    seeds: int = DEFAULT_SEEDS  # counting up from the config's


def load_variants(
    name_or_file: str, base: str, overrides: Iterable[str] = (), seeds: int | None = None
) -> list[Variant]:
    """The file maps each variant's name to what it changes in `base` and `overrides`, and perhaps its own `seeds`.

    A `grid` maps settings to lists of values, and makes a variant of each combination. At the top of the file it
    multiplies every variant.
    """
    file, document = read_yaml(name_or_file, CONFIG_DIRECTORY / "sweeps")
    if not document:
        raise UserError(f"{file} lists no variants")
    with prefix_errors(file):
        common_axes = _parse_grid(document.pop(_GRID)) if _GRID in document else {}
    common, variants = parse_overrides(overrides), []
    for name, changes in (document or {"": None}).items():
        with prefix_errors(f"{file}, variant {name or _GRID}", msgspec.ValidationError):
            fixed = dict(msgspec.convert(changes or {}, dict[str, Any]))  # a copy, since YAML aliases share mappings
            axes = _parse_grid(fixed.pop(_GRID)) if _GRID in fixed else {}
            if repeated := axes.keys() & common_axes.keys():
                raise UserError(f"{min(repeated)} is in both its grid and the file's")
            for labels, settings in _expand_grid(flatten_record(fixed), axes | common_axes):
                count = msgspec.convert(settings.pop("seeds", seeds or DEFAULT_SEEDS), _SeedCount)
                if "data" in settings:
                    raise UserError("all variants share one corpus; give it with --data")
                full_name = "+".join(filter(None, [str(name), *labels]))
                variants.append(Variant(full_name, build_config(base, common, settings), count))
    return variants


def _parse_grid(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, dict) or not grid:
        raise UserError("grid must map settings to lists of values, as in grid: {model.graph.layers: [1, 2]}")
    axes = flatten_record(grid)
    for key, values in axes.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"{key} in the grid must be a list of at least one value, not {values!r}")
    return axes


def _expand_grid(fixed: dict[str, Any], axes: dict[str, list[Any]]) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield each combination's `key=value` labels and its settings, `fixed` included. The last axis varies fastest."""
    if (size := math.prod(map(len, axes.values()))) > MAX_GRID_SIZE:
        raise UserError(f"the grid has {size} combinations; the limit is {MAX_GRID_SIZE}")
    leaves = [key.rpartition(".")[2] for key in axes]
    names = [leaf if leaves.count(leaf) == 1 else key for leaf, key in zip(leaves, axes, strict=True)]
    for combination in itertools.product(*map(enumerate, axes.values())):
        varied = flatten_record({key: value for key, (_, value) in zip(axes, combination, strict=True)})
        if repeated := varied.keys() & fixed.keys():
            raise UserError(f"{min(repeated)} is both set and varied by a grid")
        yield [f"{name}={_format_value(*item)}" for name, item in zip(names, combination, strict=True)], fixed | varied


def _format_value(index: int, value: Any) -> str:
    """A part of a directory's name. A list or a mapping is named by its `index` in the axis."""
    if isinstance(value, list | dict):
        return str(index)
    return re.sub(r"[^\w.+-]+", "_", str(value).lower() if value is None or isinstance(value, bool) else str(value))
