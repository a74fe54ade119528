"""Variants times seeds: train what is missing, and compare every variant with the first."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgspec

from graphdst_jax.config import Config
from graphdst_jax.data.corpus import Corpus
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.evaluation.bootstrap import Runs, bootstrap_accuracy, score_counts, stack_counts
from graphdst_jax.evaluation.compare import compare_runs
from graphdst_jax.evaluation.evaluate import evaluate
from graphdst_jax.evaluation.output_directory import get_sweep_marker_name, write_evaluation
from graphdst_jax.evaluation.seeds import read_run_config, read_run_evaluation
from graphdst_jax.inference.loading import load_predictor
from graphdst_jax.run_layout import RECORD, RESULT, read_log
from graphdst_jax.training.initialisation import build_initial_model
from graphdst_jax.training.run import train
from graphdst_jax.training.run_directory import (
    adopt_stored_recipe,
    check_run,
    compute_split_fingerprint,
    describe_run,
    read_run_record,
)
from graphdst_jax.training.splits import ensure_dev_split
from graphdst_jax.training.trainer import Trainer
from graphdst_jax.utils.flattening import flatten_record
from graphdst_jax.utils.storage import parse_output_path, replace_atomically
from graphdst_jax.variants import Variant

log = logging.getLogger(__name__)

_MAX_NAME_BYTES = 255


class VariantResult(NamedTuple):
    """Joint goal accuracy as fractions. The 95% intervals are over dialogues and seeds."""

    variant: str
    split: str
    by_seed: list[float]
    accuracy: float
    interval: list[float]
    difference: float | None  # from the first variant, on the same seeds if that has them all
    difference_interval: list[float] | None
    # The same for transfer accuracy. None if gold has no transfer, or a stored run did not count them.
    transfer_by_seed: list[float] | None = None
    transfer_accuracy: float | None = None
    transfer_interval: list[float] | None = None
    transfer_difference: float | None = None
    transfer_difference_interval: list[float] | None = None


def sweep(variants: Sequence[Variant], corpus: Corpus, out: str | Path, test: bool = False) -> list[VariantResult]:
    """Train each variant and seed, and compare every variant with the first.

    Args:
        variants: Each run is `out/VARIANT/seed-N`. Finished runs are kept, so a sweep can be resumed or extended.
        corpus: Shared by all runs.
        out: The sweep's directory.
        test: Whether to score test as well as dev.

    Raises:
        UserError: A variant is invalid or conflicts with `out`. This is checked before any training.
    """
    if repeated := [name for name, count in Counter(v.name.casefold() for v in variants).items() if count > 1]:
        raise UserError(f"two variants have the same name, apart from letter case: {repeated[0]}")
    mark = get_sweep_marker_name(compute_split_fingerprint(corpus, "test")) if test else None
    output_directory = parse_output_path(out)
    stored_runs = sorted(file.parent for file in output_directory.glob(f"*/seed-*/{RECORD}"))
    variants = [_adopt_sweep_recipe(variant, stored_runs) for variant in _reset_graphs(variants, stored_runs)]
    runs = {variant.name: _plan_runs(variant, output_directory) for variant in variants}
    # Once for all seeds, since only scores on the same dialogues compare. A stored sweep keeps its own.
    resumed = [run for variant_runs in runs.values() for run in variant_runs if run in stored_runs]
    corpus = ensure_dev_split(corpus, variants[0].config, next(iter(resumed or stored_runs), None))
    for variant in variants:
        log.info("checking variant %r", variant.name)
        with prefix_errors(f"variant {variant.name}"):
            _validate_runs(runs[variant.name], corpus, mark)

    # Seed by seed, so that a sweep cut short has seen every variant.
    queue = sorted((run for variant_runs in runs.values() for run in variant_runs.items()), key=lambda run: run[1].seed)
    for number, (directory, config) in enumerate(queue, start=1):
        log.info("run %d of %d: %s", number, len(queue), directory)
        train(config, corpus, directory)
        if mark and not (directory / "test").exists():
            _evaluate_test_split(directory, config, corpus, mark)
        jax.clear_caches()
    splits = ["dev", "test"] if test else ["dev"]
    return [
        row
        for split in splits
        for row in _summarise_variants({name: [*variant_runs] for name, variant_runs in runs.items()}, split)
    ]


def _adopt_sweep_recipe(variant: Variant, stored_runs: Sequence[Path]) -> Variant:
    """New runs in a format-1 sweep get its recipe too, or their gain from today's would be credited to the variant."""
    records = map(read_run_record, sorted(stored_runs, key=lambda run: run.parent.name != variant.name))
    adopted = adopt_stored_recipe(variant.config, next((r for r in records if r and r.format_version == 1), None))
    return variant._replace(config=msgspec.structs.replace(adopted, encoder=variant.config.encoder))


def _reset_graphs(variants: Sequence[Variant], stored_runs: Sequence[Path]) -> Sequence[Variant]:
    """Default `train.reset_graph` to true, or only the variant that matches `init_from` would start trained."""

    def is_unset(config: Config) -> bool:
        return bool(config.init_from) and config.train.reset_graph is None

    if not any(is_unset(variant.config) for variant in variants):
        return variants
    for run in stored_runs:
        settings = flatten_record(read_run_config(run))
        if settings.get("init_from") and settings.get("train.reset_graph") is None:
            log.warning(
                "%s was trained without train.reset_graph, so this sweep continues without it: a variant whose graph "
                "matches that of init_from starts with trained weights. Choose a new --out for a fair comparison",
                run,
            )
            return variants
    replace = msgspec.structs.replace
    return [
        variant._replace(config=replace(variant.config, train=replace(variant.config.train, reset_graph=True)))
        if is_unset(variant.config)
        else variant
        for variant in variants
    ]


def _plan_runs(variant: Variant, out: Path) -> dict[Path, Config]:
    if not re.fullmatch(r"\w[\w .+=-]*", variant.name) or len(variant.name.encode()) > _MAX_NAME_BYTES:
        raise UserError(
            f"the variant {variant.name!r} names a directory, so it takes only letters, digits and _ . + = -, "
            f"and at most {_MAX_NAME_BYTES} bytes"
        )
    seeds = range(variant.config.seed, variant.config.seed + variant.seeds)
    return {out / variant.name / f"seed-{seed}": msgspec.structs.replace(variant.config, seed=seed) for seed in seeds}


def _validate_runs(runs: dict[Path, Config], corpus: Corpus, mark: str | None) -> None:
    """Raise now any UserError that these runs would raise when they start."""
    for directory, config in runs.items():
        check_run(directory, describe_run(config, corpus))
        if mark and (directory / "test").exists() and not (directory / "test" / mark).exists():
            raise UserError(f"{directory / 'test'} is not this sweep's evaluation of this test split; move it away")
    if not all((directory / RESULT).exists() for directory in runs):
        Trainer(config, corpus, build_initial_model(config, corpus))


def _evaluate_test_split(directory: Path, config: Config, corpus: Corpus, mark: str) -> None:
    graph = config.model.graph
    predictor = load_predictor(directory, config.runtime.precision, graph.layer, graph.builder)
    evaluation = evaluate(predictor, corpus, "test", progress=True)
    evaluation.metrics.update(data=config.data)
    with replace_atomically(directory / "test") as partial:
        write_evaluation(partial, evaluation, corpus.schema, read_log(directory), with_predictions=True)
        (partial / mark).touch()


def _summarise_variants(runs: dict[str, list[Path]], split: str) -> list[VariantResult]:
    rows, baseline = [], None
    for name, directories in runs.items():
        seeds = {directory.name: read_run_evaluation(directory, split).counts for directory in directories}
        joint_gap: dict[str, Any] = (
            compare_runs(_select_matching_seeds(baseline, seeds), seeds, by_domain=False) if baseline else {}
        )
        transfer_gap = joint_gap.get("transfer_accuracy") or {}
        tables = stack_counts([*seeds.values()])
        joint = bootstrap_accuracy(tables.joint)
        transfer = None if tables.transfer is None else bootstrap_accuracy(tables.transfer)
        rows.append(
            VariantResult(
                variant=name,
                split=split,
                by_seed=[score_counts(counts[None]) for counts in tables.joint],
                accuracy=joint.value,
                interval=joint.interval,
                difference=joint_gap.get("difference"),
                difference_interval=joint_gap.get("interval"),
                transfer_by_seed=None if tables.transfer is None else [score_counts(c[None]) for c in tables.transfer],
                transfer_accuracy=transfer.value if transfer else None,
                transfer_interval=transfer.interval if transfer else None,
                transfer_difference=transfer_gap.get("difference"),
                transfer_difference_interval=transfer_gap.get("interval"),
            )
        )
        baseline = baseline or seeds
    return rows


def _select_matching_seeds(baseline: Runs, seeds: Collection[str]) -> Runs:
    """The baseline's runs with `seeds`, if it has them all. A seed fixes the batches of every variant."""
    return {seed: baseline[seed] for seed in seeds} if baseline.keys() >= set(seeds) else baseline
