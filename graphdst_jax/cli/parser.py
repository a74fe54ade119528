"""The commands and their options."""

import argparse
from pathlib import Path
from typing import Any, get_args

from graphdst_jax.config import Precision
from graphdst_jax.schema import SPLITS, Protocol
from graphdst_jax.state import OPERATION_SETS, Oracle

_DATA = "a directory, zip or file of dialogues, demo, or multiwoz-2.0, multiwoz-2.1 or multiwoz-2.4"
_MODEL = "a model directory, a run (meaning its best model), or hf://OWNER/NAME[@REVISION]"
_PREDICTIONS = "an evaluation directory, or a file of predictions in a supported format"
_TRACKER_OPTIONS = "model --precision --layer --builder --schema"
_ORACLES = get_args(Oracle)
_OPTIONS: dict[str, dict[str, Any]] = {
    "model": {"metavar": "MODEL", "help": _MODEL},
    "data": {"metavar": "DATA", "help": _DATA},
    "--data": {"required": True, "help": _DATA},
    "--protocol": {"choices": get_args(Protocol), "help": "MultiWOZ's filters and corrections (default: detected)"},
    "--builder": {"metavar": "MODULE:CLASS", "help": "the model's custom graph builder, if it has one; it is imported"},
    "--schema": {"metavar": "FILE", "type": Path, "help": "a schema.json whose allowed values replace the model's"},
    "--split": {"choices": SPLITS, "help": "default: test, or all that a single file holds"},
    "--out": {"metavar": "DIR", "required": True, "help": "the directory to write"},
    "--json": {"action": "store_true", "help": "print JSON"},
    "--config": {
        "required": True,
        "metavar": "NAME|FILE",
        "help": "paper, fast, cpu, multilingual, demo or a YAML file",
    },
    "--set": {"metavar": "KEY=VALUE", "action": "extend", "nargs": "+", "default": [], "help": "change a setting"},
    "--layer": {"metavar": "MODULE:CLASS", "help": "the model's custom graph layer, if it has one; it is imported"},
    "--precision": {"choices": get_args(Precision), "default": "auto", "help": "of activations and matrix products"},
}


def build_parser() -> argparse.ArgumentParser:
    """Build the parser. Each command sets `command` to its module and function."""
    parser = argparse.ArgumentParser("graphdst", description="Train, check and run the Graph-DST state tracker.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = _add_command(
        commands, "train", "train.run_train", "train a model, or resume a run", "--config --set --protocol"
    )
    train.add_argument("--data", help=f"{_DATA} (default: the config's)")
    train.add_argument("--out", metavar="RUN", required=True, help="the run's directory")
    hosts = train.add_argument_group("several hosts")
    hosts.add_argument("--distributed", action="store_true", help="find the other hosts from SLURM or a TPU pod")
    hosts.add_argument(
        "--coordinator", metavar="HOST:PORT", type=_parse_address, help="or name process 0's address, with the next two"
    )
    hosts.add_argument("--num-processes", metavar="N", type=_parse_positive_integer)
    hosts.add_argument("--process-id", metavar="I", type=int)

    options = "--config --set --protocol --out --json"
    sweep = _add_command(commands, "sweep", "sweep.run_sweep", "train variants times seeds, and compare them", options)
    sweep.add_argument("variants", metavar="VARIANTS", help="table8, or a YAML file of names and their settings")
    sweep.add_argument("--data", help=f"{_DATA} (default: the config's)")
    sweep.add_argument(
        "--seeds", metavar="N", type=_parse_positive_integer, help="for variants that name no number (default: 3)"
    )
    sweep.add_argument("--test", action="store_true", help="score test as well as dev")

    options = f"{_TRACKER_OPTIONS} --data --protocol --split --out"
    evaluate = _add_command(commands, "eval", "evaluate.run_eval", "score a model on labelled dialogues", options)
    evaluate.add_argument(
        "--oracle", type=_parse_oracles, default=[], help=f"take from gold any of {','.join(_ORACLES)}"
    )

    score = _add_command(
        commands, "score", "score.run_score", "score anyone's predictions", "--data --protocol --split --out"
    )
    score.add_argument("predictions", metavar="PREDICTIONS", type=Path, help=_PREDICTIONS)

    summary, function = "write predictions for another tool", "export_predictions.run_export_predictions"
    export_predictions = _add_command(commands, "export-predictions", function, summary, "--data --protocol --split")
    export_predictions.add_argument("predictions", metavar="PREDICTIONS", type=Path, help=_PREDICTIONS)
    export_predictions.add_argument("--to", choices=["mwzeval", "convlab"], required=True)
    export_predictions.add_argument("--out", metavar="FILE", required=True, help="the JSON file to write")

    compare = _add_command(
        commands, "compare", "compare.run_compare", "compare two evaluations, with an interval", "--json"
    )
    for side in "ab":
        compare.add_argument(
            side, metavar=side.upper(), type=Path, help="an evaluation directory, or a directory of them"
        )
    compare.add_argument("--split", choices=["dev", "test"], help="A and B are runs, or a sweep's variants")
    compare.add_argument("--out", metavar="DIR", help="also write a report of A against B there")

    options = f"{_TRACKER_OPTIONS} --protocol"
    track = _add_command(commands, "track", "track.run_track", "track typed turns, or a file of dialogues", options)
    track.add_argument("file", metavar="FILE", nargs="?", help="dialogues, with or without labels")

    serve = _add_command(commands, "serve", "serve.run_serve", "serve a model over HTTP", _TRACKER_OPTIONS)
    serve.add_argument("--host", default="127.0.0.1", help="the address to bind (default: %(default)s)")
    serve.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")

    data = commands.add_parser("data", help="describe or convert a corpus").add_subparsers(required=True)
    _add_command(
        data, "stats", "data.run_stats", "count what a corpus holds and what was left out", "data --protocol --json"
    )
    _add_command(data, "convert", "data.run_convert", "write a corpus in the native format", "data --protocol --out")

    somdst = _add_command(
        commands, "import-somdst", "import_somdst.run_import_somdst", "make a model of a SOM-DST checkpoint", "--out"
    )
    somdst.add_argument("checkpoint", metavar="CHECKPOINT", type=Path, help="model_best.bin")
    for name in ("--vocab", "--bert-config", "--ontology"):
        somdst.add_argument(name, metavar="FILE", type=Path, required=True)
    somdst.add_argument("--op-code", choices=OPERATION_SETS, help="needed only to tell 3-1 from 3-2")

    export = _add_command(
        commands,
        "export",
        "export.run_export",
        "write a model for a framework or the hub",
        "model --layer --builder --out",
    )
    export.add_argument("--to", choices=["torch", "jax", "hub"], required=True)

    parity = _add_command(
        commands,
        "parity",
        "parity.run_parity",
        "check a model against PyTorch",
        "model --builder --data --protocol --split --json",
    )
    parity.add_argument(
        "--dialogues", metavar="N", type=_parse_positive_integer, help="roll out only the first N (default: all)"
    )
    return parser


def _add_command(commands: Any, name: str, function: str, summary: str, options: str = "") -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=summary, description=summary)
    command.set_defaults(command=function.split("."))
    for option in options.split():
        command.add_argument(option, **_OPTIONS[option])
    return command


def _parse_oracles(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in _ORACLES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(_ORACLES)}")
    return names


def _parse_address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return text


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
