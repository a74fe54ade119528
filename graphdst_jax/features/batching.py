"""Pads tokenised turns to a batch capacity."""

import numpy as np

from graphdst_jax.arrays import BatchCapacity, Inputs
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.features.layout import TokenisedTurns, get_token_mask, get_token_slots, get_token_type_ids


def resize_axis(array: np.ndarray, size: int, fill: int = 0, axis: int = 0) -> np.ndarray:
    """`array` padded to `size` along an axis, or with its padding trimmed."""
    result = np.full((*array.shape[:axis], size, *array.shape[axis + 1 :]), fill, array.dtype)
    kept = (slice(None),) * axis + (slice(min(size, array.shape[axis])),)
    result[kept] = array[kept]
    return result


def round_up(number: int | np.integer, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `number`."""
    return -(-int(number) // multiple) * multiple


def compute_input_capacity(turns: TokenisedTurns, graphs: GraphBuilder) -> BatchCapacity:
    """The smallest capacity that holds the inputs of all `turns`."""
    node_count, edge_count = graphs.count_sizes(turns).sum(axis=0).tolist()
    return BatchCapacity(len(turns.lengths), int(turns.lengths.max(initial=0)), node_count, edge_count)


def collate_inputs(turns: TokenisedTurns, graphs: GraphBuilder, capacity: BatchCapacity) -> Inputs:
    """Pad `turns` and their graphs to `capacity`."""
    size, length = capacity.turns, capacity.length
    turns = TokenisedTurns(
        *(
            resize_axis(column, size)
            for column in turns._replace(input_ids=resize_axis(turns.input_ids, length, axis=1))
        )
    )
    return Inputs(
        input_ids=turns.input_ids,
        token_type_ids=get_token_type_ids(turns),
        attention_mask=get_token_mask(turns),
        token_slots=get_token_slots(turns),
        slot_positions=turns.slot_positions,
        filled=turns.filled,
        graph=graphs(turns, capacity.nodes, capacity.edges),
    )
