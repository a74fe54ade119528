"""Writing results to the terminal."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROL_CHARACTER = re.compile("[\\x00-\\x09\\x0b-\\x1f\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069]")


def escape_control_characters(text: str) -> str:
    """Escape all but newlines as JSON does, so that users' text cannot reach the terminal as escape sequences."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_percentages(*fractions: float, sign: str = "") -> str:
    """A fraction, or the two ends of an interval, in percentage points."""
    return " to ".join(f"{100 * fraction:{sign}.2f}" for fraction in fractions)


def print_json(value: Any) -> None:
    """Print `value` as indented JSON."""
    print(json.dumps(value, indent=2))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` in aligned columns: the first to the left, the others to the right."""
    cells = [[escape_control_characters(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        numbers = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        print(first.ljust(widths[0]), *numbers, sep="  ")
