"""The rows of a benchmark's report, and their table."""

import platform
from importlib import metadata
from statistics import median
from typing import Any

from benchmarks.worker import JobSummary
from graphdst_jax.cli.output import print_table


def describe_versions() -> dict[str, str]:
    """Python's version, and those of the installed frameworks."""
    found = {name: item.version for name in ("jax", "flax", "torch") for item in metadata.distributions(name=name)}
    return {"python": platform.python_version()} | found


def build_row(
    job: str, config: str, system: str, summary: JobSummary, timings: list[tuple[float, Any]], peak_flops: float
) -> dict[str, Any]:
    """Summarise the `timings` of a job's rounds: each round's seconds, and those spent waiting for input."""
    seconds, waits = zip(*timings, strict=True)
    typical = median(seconds)
    return {
        "job": job,
        "config": config,
        "system": system,
        "turns_per_second": summary.turns / typical,
        "spread": [summary.turns / max(seconds), summary.turns / min(seconds)],
        "tokens_per_turn": summary.tokens_per_turn,
        "model_flop_utilisation": summary.flops / typical / peak_flops,
        "input_wait_share": median(waits) / typical if job == "train" else None,
        "compile_seconds": max(0, summary.first_round_seconds - typical),
    }


def print_rows(rows: list[dict[str, Any]]) -> None:
    """Print each row beside JAX's rate on the same job and config."""
    ours = {(row["job"], row["config"]): row["turns_per_second"] for row in rows if row["system"] == "jax"}
    table = [["", "turns/s", "spread", "jax over this", "FLOP utilisation", "compile s", "peak GB"]]
    for row in rows:
        rate, (low, high), jax_rate = row["turns_per_second"], row["spread"], ours.get((row["job"], row["config"]))
        table.append([
            f"{row['job']} {row['config']} {row['system']}",
            f"{rate:.2f}",
            f"{low:.2f} to {high:.2f}",
            f"{jax_rate / rate:.2f}x" if jax_rate else "",
            f"{row['model_flop_utilisation']:.0%}",
            f"{row['compile_seconds']:.0f}",
            f"{row['peak_device_gb'] or row['peak_host_gb']:.1f}",
        ])  # fmt: skip
    print_table(table)
