"""`eval`."""

import logging
from argparse import Namespace

from graphdst_jax.cli.arguments import load_corpus_and_split
from graphdst_jax.cli.models import load_tracker
from graphdst_jax.cli.output import print_json
from graphdst_jax.evaluation import evaluate as evaluation
from graphdst_jax.evaluation.output_directory import REPORT, require_same_evaluation, require_writable, write_evaluation
from graphdst_jax.run_layout import MODEL, RECORD, read_log
from graphdst_jax.weights.model_files import find_model_directory

log = logging.getLogger(__name__)


def run_eval(arguments: Namespace) -> None:
    """Evaluate a model on a split, write the evaluation directory and print the metrics."""
    stored = require_writable(arguments.out, with_predictions=True)
    tracker = load_tracker(arguments)
    corpus, split = load_corpus_and_split(arguments)
    if stored:
        require_same_evaluation(
            stored, evaluation.describe_evaluation(tracker.predictor, corpus, split, arguments.oracle)
        )
    arguments.out.mkdir(parents=True, exist_ok=True)  # to fail now, not after the roll-out
    result = evaluation.evaluate(tracker.predictor, corpus, split, arguments.oracle, progress=True)
    if unknown := result.metrics["unknown_slots"]:
        log.warning("the model never had these slots, which count as misses: %s", ", ".join(unknown))
    if count := result.metrics["truncated_turns"]:
        log.warning("in %d turns, part of the previous turn or of the state did not fit model.max_length", count)
    result.metrics.update(data=arguments.data)
    model = find_model_directory(arguments.model).resolve()
    training_log = read_log(model.parent) if model.name == MODEL and (model.parent / RECORD).exists() else []
    write_evaluation(arguments.out, result, corpus.schema, training_log, with_predictions=True)
    print_json(result.metrics)
    log.info("the report is %s", arguments.out / REPORT)
