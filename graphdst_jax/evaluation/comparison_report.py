"""The report of one system against another, built from the turns that their own reports embed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graphdst_jax.errors import UserError
from graphdst_jax.evaluation.output_directory import COUNTS, REPORT, StoredEvaluation
from graphdst_jax.evaluation.report import render_page
from graphdst_jax.evaluation.report_data import ReportTurn, StateRow, find_embedded_json, read_report_dialogues
from graphdst_jax.utils.garbage_collection import disable_garbage_collection
from graphdst_jax.utils.storage import write_file

_DATA_KEY = "comparedDialogues"
_OUTCOMES = {(True, True): "both", (True, False): "only-a", (False, True): "only-b", (False, False): "neither"}


def write_comparison_report(
    directory: Path, sides: Sequence[Mapping[str, StoredEvaluation]], result: Mapping[str, Any]
) -> Path:
    """Write report.html and return its path. It shows the turns of one seed a side, a shared one if there is any.

    Args:
        directory: Its report.html is replaced only if that is a comparison too.
        sides: A's and B's evaluations, by seed.
        result: What `compare_runs` returned for them.
    """
    file = directory / REPORT
    if file.exists() and not (find_embedded_json(file) or b"").startswith(f'{{"{_DATA_KEY}"'.encode()):
        raise UserError(f"{directory} holds a {REPORT} that this command did not write; choose another --out")
    shared_seed = next((seed for seed in sides[0] if seed in sides[1]), None)
    seeds = [shared_seed or next(iter(side)) for side in sides]
    evaluations = [side[seed] for side, seed in zip(sides, seeds, strict=True)]
    with disable_garbage_collection():
        a, b = map(_read_turns, evaluations)
        dialogues = {name: [_merge_turns(*pair) for pair in zip(a[name], b[name], strict=True)] for name in a}
    turns = [turn for own in dialogues.values() for turn in own]
    slots = Counter((row[0], row[2]) for turn in turns for row in turn["state"] if row[2] != "both")
    names = sorted({name for name, _ in slots})
    gains = [(name, slots[name, "only-a"], slots[name, "only-b"]) for name in names]
    page = render_page(
        "comparison.html",
        {_DATA_KEY: [{"id": name, "turns": own} for name, own in dialogues.items()]},
        result=result,
        sides=[
            {"name": _get_display_name(own.directory), "seed": seed, "provenance": own.provenance}
            for own, seed in zip(evaluations, seeds, strict=True)
        ],
        dialogue_count=len(dialogues),
        outcomes=Counter(turn["outcome"] for turn in turns),
        slots=names,
        gains=sorted((row for row in gains if row[1] or row[2]), key=lambda row: -row[1] - row[2]),
    )
    write_file(file, page.encode())
    return file


def _read_turns(evaluation: StoredEvaluation) -> dict[str, list[ReportTurn]]:
    file = evaluation.directory / REPORT
    if not file.is_file():
        raise UserError(f"{evaluation.directory} has no {REPORT}; --out needs directories that eval or score wrote")
    turns = {dialogue.id: dialogue.turns for dialogue in read_report_dialogues(file)}
    counts = {name: (sum(map(_is_turn_correct, own)), len(own)) for name, own in turns.items()}
    if counts != {name: own.joint for name, own in evaluation.counts.items()}:
        raise UserError(f"{file} does not agree with the {COUNTS} beside it; evaluate again")
    return turns


def _is_turn_correct(turn: ReportTurn) -> bool:
    return not any(row.error for row in turn.state)


def _merge_turns(a: ReportTurn, b: ReportTurn) -> dict[str, Any]:
    """A row is [slot, gold, outcome, A's cell, B's cell], and a cell is [value, error, confidence]."""
    rows_a, rows_b = ({row.slot: row for row in turn.state} for turn in (a, b))
    rows = []
    for slot in sorted(rows_a | rows_b):
        empty = StateRow(slot, None, (), None, None)
        pair = rows_a.get(slot, empty), rows_b.get(slot, empty)
        outcome = _OUTCOMES[not pair[0].error, not pair[1].error]
        rows.append([slot, pair[0].gold, outcome, *((row.predicted, row.error, row.confidence) for row in pair)])
    outcome = _OUTCOMES[_is_turn_correct(a), _is_turn_correct(b)]
    return {"system": a.system, "user": a.user, "outcome": outcome, "state": rows}


def _get_display_name(directory: Path) -> str:
    """Reports are shared, so they show a directory's name and not its path."""
    return directory.resolve().name
