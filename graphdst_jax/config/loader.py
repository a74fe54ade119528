"""Reads configs from YAML, with `extends` and overrides."""

import difflib
import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from graphdst_jax.config.sections import (
    Config,
)
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.utils.flattening import flatten_record

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the configs inside the package, a clone beside it.
CONFIG_DIRECTORY = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_TEXT_KEYS = ("encoder", "init_from", "data", "model.graph.layer", "model.graph.builder")
_MAPPING_PREFIXES = ("model.graph.edges.", "model.graph.layer_args.")  # the user names the keys below these
_NULL_WORDS = ("", "~", "null", "none")


def load_config(name_or_file: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Read a config, and apply overrides.

    Args:
        name_or_file: The name of a shipped config, or a YAML file.
        overrides: Strings such as `train.epochs=3`, applied in order.

    Raises:
        UserError: The file is missing or invalid, a key is unknown, or a value is out of range.
    """
    return build_config(name_or_file, parse_overrides(overrides))


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` strings into dotted settings. Raises UserError for an unknown key."""
    changed: dict[str, Any] = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        with prefix_errors(f"--set {override}", yaml.YAMLError, ValueError, RecursionError):
            if not equals:
                raise UserError("write it as key=value")
            changed |= _validate_keys(flatten_record({key.strip(): _parse_yaml(value, key.strip())}))
    return changed


def build_config(name_or_file: str | Path, *overlays: dict[str, Any]) -> Config:
    """A config with each of `overlays`, nested or dotted, laid over it in turn."""
    shipped, *users = _read_layers(str(name_or_file), Path(), ())
    users += [_validate_keys(flatten_record(overlay)) for overlay in overlays]
    settings = functools.reduce(_merge_settings, users, flatten_record(Config()) | shipped)
    if settings["init_from"]:
        settings |= _resolve_fine_tuning({key for layer in users for key in layer})
    with prefix_errors(f"config {name_or_file}"):
        return unflatten_config(settings)


def unflatten_config(settings: dict[str, Any]) -> Config:
    """The inverse of `flatten_record`. Raises UserError for a value out of range."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, leaf = key.split(".", 3)  # the name of an edge type may have dots
        if value is not None or not key.startswith("model.graph.edges."):
            functools.reduce(lambda node, section: node.setdefault(section, {}), sections, tree)[leaf] = value
    try:
        return msgspec.convert(tree, Config, strict=False)  # so that a quoted number is a number
    except msgspec.ValidationError as error:
        raise UserError(str(error).replace("$.", "")) from error


def read_yaml(name_or_file: str, shipped_in: Path, directory: Path = Path()) -> tuple[Path, dict[Any, Any]]:
    """A shipped file by its name, or a file relative to `directory`."""
    shipped = {file.stem: file for file in shipped_in.glob("*.yaml")}
    file = shipped.get(name_or_file, directory / Path(name_or_file).expanduser()).resolve()
    if not file.is_file():
        raise UserError(f"{name_or_file} is neither a file nor one of {', '.join(sorted(shipped))}")
    with prefix_errors(file, yaml.YAMLError, ValueError, RecursionError):
        document = _parse_yaml(file.read_bytes())
        if not isinstance(document, dict):
            raise UserError("it is not a mapping of keys to values")
    return file, document


def _read_layers(name_or_file: str, directory: Path, extended_by: tuple[Path, ...]) -> list[dict[str, Any]]:
    """The merged settings of the shipped configs in the chain of `extends`, then those of each of the user's files."""
    file, document = read_yaml(name_or_file, CONFIG_DIRECTORY, directory)
    with prefix_errors(file, RecursionError):
        if file in extended_by:
            raise UserError("it extends itself")
        base = document.pop("extends", None)
        settings = _validate_keys(flatten_record(document))
    layers = _read_layers(str(base), file.parent, (*extended_by, file)) if base else [{}]
    return [_merge_settings(layers[0], settings)] if file.parent == CONFIG_DIRECTORY.resolve() else [*layers, settings]


def _resolve_fine_tuning(user_keys: set[str]) -> dict[str, Any]:
    """The parent supplies the encoder, and a word rate that the user set is meant for the parent's own scale."""
    has_own_rate = "optimiser.words.rate" in user_keys and "train.embedding_scale" not in user_keys
    return ({} if "encoder" in user_keys else {"encoder": None}) | (
        {"train.embedding_scale": 1} if has_own_rate else {}
    )


def _merge_settings(base: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Merge `settings` into `base`. `train.epochs` without `train.min_steps` resets the latter to 1."""
    return base | ({"train.min_steps": 1} if "train.epochs" in settings else {}) | settings


def _parse_yaml(text: str | bytes, path: str = "") -> Any:
    """YAML whose keys, and the values of _TEXT_KEYS, stay as typed. `path` is the dotted key of the whole text."""
    loader = yaml.SafeLoader(text)

    def construct_node(node: yaml.Node | None, path: str) -> Any:
        if isinstance(node, yaml.MappingNode):
            keys = [str(key.value) for key, _ in node.value]
            if repeated := [key for key in keys if keys.count(key) > 1]:
                raise UserError(f"the key {repeated[0]} is repeated")
            loader.flatten_mapping(node)  # resolves `<<`
            return {str(key.value): construct_node(value, f"{path}.{key.value}") for key, value in node.value}
        if isinstance(node, yaml.SequenceNode):
            return [construct_node(item, path) for item in node.value]
        if not isinstance(node, yaml.ScalarNode):
            return None
        is_argument = "layer_args" in path
        if not node.style and node.value.lower() in _NULL_WORDS and not (is_argument and node.value == "none"):
            return None
        is_text = f".{path}".endswith(tuple(f".{key}" for key in _TEXT_KEYS)) or ".edges" in path
        if (is_text and not is_argument) or node.tag.endswith(":timestamp"):
            return node.value
        if not node.style and re.fullmatch(r"[0-9.]+e[-+]?[0-9]+", node.value):  # text in YAML 1.1
            return float(node.value)
        return loader.construct_object(node)

    return construct_node(loader.get_single_node(), path)


def _validate_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings`, without empty sections. Raises UserError for an unknown key."""
    keys = [*flatten_record(Config()), *(f"{prefix}NAME" for prefix in _MAPPING_PREFIXES)]
    valid = {}
    for key, value in settings.items():
        children = [known for known in keys if known.startswith(f"{key}.")]
        if key in keys or key.startswith(_MAPPING_PREFIXES):
            valid[key] = value
        elif value is not None or not children:
            near = children or [known for known in keys if known.endswith(f".{key}")]
            near = near or difflib.get_close_matches(key, keys, n=1)
            raise UserError(f"unknown key {key}" + (f"; did you mean {' or '.join(near)}?" if near else ""))
    return valid
