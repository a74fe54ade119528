"""`score`, which does not need JAX."""

import logging
from argparse import Namespace

from graphdst_jax.cli.arguments import load_corpus_and_split
from graphdst_jax.cli.output import print_json
from graphdst_jax.evaluation.analysis import infer_tracked_turns
from graphdst_jax.evaluation.metrics import Evaluation, compute_state_metrics
from graphdst_jax.evaluation.output_directory import REPORT, require_writable, write_evaluation
from graphdst_jax.evaluation.predictions import read_predictions
from graphdst_jax.evaluation.provenance import compute_predictions_digest, describe_data

log = logging.getLogger(__name__)


def run_score(arguments: Namespace) -> None:
    """Score a file of predictions, write the evaluation directory and print the metrics."""
    require_writable(arguments.out, with_predictions=False)
    corpus, split = load_corpus_and_split(arguments)
    dialogues = corpus.split(split)
    states = read_predictions(arguments.predictions, corpus, split).states
    metrics = compute_state_metrics(dialogues, states, corpus.schema) | describe_data(corpus, split)
    metrics.update(predictions_digest=compute_predictions_digest(dialogues, states), data=arguments.data)
    tracked = [infer_tracked_turns(predicted, corpus.schema) for predicted in states]
    write_evaluation(arguments.out, Evaluation(metrics, dialogues, tracked), corpus.schema, with_predictions=False)
    print_json(metrics)
    log.info("the report is %s", arguments.out / REPORT)
