"""Nested records as flat dictionaries with dotted keys."""

from typing import Any

import msgspec


def flatten_record(settings: Any, prefix: str = "") -> dict[str, Any]:
    """A config, or a nest of dictionaries, as {"train.epochs": 3, ...}."""
    if isinstance(settings, msgspec.Struct):
        settings = msgspec.structs.asdict(settings)
    if not isinstance(settings, dict):
        return {prefix.removesuffix("."): settings}
    return {
        path: leaf for key, value in settings.items() for path, leaf in flatten_record(value, f"{prefix}{key}.").items()
    }
