"""What a roll-out needs of a model, whichever framework runs it."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from jaxtyping import Int

from graphdst_jax.arrays import Candidates, ForcedOutputs, Predictions
from graphdst_jax.features.layout import TokenisedTurns

SEARCH_WIDTH = 32


class Engine(Protocol):
    """Runs a model on tokenised turns."""

    def submit_turns(self, turns: TokenisedTurns, forced: ForcedOutputs) -> Callable[[], Predictions]:
        """Start predicting `turns`. The returned function waits for the predictions, as NumPy arrays in that order."""

    def search_values(self, turn: TokenisedTurns, slot: int, choices: Int[np.ndarray, "candidate step"]) -> Candidates:
        """Decode `slot` of one turn once for each row of `choices`, of which there are at most SEARCH_WIDTH.

        A choice is the token to take at that step, or -k for the k-th most probable one, with k at most MAX_RANK.
        """

    def warm_up(self) -> None:
        """Compile every program that the other methods can need."""
