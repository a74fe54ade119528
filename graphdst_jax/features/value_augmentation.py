"""Rebuilds turns with swapped values or a noisy previous state, and with the operations that lead to gold."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Int

from graphdst_jax.config import StateNoise
from graphdst_jax.features.batching import resize_axis
from graphdst_jax.features.examples import DONTCARE_ROW, NO_VALUE, Examples
from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.features.layout import get_text_spans, write_rows
from graphdst_jax.features.state_noise import StateNoiser, StateRows
from graphdst_jax.schema import DONTCARE
from graphdst_jax.spec import ModelSpec
from graphdst_jax.state import State, compute_changes, to_labels
from graphdst_jax.topology import ValueEdges

# A slot with fewer values is categorical, and its values are paraphrased in the text.
_MIN_VALUES_TO_SWAP = 20

_SAME_VALUE, _NEW_VALUE = DONTCARE_ROW + 1, DONTCARE_ROW + 2  # indices of the operation table


@dataclasses.dataclass
class _AugmentedTurn:
    """A turn: the word pieces of the previous and the current text, and the state on either side of it."""

    texts: list[list[int]]
    before: StateRows
    after: StateRows


class ValueAugmenter:
    """Adds `noise`, swaps values in a fraction `swap` of turns, and corrupts `corruption` of the recent slots."""

    def __init__(
        self,
        examples: Examples,
        featuriser: Featuriser,
        swap: float,
        corruption: float,
        noise: StateNoise = StateNoise(),
    ) -> None:
        self._featuriser, self._swap, self._corruption = featuriser, swap, corruption
        self._operation = featuriser.spec.operations.index
        self._operation_table = _build_operation_table(featuriser.spec)
        lengths = examples.value_lengths
        self._pieces = [ids[: length - 1].tolist() for ids, length in zip(examples.values, lengths, strict=True)]
        self._pools = [np.unique(rows[rows != NO_VALUE]) for rows in examples.standalone_rows[examples.value_rows].T]
        self._open_slots = [slot for slot, pool in enumerate(self._pools) if len(pool) >= _MIN_VALUES_TO_SWAP]
        self._noiser = StateNoiser(noise, featuriser.spec, self._pools, self._pieces) if noise != StateNoise() else None

    def __call__(self, examples: Examples, length: int, rng: np.random.Generator, noise_only: bool = False) -> Examples:
        """A turn that would exceed `length` tokens is left as it was."""
        examples = examples.take(np.arange(len(examples.domains)))
        turns = examples.turns._replace(input_ids=resize_axis(examples.turns.input_ids, length, axis=1))
        before, after = examples.state_rows, self._compute_next_state(examples)
        noisy = self._noiser.draw_states(examples, after, rng) if self._noiser else before
        swap, corruption = (0, 0) if noise_only else (self._swap, self._corruption)
        corrupted = _find_corruptible(examples, after) & (rng.random(before.shape) < corruption)
        swapped = rng.random(len(before)) < swap
        rows, spans = {}, get_text_spans(turns)
        for row in np.flatnonzero(swapped | (corrupted | (noisy != before)).any(axis=1)):
            ids = turns.input_ids[row].tolist()
            texts = [ids[span.starts[row] : span.ends[row]] for span in spans]
            augmented = _AugmentedTurn(texts, noisy[row].copy(), after[row].copy())
            for slot in np.flatnonzero(corrupted[row]):
                self._corrupt_slot(augmented, int(slot), rng)
            if swapped[row]:  # second, or corruption could take away the only copy of a swapped value
                self._swap_values(augmented, rng)
            values = {slot: self._pieces[value] for slot, value in enumerate(augmented.before.tolist()) if value}
            new_row = self._featuriser.layout.build_row(augmented.texts[0], augmented.texts[1], values)
            if len(new_row.ids) <= length and not new_row.is_truncated:
                rows[int(row)] = new_row
                before[row], after[row] = augmented.before, augmented.after
        write_rows(turns, np.array([*rows], int), [*rows.values()])
        is_new = (after > DONTCARE_ROW) & (after != before)
        operations = self._operation_table[
            np.minimum(before, _SAME_VALUE), np.where(is_new, _NEW_VALUE, np.minimum(after, _SAME_VALUE))
        ]
        is_update = operations == self._operation("update")
        targets = _get_aligned_rows(examples)
        targets = np.where(examples.standalone_rows[targets] == after, targets, after)
        return examples._replace(
            turns=turns._replace(filled=before > DONTCARE_ROW, value_edges=self._list_value_edges(examples, before)),
            operations=operations.astype(np.int32),
            value_rows=np.where(is_update, targets, NO_VALUE),
        )

    def bound_outputs(self, examples: Examples) -> tuple[Bool[np.ndarray, "turn slot"], Int[np.ndarray, "turn slot"]]:
        """Upper bounds on which slots are filled (but for one surplus value) and on each update's length."""
        after = self._compute_next_state(examples)
        is_corruptible = _find_corruptible(examples, after) & bool(self._corruption or self._noiser)
        lengths = examples.value_lengths[np.where(is_corruptible, _get_aligned_rows(examples), examples.value_rows)]
        longest_swap = max((examples.value_lengths[pool].max() for pool in self._get_swap_pools()), default=0)
        return examples.turns.filled | is_corruptible, np.where(lengths, np.maximum(lengths, longest_swap), 0)

    def _get_swap_pools(self) -> list[Int[np.ndarray, "value"]]:
        return [self._pools[slot] for slot in self._open_slots] if self._swap else []

    def _compute_next_state(self, examples: Examples) -> StateRows:
        cases = [examples.operations == self._operation(name) for name in ("carryover", "update", "dontcare")]
        choices = [examples.state_rows, examples.standalone_rows[examples.value_rows], DONTCARE_ROW]
        return np.select(cases, choices, NO_VALUE)

    def _list_value_edges(self, examples: Examples, state_rows: StateRows) -> ValueEdges:
        topology, slots = self._featuriser.topology, self._featuriser.spec.schema.slots
        if not topology.depends_on_values:
            return examples.turns.value_edges
        states: list[State] = [{} for _ in state_rows]
        for turn, slot in np.argwhere(state_rows).tolist():
            states[turn][slots[slot]] = examples.value_texts[state_rows[turn, slot]]
        return topology.list_value_edges(states)

    def _swap_values(self, augmented: _AugmentedTurn, rng: np.random.Generator) -> None:
        """Replace every occurrence of a value, in the texts and in both states, by another of its slot."""
        states = augmented.before.tolist(), augmented.after.tolist()
        slots = {state[slot]: slot for state in states for slot in self._open_slots if state[slot] > DONTCARE_ROW}
        for old, slot in slots.items():
            new, pieces = self._draw_value(slot, rng), self._pieces[old]
            others = {*augmented.before.tolist(), *augmented.after.tolist()} - {old, NO_VALUE}
            can_be_copied = old in augmented.before or any(_find_occurrences(text, pieces) for text in augmented.texts)
            overlaps = any(
                _find_occurrences(self._pieces[o], pieces) or _find_occurrences(pieces, self._pieces[o]) for o in others
            )
            if can_be_copied and not overlaps and new not in others:
                augmented.texts = [_replace_occurrences(text, pieces, self._pieces[new]) for text in augmented.texts]
                augmented.before[augmented.before == old] = augmented.after[augmented.after == old] = new

    def _corrupt_slot(self, augmented: _AugmentedTurn, slot: int, rng: np.random.Generator) -> None:
        """Give the slot a random previous value or, for half of the slots that are carried over, none."""
        is_dropped = augmented.before[slot] == augmented.after[slot] and rng.random() < 0.5
        augmented.before[slot] = NO_VALUE if is_dropped or not len(self._pools[slot]) else self._draw_value(slot, rng)

    def _draw_value(self, slot: int, rng: np.random.Generator) -> int:
        return int(self._pools[slot][rng.integers(len(self._pools[slot]))])


def _build_operation_table(spec: ModelSpec) -> Int[np.ndarray, "3 4"]:
    """`compute_changes` from each of no value, dontcare and a value, to each of those and a new value."""
    slot = spec.schema.slots[0]
    states: list[State] = [{}, {slot: DONTCARE}, {slot: "same"}, {slot: "new"}]

    def find_operation(before: State, after: State) -> int:
        changes = compute_changes(before, to_labels(after), spec.schema, spec.operations)
        return spec.operations.index(changes[slot].operation if changes else "carryover")

    return np.array([[find_operation(before, after) for after in states] for before in states[:_NEW_VALUE]])


def _get_aligned_rows(examples: Examples) -> StateRows:
    """The target of each slot that the current or the previous turn set."""
    return np.where(examples.value_rows != NO_VALUE, examples.value_rows, examples.repair_rows)


def _find_corruptible(examples: Examples, after: StateRows) -> Bool[np.ndarray, "turn slot"]:
    """The slots set in the current or previous turn; older values cannot be recovered from the input."""
    return (examples.recent | (examples.state_rows != after)) & (after != NO_VALUE)


def _find_occurrences(text: list[int], pieces: list[int]) -> list[int]:
    """The positions where `pieces` occurs in `text`, without overlaps."""
    starts: list[int] = []
    for start, piece in enumerate(text if pieces and pieces[0] in text else ()):
        is_free = not starts or start >= starts[-1] + len(pieces)
        if piece == pieces[0] and is_free and text[start : start + len(pieces)] == pieces:
            starts.append(start)
    return starts


def _replace_occurrences(text: list[int], old: list[int], new: list[int]) -> list[int]:
    for start in reversed(_find_occurrences(text, old)):
        text = text[:start] + new + text[start + len(old) :]
    return text
