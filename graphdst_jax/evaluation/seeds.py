"""Finds and reads the evaluations that form one side of a comparison, one for each seed."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.evaluation.output_directory import COUNTS, StoredEvaluation, read_evaluation
from graphdst_jax.run_layout import BEST_DEV, RECORD, RESULT

log = logging.getLogger(__name__)


def read_seeds(directory: Path, split: str | None = None) -> dict[str, StoredEvaluation]:
    """An evaluation directory, or each one within `directory`, by seed. With `split`, seeds are runs.

    The key is `seed-N` for runs that all record different seeds, and the directory's name otherwise.
    """
    if split:
        sources = _find_runs(directory)
        evaluations = [read_run_evaluation(run, split) for run in sources]
    else:
        sources = _find_evaluations(directory)
        evaluations = [read_evaluation(source) for source in sources]
    names = [source.name for source in sources]
    if len(sources) > 1:
        systems = {(own.provenance.oracles or None, own.provenance.layout) for own in evaluations}
        if len(systems) > 1:
            raise UserError(
                f"{', '.join(names)} in {directory} are not seeds of one system: their oracles or layouts differ"
            )
        log.info("taking as seeds of %s: %s", directory, ", ".join(names))
    seeds = [read_run_config(run).get("seed") for run in sources] if split else []
    keys = [f"seed-{seed}" for seed in seeds] if len({*map(str, seeds)} - {"None"}) == len(sources) else names
    return dict(zip(keys, evaluations, strict=True))


def read_run_evaluation(run: Path, split: str) -> StoredEvaluation:
    """The scores of a finished run's best model on `split`."""
    directory = run / (BEST_DEV if split == "dev" else split)
    if not (run / RESULT).exists():
        raise UserError(f"{run} has not finished training")
    if not (directory / COUNTS).exists():
        raise UserError(f"{run} has no {split} scores; write them with eval --split {split} --out {directory}")
    evaluation = read_evaluation(directory)
    if (stored_split := evaluation.provenance.split) not in (None, split):
        raise UserError(f"{directory} holds scores of the {stored_split} split, not of {split}; move it away")
    return evaluation


def read_run_config(run: Path) -> dict[str, Any]:
    """The config in run.json as it is stored, without the defaults of settings that were added later."""
    with prefix_errors(run / RECORD, msgspec.DecodeError):
        return msgspec.json.decode((run / RECORD).read_bytes(), type=_RunRecord).config


def require_same_scoring_rule(evaluations: Iterable[StoredEvaluation]) -> None:
    """Raise UserError if `evaluations` record different scoring rules. Format 1 records none."""
    directories = {own.provenance.scoring: own.directory for own in evaluations if own.provenance.scoring}
    if len(directories) > 1:
        rules = "; ".join(f"{directory} has {rule}" for rule, directory in directories.items())
        raise UserError(f"the scoring rules differ: {rules}. Score all predictions with one --data")


class _RunRecord(msgspec.Struct):
    config: dict[str, Any] = {}


def _find_evaluations(directory: Path) -> list[Path]:
    if (directory / COUNTS).exists():
        return [directory]
    if found := [file.parent for file in sorted(directory.glob(f"*/{COUNTS}")) if file.parent.name != BEST_DEV]:
        return found
    raise UserError(
        f"{directory} is neither an evaluation directory nor a directory of them. To compare runs, give --split"
    )


def _find_runs(directory: Path) -> list[Path]:
    if (directory / RECORD).exists():
        return [directory]
    if found := sorted(file.parent for file in directory.glob(f"*/{RECORD}")):
        return found
    raise UserError(f"{directory} is neither a run nor a directory of them")
