"""The `graphdst` command. A command's module is imported only when it runs, so that help and errors are fast."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from graphdst_jax.cli.output import escape_control_characters
from graphdst_jax.cli.parser import build_parser
from graphdst_jax.errors import TrainingInterruptedError, UserError
from graphdst_jax.utils.storage import parse_output_path

_EXTRAS = {"torch": "torch", "litestar": "serve", "uvicorn": "serve", "prometheus_client": "serve"}


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Messages hold users' file names, ids and slots."""
        return escape_control_characters(super().format(record))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return its exit status. A user error prints one message and gives 2."""
    arguments = build_parser().parse_args(argv)
    log = logging.getLogger("graphdst_jax")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.handlers[0].setFormatter(_EscapingFormatter())
    log.setLevel(logging.INFO)
    module, function = arguments.command
    try:
        if getattr(arguments, "out", None) is not None:
            arguments.out = parse_output_path(arguments.out)
        status = getattr(import_module(f"{__name__}.commands.{module}"), function)(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, OSError) as error:
        return _report_error(error, 2)
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get((error.name or "").partition(".")[0])):
            raise
        return _report_error(f"this command needs {error.name}: install graphdst-jax with its [{extra}] extra", 2)
    except MemoryError:
        return _report_error("out of memory", 2)
    except TrainingInterruptedError as error:
        return _report_error(error, error.exit_status)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _report_error(message: object, status: int) -> int:
    print(f"graphdst: {escape_control_characters(str(message))}", file=sys.stderr)
    return status
