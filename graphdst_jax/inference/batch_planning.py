"""The batch capacities that inference compiles, and the assignment of turns to them."""

import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from graphdst_jax.arrays import BatchCapacity
from graphdst_jax.features.batching import round_up
from graphdst_jax.features.layout import TokenisedTurns, count_min_state_tokens
from graphdst_jax.runtime.devices import Hardware
from graphdst_jax.spec import ModelSpec

_ACCELERATOR_BATCH_TOKENS = 16384
_CPU_BATCH_TURNS = 8
_SHORT_SEARCH_TOKENS = 160
# The fixed cost of a call, in tokens: kernel launches on an accelerator, and reading the weights on a CPU.
_ACCELERATOR_CALL_TOKENS, _CPU_CALL_TOKENS = 3000, 24
# A batch's capacity for each turn, and the least capacity of any batch. MultiWOZ's turns have 6 nodes and 1.1 updates.
_GRAPH_SIZE_PER_TURN, _MIN_GRAPH_SIZE = 16, 128
_UPDATES_PER_TURN, _MIN_UPDATES = 2, 4


class BatchPlanner:
    """Every turn fits one of `capacities`, whatever its length and graph, so nothing else is ever compiled.

    With `minimal`, there are only a few capacities, all for full batches. That suits dev evaluation, where
    compilation costs more than padding.
    """

    def __init__(self, spec: ModelSpec, hardware: Hardware, minimal: bool = False) -> None:
        self._topology = spec.topology
        self._device_count = len(hardware.devices)
        self._call_tokens = _CPU_CALL_TOKENS if hardware.is_cpu else _ACCELERATOR_CALL_TOKENS
        full_graph, slot_count = self._topology.bound_graph_size(), len(spec.schema.slots)
        # What a topology adds to the paper's graph with no slot filled, or with one, comes on top of the usual size.
        one_filled = self._topology.count_nodes_and_edges(np.eye(min(slot_count, 64), slot_count, dtype=bool))
        usual_graph = one_filled.max(axis=0) - (2, 1) + _GRAPH_SIZE_PER_TURN
        shapes = [
            (turn_count, length)
            for length in _plan_lengths(spec, hardware, minimal)
            for turn_count in _plan_turn_counts(spec, hardware, minimal, length)
        ]
        self.capacities = [
            _build_capacity(turn_count, length, usual_graph.tolist(), full_graph) for turn_count, length in shapes
        ]
        # The last capacity has the longest rows. Only it is sized for the largest graph of a schema with many domains.
        last = self.capacities[-1]
        self.capacities[-1] = last._replace(nodes=max(last.nodes, full_graph[0]), edges=max(last.edges, full_graph[1]))
        lengths = sorted({min(_SHORT_SEARCH_TOKENS, last.length), last.length})
        self.search_capacities = [BatchCapacity(1, length, *full_graph) for length in lengths]

    def assign_turns(self, turns: TokenisedTurns) -> Iterator[tuple[BatchCapacity, list[Int[np.ndarray, "row"]]]]:
        """Yield each call's capacity and the rows of `turns` for each device, from the longest turn down."""
        order = np.argsort(-turns.lengths, kind="stable")
        sizes = np.column_stack(
            [np.ones_like(order), self._topology.count_nodes_and_edges(turns.filled, turns.value_edges)[order]]
        )
        totals = np.pad(np.column_stack([sizes, turns.lengths[order]]).cumsum(axis=0), [(1, 0), (0, 0)]).T.copy()

        def split_across_devices(start: int, capacity: BatchCapacity) -> list[int]:
            bounds, limits = [start], (capacity.turns, capacity.nodes, capacity.edges)
            for _ in range(self._device_count):
                ends = (t.searchsorted(t[bounds[-1]] + n, "right") for t, n in zip(totals, limits, strict=False))
                bounds.append(min(ends) - 1)
            return bounds

        def compute_efficiency(capacity: BatchCapacity, bounds: list[int]) -> float:
            token_count = totals[-1, bounds[-1]] - totals[-1, bounds[0]]
            return token_count / (capacity.turns * capacity.length + self._call_tokens)

        start = 0
        while start < len(order):
            longest = turns.lengths[order[start]]
            shortest_fit = next(capacity.length for capacity in self.capacities if capacity.length >= longest)
            candidates = [capacity for capacity in self.capacities if capacity.length == shortest_fit]
            options = [
                (capacity, split_across_devices(start, capacity)) for capacity in (*candidates, self.capacities[-1])
            ]
            capacity, bounds = max(options, key=lambda option: compute_efficiency(*option))
            yield capacity, np.split(order[start : bounds[-1]], np.subtract(bounds[1:-1], start))
            start = bounds[-1]


def _plan_lengths(spec: ModelSpec, hardware: Hardware, minimal: bool) -> list[int]:
    # A CPU's time grows with every padded token, unless the encoder is so small that compilation dominates.
    if hardware.is_cpu and spec.bert.hidden_size >= 256:
        length, growth = (96, 1.3) if minimal else (48, 1.06)
    else:
        length, growth = 128, 4 if minimal or hardware.is_cpu else 2
    lengths = []
    while length < spec.options.max_length:
        lengths.append(length)
        length = round_up(math.ceil(length * (growth if length < 256 else max(growth, 1.25))), 8)
    return [*(n for n in lengths if n > count_min_state_tokens(spec)), spec.options.max_length]


def _plan_turn_counts(spec: ModelSpec, hardware: Hardware, minimal: bool, length: int) -> list[int]:
    if hardware.is_cpu:
        return [_CPU_BATCH_TURNS] if minimal else [_CPU_BATCH_TURNS, 1]
    bytes_per_token = 4 * (3 * spec.bert.num_attention_heads * length + 2 * spec.bert.intermediate_size)
    # A small share of the memory, since several calls are in flight, beside a training state.
    tokens = min(_ACCELERATOR_BATCH_TOKENS, hardware.memory_bytes // 16 // bytes_per_token)
    counts = [tokens // length] if minimal else [tokens // length, tokens // length // 8, 1]
    return list(dict.fromkeys(max(1, count) for count in counts))


def _build_capacity(turn_count: int, length: int, usual_graph: list[int], full_graph: tuple[int, int]) -> BatchCapacity:
    nodes, edges = (
        min(max(usual * turn_count, _MIN_GRAPH_SIZE), full * turn_count)
        for usual, full in zip(usual_graph, full_graph, strict=True)
    )
    return BatchCapacity(turn_count, length, nodes, edges, updates=max(_MIN_UPDATES, _UPDATES_PER_TURN * turn_count))
