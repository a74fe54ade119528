"""Random changes to training turns."""

import numpy as np

from graphdst_jax.arrays import IGNORED
from graphdst_jax.features.layout import TokenisedTurns, get_text_mask, get_token_mask, get_token_slots


def drop_words(turns: TokenisedTurns, rate: float, unk: int, rng: np.random.Generator) -> TokenisedTurns:
    """Replace a fraction of the dialogue's tokens, but no marker and nothing in the state, with [UNK]."""
    is_text = get_text_mask(turns)
    dropped = is_text & (rng.random(is_text.shape) < rate)
    return turns._replace(input_ids=np.where(dropped, unk, turns.input_ids))


def shuffle_slots(turns: TokenisedTurns, fraction: float, rng: np.random.Generator) -> TokenisedTurns:
    """Write the state of a fraction of the turns in random slot order. `slot_positions` follows each slot."""
    slots = get_token_slots(turns)
    shuffled = rng.random((len(slots), 1)) < fraction
    ranks = np.where(shuffled, rng.random(turns.slot_positions.shape), turns.slot_positions)
    is_padding = ~get_token_mask(turns)
    keys = np.where(slots != IGNORED, np.take_along_axis(ranks, slots, axis=1), np.where(is_padding, np.inf, -np.inf))
    order = keys.argsort(axis=1, kind="stable")
    return turns._replace(
        input_ids=np.take_along_axis(turns.input_ids, order, axis=1),
        slot_positions=np.take_along_axis(order.argsort(axis=1), turns.slot_positions, axis=1).astype(np.int32),
    )
