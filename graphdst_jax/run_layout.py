"""The names in a run's directory, and reading its log. Evaluation needs them too, without training's imports."""

import contextlib
from pathlib import Path
from typing import Any, Literal

import msgspec

RECORD, RESULT, LOG, MODEL = "run.json", "result.json", "metrics.jsonl", "model"
CHECKPOINTS = "checkpoints"
DESCRIPTION = "description"  # a model directory without weights: the run's own tokenizer and specification
BEST_DEV = "best-dev"  # not "dev", where users put what `eval` writes


class _Record(msgspec.Struct):
    kind: Literal["train", "dev"]
    step: int


def read_log(directory: Path) -> list[dict[str, Any]]:
    """The records of a run's metrics.jsonl; none if there is no such file."""
    records = []
    for line in (directory / LOG).read_bytes().splitlines() if (directory / LOG).exists() else ():
        with contextlib.suppress(msgspec.DecodeError):  # torn by a kill, or written by another tool
            msgspec.json.decode(line, type=_Record)
            records.append(msgspec.json.decode(line))
    return records
