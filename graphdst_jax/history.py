"""Which text a turn is read with: its own, and that of the turn before it."""

from collections.abc import Sequence


def format_turn(system: str, user: str) -> str:
    """The text of one turn, as the model reads it."""
    return f"{system} ; {user}"


def select_context[T](texts: Sequence[T], index: int, empty: T) -> tuple[T, T]:
    """The previous and the current text of turn `index`. The first turn has `empty` before it."""
    return texts[index - 1] if index else empty, texts[index]
