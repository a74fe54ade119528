"""report.html: one file that fetches nothing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
import msgspec

from graphdst_jax.evaluation.analysis import Accuracy, analyse
from graphdst_jax.evaluation.metrics import Evaluation
from graphdst_jax.evaluation.provenance import Provenance
from graphdst_jax.evaluation.report_data import build_report_data, encode_embedded_json
from graphdst_jax.schema import Schema
from graphdst_jax.utils.flattening import flatten_record
from graphdst_jax.utils.garbage_collection import disable_garbage_collection

_MAX_BARS = 12
_MAX_POINTS = 400
_MAX_CONFUSIONS = 30

Record = Mapping[str, Any]


def render_report(evaluation: Evaluation, schema: Schema, training_log: Sequence[Record] = ()) -> str:
    """`training_log` holds the lines of a run's metrics.jsonl."""
    metrics, dialogues, tracked = evaluation
    with disable_garbage_collection():
        analysis = analyse(dialogues, tracked, schema)
        data = build_report_data(dialogues, tracked, analysis.errors)
    provenance, missed, surplus = (
        msgspec.convert(metrics, Provenance),
        analysis.missed_updates,
        analysis.surplus_updates,
    )
    return render_page(
        "report.html",
        data,
        metrics=metrics,
        provenance=provenance,
        settings=flatten_record(provenance.model.config or {}),
        analysis=analysis,
        by_turn=_merge_tail(analysis.by_turn),
        by_graph_size=_merge_tail(analysis.by_graph_size),
        confusions=analysis.confusions.most_common(_MAX_CONFUSIONS),
        updates=[(slot, missed[slot], surplus[slot]) for slot, _ in (missed + surplus).most_common()],
        curves=list(_iterate_curves(training_log)),
    )


def render_page(template: str, data: Any, **context: Any) -> str:
    """Render `template` with `context` escaped, and with `data` embedded for its script."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    return environment.get_template(template).render(context, embedded_json=encode_embedded_json(data))


def _merge_tail(accuracies: Mapping[int, Accuracy]) -> dict[str, Accuracy]:
    """The long tail shares the last bar."""
    keys, bars = list(accuracies), defaultdict(list)
    for index, key in enumerate(keys):
        is_tail = len(keys) > _MAX_BARS and index >= _MAX_BARS - 1
        bars[f"{keys[_MAX_BARS - 1]}+" if is_tail else str(key)].append(accuracies[key])
    return {name: Accuracy(*map(sum, zip(*parts, strict=True))) for name, parts in bars.items()}


def _iterate_curves(log: Sequence[Record]) -> Iterator[dict[str, Any]]:
    for title, kind, key in [
        ("Training loss", "train", "loss"),
        ("Dev joint goal accuracy", "dev", "joint_goal_accuracy"),
    ]:
        points = [(record.get("step"), record.get(key)) for record in log if record.get("kind") == kind]
        # Other programs may append to the log.
        if points := [point for point in points if all(isinstance(x, int | float) for x in point) and point[0]]:
            # From the end, so that the last point is kept.
            points = points[:: -1 - len(points) // _MAX_POINTS][::-1]
            yield {"title": title, "points": points, "is_share": kind == "dev"}
