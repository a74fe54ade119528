"""The records of a file, whichever container holds them: JSON Lines, an array, or a mapping by id."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from graphdst_jax.data.files import File, describe_other_file_type, iterate_json_values
from graphdst_jax.errors import UserError


class Record(NamedTuple):
    """A JSON value, its location for error messages, and its key if the container is a mapping."""

    value: Any
    location: str
    key: str | None = None

    def get_text(self, key: str) -> str | None:
        """The string or number under `key`, if the value is an object that has one."""
        field = self.value.get(key) if isinstance(self.value, dict) else None
        return field if isinstance(field, str) else None

    def find_id(self, id_key: str) -> str | None:
        """The value under `id_key`, else the record's key, else the value under another usual key for ids."""
        candidates = (self.get_text(id_key), self.key, self.get_text("id"), self.get_text("dialogue_id"))
        return next((candidate for candidate in candidates if candidate is not None), None)


def iterate_records(file: File, is_record: Callable[[Any], object], supported_formats: str) -> Iterator[Record]:
    """The records of `file`. Its objects are mappings by id unless the first satisfies `is_record`."""
    if file_type := describe_other_file_type(file):
        raise UserError(f"{file} is {file_type}. {supported_formats}")
    is_mapping = None
    for line_number, value in iterate_json_values(file):
        location = f"{file}, line {line_number}"
        if is_mapping is None:
            is_mapping = isinstance(value, dict) and not is_record(value)
        if isinstance(value, list):
            yield from (Record(item, f"{file}, item {number}") for number, item in enumerate(value, start=1))
        elif is_mapping and isinstance(value, dict):
            yield from (Record(item, str(file), key) for key, item in value.items())
        else:
            yield Record(value, location)


def get_first_item(record: Any, key: str) -> dict[str, Any]:
    """The object that starts the list `record[key]`; empty if there is none."""
    items = record.get(key) if isinstance(record, dict) else None
    return items[0] if isinstance(items, list) and items and isinstance(items[0], dict) else {}
