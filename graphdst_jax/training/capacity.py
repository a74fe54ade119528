"""The batch capacities of a run, fixed before its first step so that all its programs can be compiled then."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Int

from graphdst_jax.arrays import BatchCapacity
from graphdst_jax.features.batching import round_up
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.features.layout import TokenisedTurns

Sizes = Int[np.ndarray, "turn 4"]  # nodes, edges, updates and value tokens, in BatchCapacity's order


def count_sizes(graphs: GraphBuilder, turns: TokenisedTurns, value_lengths: Int[np.ndarray, "turn slot"]) -> Sizes:
    """What each turn takes of a batch's capacity. `value_lengths` is 0 for a slot without an update."""
    return np.column_stack(
        [
            graphs.count_sizes(turns),
            np.count_nonzero(value_lengths, axis=1),
            value_lengths.sum(axis=1),
        ]
    )


def compute_peak_sizes(
    sizes: Sizes, lengths: Int[np.ndarray, "turn"], epochs: Iterable[Int[np.ndarray, "step row micro_batch"]]
) -> dict[int, Int[np.ndarray, "4"]]:
    """For each padded length, the largest totals of any micro-batch. `epochs` hold turn indices, and -1 for padding."""
    sizes, lengths = np.pad(sizes, [(0, 1), (0, 0)]), np.pad(lengths, (0, 1))
    peaks: dict[int, np.ndarray] = {}
    for rows in epochs:
        totals, step_lengths = sizes[rows].sum(axis=1).max(axis=1), lengths[rows].max(axis=(1, 2))
        for length in np.unique(step_lengths).tolist():
            peaks[length] = np.maximum(peaks.get(length, 0), totals[step_lengths == length].max(axis=0))
    return dict(sorted(peaks.items()))


def build_capacity(turn_count: int, length: int, sizes: Iterable[float]) -> BatchCapacity:
    """Round `sizes` up to multiples of 8, counting the graph's padding node and edge."""
    nodes, edges, updates, value_tokens = (int(size) for size in sizes)
    graph = round_up(nodes + 1, 8) - 1, round_up(edges + 1, 8) - 1
    return BatchCapacity(turn_count, length, *graph, round_up(max(updates, 1), 8), round_up(max(value_tokens, 1), 8))


def choose_bucket_lengths(lengths: Int[np.ndarray, "turn"], count: int, limit: int) -> Int[np.ndarray, "bucket"]:
    """The at most `count` padded lengths, multiples of 8 or `limit`, that give `lengths` the least padding."""
    bounds, turn_counts = np.unique(np.minimum(-(-lengths // 8) * 8, limit), return_counts=True)
    covered = turn_counts.cumsum()
    # best[end]: the fewest tokens, and the bounds, for the turns up to bounds[end]. Each pass allows one more bucket.
    best = [(total * bound, [bound]) for total, bound in zip(covered, bounds, strict=True)]
    for _ in range(min(count, len(bounds)) - 1):
        best = [
            min(
                [
                    best[end],
                    *((t + (covered[end] - covered[i]) * bound, [*b, bound]) for i, (t, b) in enumerate(best[:end])),
                ]
            )
            for end, bound in enumerate(bounds)
        ]
    return np.array(best[-1][1])
