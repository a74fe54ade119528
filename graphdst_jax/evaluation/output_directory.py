"""The directory that `eval` and `score` write, and `compare` reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from graphdst_jax.data.corpus import replace_labels
from graphdst_jax.data.formats.native import encode_dialogues
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.evaluation.bootstrap import DialogueCounts, Run
from graphdst_jax.evaluation.compare import find_differing_dialogue
from graphdst_jax.evaluation.metrics import Evaluation
from graphdst_jax.evaluation.predictions import PREDICTIONS
from graphdst_jax.evaluation.provenance import Provenance
from graphdst_jax.evaluation.report import Record, render_report
from graphdst_jax.schema import Schema
from graphdst_jax.state import get_states
from graphdst_jax.utils.file_sets import replace_files
from graphdst_jax.utils.storage import encode_json

METRICS, REPORT, COUNTS = "metrics.json", "report.html", "tallies.json"


class StoredEvaluation(NamedTuple):
    """What `compare` needs of an evaluation directory."""

    directory: Path
    provenance: Provenance
    counts: Run


def read_evaluation(directory: Path) -> StoredEvaluation:
    """Read tallies.json and, if it exists, metrics.json. Raises UserError if either is invalid."""
    with prefix_errors(directory / COUNTS, msgspec.DecodeError):
        counts = msgspec.json.decode((directory / COUNTS).read_bytes(), type=dict[str, DialogueCounts])
        if not counts:
            raise UserError("it lists no dialogues")
        for dialogue_id, own in counts.items():
            pairs = [own.joint, *own.domains.values(), *filter(None, [own.transfer])]
            if any(not total or correct > total for correct, total in pairs):
                raise UserError(f"dialogue {dialogue_id} has a total of 0, or a correct count above its total")
    with prefix_errors(directory / METRICS, msgspec.DecodeError):
        content = (directory / METRICS).read_bytes() if (directory / METRICS).exists() else b"{}"
        return StoredEvaluation(directory, msgspec.json.decode(content, type=Provenance), counts)


def require_writable(directory: Path, with_predictions: bool) -> StoredEvaluation | None:
    """Return the earlier `eval` (if `with_predictions`) or `score` in `directory`. Refuse any other file."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is not a directory")
    names = [METRICS, REPORT, COUNTS, *([PREDICTIONS] if with_predictions else [])]
    if not (existing := [name for name in names if (directory / name).exists()]):
        return None
    if COUNTS in existing and METRICS in existing:
        stored = read_evaluation(directory)
        if stored.provenance.oracles is not None if with_predictions else stored.provenance.layout is None:
            return stored
    raise UserError(f"{directory} holds a {existing[0]} that this command did not write; choose another --out")


def require_same_evaluation(stored: StoredEvaluation, metrics: Mapping[str, Any], counts: Run | None = None) -> None:
    """Raise UserError unless the evaluation with `metrics` repeats `stored`. `counts` stand in for missing digests."""
    old, new = stored.provenance, msgspec.convert(metrics, Provenance)
    model_name = f"{old.model.name} with digest {str(old.model.digest)[:12]}"
    fields = {
        f"the model was {model_name}": (old.model.digest, new.model.digest),
        f"the split was {old.split}": (old.split, new.split),
        f"the oracles were {','.join(sorted(old.oracles or ())) or 'none'}": (old.oracles, new.oracles),
        f"the precision was {old.precision}": (old.precision, new.precision),
        f"the scoring rule was {old.scoring}": (old.scoring, new.scoring),
        f"the dialogues were other ones, from {old.data}": (old.data_digest, new.data_digest),
    }
    differences = [text for text, (before, now) in fields.items() if before is not None and before != now]
    if counts and not differences:
        if find_differing_dialogue(stored.counts, counts) is not None:
            differences.append(f"the dialogues were other ones, from {old.data}")
        elif old.oracles is not None and old.model.digest is None and not _are_turn_counts_equal(stored.counts, counts):
            differences.append("it names no model, and its scores differ")
    if differences:
        raise UserError(f"{stored.directory} holds another evaluation: {'; '.join(differences)}. Choose another --out")


def _are_turn_counts_equal(a: Run, b: Run) -> bool:
    return all((a[name].joint, a[name].domains) == (b[name].joint, b[name].domains) for name in a)


def get_sweep_marker_name(fingerprint: str) -> str:
    """A file of this name marks a directory as a sweep's own evaluation of the dialogues with this fingerprint."""
    return f".{fingerprint}"


def write_scores(directory: Path, evaluation: Evaluation, schema: Schema) -> None:
    """Write all that `compare` needs."""
    replace_files(directory, _encode_scores(evaluation.count_by_dialogue(schema), evaluation.metrics))


def write_evaluation(
    directory: Path,
    evaluation: Evaluation,
    schema: Schema,
    training_log: Sequence[Record] = (),
    *,
    with_predictions: bool,
) -> None:
    """Write the scores, the report and, if `with_predictions`, the predicted states: all of them or none.

    Raises:
        UserError: `directory` holds another evaluation, or a file of one of these names that is no evaluation's.
    """
    counts = evaluation.count_by_dialogue(schema)
    files = {REPORT: render_report(evaluation, schema, training_log).encode()}
    if with_predictions:
        confidences = [[turn.confidence for turn in turns] for turns in evaluation.tracked]
        predicted = replace_labels(evaluation.dialogues, get_states(evaluation.tracked), confidences)
        files[PREDICTIONS] = encode_dialogues(predicted)
    if stored := require_writable(directory, with_predictions):
        require_same_evaluation(stored, evaluation.metrics, counts)
    else:  # `rm DIRECTORY/*` leaves the hidden marker
        for marker in directory.glob(get_sweep_marker_name("[0-9a-f]" * 64)):
            marker.unlink()
    replace_files(directory, files | _encode_scores(counts, evaluation.metrics))


def _encode_scores(counts: Run, metrics: Mapping[str, Any]) -> dict[str, bytes]:
    return {METRICS: encode_json(metrics), COUNTS: msgspec.json.encode(counts)}
