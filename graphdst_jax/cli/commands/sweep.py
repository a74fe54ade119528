"""`sweep`."""

# Importing JAX takes seconds, which an invalid command should not wait for.
__lazy_modules__ = ["graphdst_jax.training.sweep"]

from argparse import Namespace

from graphdst_jax.cli.arguments import load_training_corpus, override_data, silence_orbax_logs
from graphdst_jax.cli.output import format_percentages, print_json, print_table
from graphdst_jax.training.sweep import VariantResult, sweep
from graphdst_jax.variants import load_variants

_COLUMNS = ["split", "mean", "95% interval", "against", "difference", "95% interval", "by seed"]


def run_sweep(arguments: Namespace) -> None:
    """Train the variants, and print their comparison."""
    variants = load_variants(arguments.variants, arguments.config, arguments.set, arguments.seeds)
    variants = [variant._replace(config=override_data(variant.config, arguments.data)) for variant in variants]
    corpus = load_training_corpus(variants[0].config, arguments.protocol)

    silence_orbax_logs()
    rows = sweep(variants, corpus, arguments.out, arguments.test)
    if arguments.json:
        print_json([row._asdict() for row in rows])
        return
    joint = [
        _format_row(row, row.accuracy, row.interval, row.difference, row.difference_interval, row.by_seed)
        for row in rows
    ]
    print_table([["joint goal accuracy, %", *_COLUMNS], *joint])
    if transfer := [
        _format_row(
            row,
            row.transfer_accuracy,
            row.transfer_interval,
            row.transfer_difference,
            row.transfer_difference_interval,
            row.transfer_by_seed,
        )
        for row in rows
        if row.transfer_accuracy is not None and row.transfer_interval and row.transfer_by_seed
    ]:
        print()
        print_table([["transfer accuracy, %", *_COLUMNS], *transfer])


def _format_row(
    row: "VariantResult",
    accuracy: float,
    interval: list[float],
    difference: float | None,
    difference_interval: list[float] | None,
    by_seed: list[float],
) -> list[str]:
    gap = ["", "", ""]
    if difference is not None and difference_interval:
        gap = [
            format_percentages(accuracy - difference),
            format_percentages(difference, sign="+"),
            format_percentages(*difference_interval, sign="+"),
        ]
    scores = format_percentages(accuracy), format_percentages(*interval)
    return [row.variant, row.split, *scores, *gap, " ".join(map(format_percentages, by_seed))]
