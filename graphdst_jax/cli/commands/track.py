"""`track`."""

import json
import logging
import sys
from argparse import Namespace

from graphdst_jax.cli.models import load_tracker
from graphdst_jax.cli.output import escape_control_characters
from graphdst_jax.data import load_corpus
from graphdst_jax.data.formats.native import encode_dialogues
from graphdst_jax.data.stats import log_exclusions
from graphdst_jax.errors import UserError
from graphdst_jax.inference.conversation import Step
from graphdst_jax.inference.tracker import Tracker

_HELP = """Type what the user says. To give the system's words first, start a line with "system:".
/new starts another conversation; Ctrl-D ends."""


def run_track(arguments: Namespace) -> None:
    """Track the dialogues of a file or, without one, turns from standard input."""
    tracker = load_tracker(arguments)
    if arguments.file is None:
        return _track_interactively(tracker)
    corpus = load_corpus(arguments.file, labelled=False, protocol=arguments.protocol)
    log_exclusions(corpus, corpus.left_out)
    for split in corpus.splits:
        lines = encode_dialogues(tracker.track(corpus, split, progress=True)).decode()
        sys.stdout.buffer.write(escape_control_characters(lines).encode())
    return None


def _track_interactively(tracker: Tracker) -> None:
    print(_HELP, file=sys.stderr)
    conversation, system = None, ""
    while line := _read_input_line():
        text = line.strip()
        if text == "/new":
            conversation, system = None, ""
        elif text.lower().startswith("system:"):
            system = f"{system} {text.partition(':')[2].strip()}".lstrip()
        else:
            user = text.partition(":")[2].strip() if text.lower().startswith("user:") else text
            try:
                step = tracker.step(conversation, system=system, user=user)
            except UserError as error:
                if not sys.stdin.isatty():
                    raise
                logging.getLogger(__name__).error("%s", error)  # the user can type the turn again
            else:
                conversation = step.conversation
                _print_step(step)
            system = ""


def _print_step(step: Step) -> None:
    lines = [
        f"  {operation} {slot}{f' = {value}' if value else ''} ({confidence:.0%})"
        for slot, (operation, value, confidence) in sorted(step.changes.items())
    ]
    if step.truncated:
        lines.append("  part of the previous turn or of the state did not fit the model's input")
    print(escape_control_characters("\n".join([*lines, json.dumps(step.state, ensure_ascii=False)])), flush=True)


def _read_input_line() -> str:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline()
