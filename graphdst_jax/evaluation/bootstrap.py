"""Confidence intervals of accuracies, by resampling dialogues and seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from jaxtyping import Float, Int

RESAMPLES = 5000
_CHUNK_SIZE = 2**17  # drawn indices at a time, so that they stay in the CPU's cache

_Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
CountPair = tuple[_Count, _Count]  # correct, and all


class DialogueCounts(msgspec.Struct, omit_defaults=True):
    """One dialogue's (correct turns, turns), overall and among those where gold has a domain."""

    joint: CountPair
    domains: dict[str, CountPair]
    gold: str  # a fingerprint of the labels, so that only like is compared with like
    transfer: CountPair | None = None  # of updates, not turns. None if gold has none, and in format 1


Run = Mapping[str, DialogueCounts]  # by dialogue id
Runs = Mapping[str, Run]  # by seed
Counts = Int[np.ndarray, "run dialogue 2"]


class CountTables(NamedTuple):
    """The counts of each metric, for the dialogues that it applies to."""

    joint: Counts
    transfer: Counts | None  # None if gold has no transfer, or a run did not count them
    domains: dict[str, Counts]


class Estimate(NamedTuple):
    """An accuracy or a difference of accuracies, with its value in each bootstrap draw."""

    value: float
    draws: Float[np.ndarray, "draw"]

    @property
    def interval(self) -> list[float]:
        """The central 95% of `draws`."""
        return np.quantile(self.draws, [0.025, 0.975]).tolist()


def stack_counts(runs: Sequence[Run]) -> CountTables:
    """Tabulate `runs`, which must have the same dialogues and labels."""
    joint, transfer, domains = [], [], defaultdict(list)
    for dialogue_id in sorted(runs[0]):
        counts = [run[dialogue_id] for run in runs]
        joint.append([own.joint for own in counts])
        if counted := [own.transfer for own in counts if own.transfer]:
            transfer.append(counted)
        for domain in counts[0].domains:
            domains[domain].append([own.domains[domain] for own in counts])

    def build_table(rows: list[list[CountPair]]) -> Counts:
        return np.array(rows).swapaxes(0, 1)

    has_transfer = transfer and all(len(row) == len(runs) for row in transfer)
    return CountTables(
        build_table(joint),
        build_table(transfer) if has_transfer else None,
        {domain: build_table(domains[domain]) for domain in sorted(domains)},
    )


def score_counts(counts: Counts) -> float:
    """The accuracy, as the mean over runs."""
    return float(counts[..., 0].sum() / counts[..., 1].sum())


def draw_seed_weights(*sides: Sequence[str]) -> list[Float[np.ndarray, "draw _"]]:
    """For each side, the weight of each of its seeds in each draw with replacement.

    Each pick ranks all seeds at random, and a side takes the first that it has. So sides with the same seeds get the
    same picks, and sides with no seed in common get independent ones.
    """
    seeds, rng = sorted({seed for side in sides for seed in side}), np.random.default_rng(1)
    weights = [np.zeros((RESAMPLES, len(side))) for side in sides]
    for pick in range(max(map(len, sides))):
        ranks = rng.random((RESAMPLES, len(seeds)))
        for side, side_weights in zip(sides, weights, strict=True):
            if pick < len(side):
                picked = ranks[:, [seeds.index(seed) for seed in side]].argmin(axis=1)
                side_weights[np.arange(RESAMPLES), picked] += 1 / len(side)
    return weights


def estimate_accuracies(counts: Counts, seed_weights: Sequence[Float[np.ndarray, "draw _"]]) -> list[Estimate]:
    """Each side's accuracy, on the same draws of dialogues. `counts` has the runs of one side after another."""
    scores = _resample_dialogues(counts)
    starts = np.cumsum([weights.shape[1] for weights in seed_weights])[:-1]
    return [
        Estimate(score_counts(side_counts), (side_scores * weights).sum(axis=1))
        for side_counts, side_scores, weights in zip(
            np.split(counts, starts), np.split(scores, starts, axis=1), seed_weights, strict=True
        )
    ]


def bootstrap_accuracy(counts: Counts) -> Estimate:
    """The accuracy of one system, over dialogues and its runs."""
    return estimate_accuracies(counts, draw_seed_weights([str(index) for index in range(len(counts))]))[0]


def _resample_dialogues(counts: Counts) -> Float[np.ndarray, "draw run"]:
    dialogue_count, rng = counts.shape[1], np.random.default_rng(0)
    columns = np.vstack([counts[..., 0], counts[0, :, 1]])
    sums = np.empty((RESAMPLES, len(columns)))
    for chunk in np.array_split(sums, min(RESAMPLES, 1 + RESAMPLES * dialogue_count // _CHUNK_SIZE)):
        drawn = rng.integers(dialogue_count, size=(len(chunk), dialogue_count))
        chunk[:] = np.column_stack([column.take(drawn).sum(axis=1) for column in columns])
    return sums[:, :-1] / sums[:, -1:]
