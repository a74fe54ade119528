"""The paired comparison of two systems on the same dialogues."""

from typing import Any

from graphdst_jax.errors import UserError
from graphdst_jax.evaluation.bootstrap import (
    Counts,
    Estimate,
    Run,
    Runs,
    draw_seed_weights,
    estimate_accuracies,
    stack_counts,
)


def compare_runs(a: Runs, b: Runs, by_domain: bool = True) -> dict[str, Any]:
    """B minus A with its 95% interval: joint goal accuracy, overall and by domain, and transfer accuracy."""
    runs = [*a.values(), *b.values()]
    for run in runs[1:]:
        if (dialogue_id := find_differing_dialogue(runs[0], run)) is not None:
            raise UserError(f"these evaluations are not of the same labelled dialogues: {dialogue_id} differs")
    tables, seed_weights = stack_counts(runs), draw_seed_weights([*a], [*b])

    def compute_difference(counts: Counts) -> dict[str, Any]:
        first, second = estimate_accuracies(counts, seed_weights)
        difference = Estimate(second.value - first.value, second.draws - first.draws)
        return {"a": first.value, "b": second.value, "difference": difference.value, "interval": difference.interval}

    return compute_difference(tables.joint) | {
        "seeds": [len(a), len(b)],
        "transfer_accuracy": None if tables.transfer is None else compute_difference(tables.transfer),
        "domains": {domain: compute_difference(counts) for domain, counts in tables.domains.items() if by_domain},
    }


def find_differing_dialogue(a: Run, b: Run) -> str | None:
    """The id of a dialogue that only one run has, or whose labels differ. None if there is none."""
    return min(
        a.keys() ^ b.keys()
        or (name for name in a if a[name].gold != b[name].gold or a[name].domains.keys() != b[name].domains.keys()),
        default=None,
    )
