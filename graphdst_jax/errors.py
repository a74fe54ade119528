"""The exceptions that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """An error in the user's input. The command line prints the message alone and exits with 2."""


class TrainingInterruptedError(Exception):
    """Training ended early, by a signal or the loss of a host. The same command resumes it."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


@contextmanager
def prefix_errors(prefix: object, *exception_types: type[Exception]) -> Iterator[None]:
    """Re-raise a UserError, or any of `exception_types`, as a UserError that starts with `prefix`."""
    caught: tuple[type[Exception], ...] = (UserError, *exception_types)
    try:
        yield
    except caught as error:
        raise UserError(f"{prefix}: {error}") from error
