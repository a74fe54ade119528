"""`compare`, which does not need JAX."""

import logging
from argparse import Namespace
from typing import Any

from graphdst_jax.cli.output import format_percentages, print_json, print_table
from graphdst_jax.evaluation.compare import compare_runs
from graphdst_jax.evaluation.comparison_report import write_comparison_report
from graphdst_jax.evaluation.seeds import read_seeds, require_same_scoring_rule

log = logging.getLogger(__name__)


def run_compare(arguments: Namespace) -> None:
    """Print the paired difference between two evaluations, and with `--out` write their report."""
    sides = [read_seeds(directory, arguments.split) for directory in (arguments.a, arguments.b)]
    require_same_scoring_rule(evaluation for side in sides for evaluation in side.values())
    a, b = ({seed: evaluation.counts for seed, evaluation in side.items()} for side in sides)
    provenances = [[evaluation.provenance for evaluation in side.values()] for side in sides]
    result = compare_runs(a, b) | {
        "oracles": [sorted(side[0].oracles or ()) for side in provenances],
        "models": [[*dict.fromkeys(own.model.name for own in side if own.model.name)] for side in provenances],
        "precisions": [sorted({own.precision for own in side if own.precision}) for side in provenances],
    }
    if arguments.out:
        log.info("the report is %s", write_comparison_report(arguments.out, sides, result))
    if arguments.json:
        print_json(result)
    else:
        _print_tables(result)


def _print_tables(result: dict[str, Any]) -> None:
    def format_row(name: str, row: dict[str, Any]) -> list[str]:
        gap = format_percentages(row["difference"], sign="+"), format_percentages(*row["interval"], sign="+")
        return [name, format_percentages(row["a"]), format_percentages(row["b"]), *gap]

    oracles = [
        f"{side} with oracle {','.join(names)}" for side, names in zip("AB", result["oracles"], strict=True) if names
    ]
    suffix = f" ({'; '.join(oracles)})" if oracles else ""
    rows = [["joint accuracy, %", "A", "B", "B - A", "95% interval"], format_row(f"overall{suffix}", result)]
    rows += [format_row(domain, row) for domain, row in result["domains"].items()]
    if result["transfer_accuracy"]:
        rows += [[""] * 5, format_row("transfer accuracy, %", result["transfer_accuracy"])]
    print_table(rows)
    for side, models, precisions in zip("AB", result["models"], result["precisions"], strict=True):
        if models:
            log.info("%s is %s, in %s", side, ", ".join(models), " and ".join(precisions))
