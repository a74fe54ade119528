"""Running a model over a labelled split."""

from collections.abc import Collection
from typing import Any

from graphdst_jax.data.corpus import Corpus
from graphdst_jax.evaluation.alignment import SchemaAlignment
from graphdst_jax.evaluation.metrics import (
    Evaluation,
    collect_change_outcomes,
    compute_calibration_error,
    compute_operation_metrics,
    compute_state_metrics,
    count_unknown_slots,
)
from graphdst_jax.evaluation.provenance import compute_predictions_digest, describe_data
from graphdst_jax.inference.predictor import Predictor
from graphdst_jax.inference.rollout import roll_out
from graphdst_jax.state import Oracle, TrackedTurn, get_states


def evaluate(
    predictor: Predictor, corpus: Corpus, split: str, oracles: Collection[Oracle] = (), progress: bool = False
) -> Evaluation:
    """Track a split from empty states, and score it. The result spells slots as the corpus does.

    Args:
        predictor: The model, as in `Tracker.predictor`.
        corpus: Its text is normalised for the model if necessary.
        split: `train`, `dev` or `test`.
        oracles: Any of `state`, `operation` and `value`, to take from gold.
        progress: Whether to show a progress bar on a terminal.

    Raises:
        UserError: The split is empty, or the model cannot read its text.
    """
    alignment = SchemaAlignment(predictor.spec.schema, corpus.schema)
    dialogues = alignment.convert_dialogues(corpus.normalise_for(predictor.spec.schema.normaliser).split(split))
    tracked = roll_out(predictor, dialogues, oracles, progress, return_graph_view=True, schema=alignment.model_schema)
    evaluation = score_predictions(predictor, corpus, split, tracked)
    evaluation.metrics.update(
        describe_evaluation(predictor, corpus, split, oracles),
        predictions_digest=compute_predictions_digest(evaluation.dialogues, get_states(evaluation.tracked)),
    )
    return evaluation


def describe_evaluation(
    predictor: Predictor, corpus: Corpus, split: str, oracles: Collection[Oracle]
) -> dict[str, Any]:
    """The keys of the metrics that identify an evaluation, and are known before it runs."""
    return describe_data(corpus, split) | {"oracles": list(oracles)} | predictor.provenance


def score_predictions(predictor: Predictor, corpus: Corpus, split: str, tracked: list[list[TrackedTurn]]) -> Evaluation:
    """Compute the state and operation metrics of `tracked`, which spells slots as the model does."""
    spec, dialogues = predictor.spec, corpus.split(split)
    alignment = SchemaAlignment(spec.schema, corpus.schema)
    tracked, schema = alignment.convert_predictions(tracked), alignment.scoring_schema
    confidences, is_correct = collect_change_outcomes(dialogues, tracked, schema)
    metrics = (
        # The corpus's own schema, so that `score` gives the same figures for these predictions.
        compute_state_metrics(dialogues, get_states(tracked), corpus.schema)
        | compute_operation_metrics(dialogues, tracked, schema, spec.operations)
        | {
            "calibration_error": compute_calibration_error(confidences, is_correct) if len(confidences) else None,
            "truncated_turns": sum(turn.truncated for turns in tracked for turn in turns),
            "layout": spec.options.layout,
            "unknown_slots": count_unknown_slots((t.labels for dialogue in dialogues for t in dialogue.turns), schema),
        }
    )
    return Evaluation(metrics, dialogues, tracked)
