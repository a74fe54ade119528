"""Labelled turns, tokenised once."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from graphdst_jax.arrays import IGNORED, Batch, BatchCapacity, Targets, Updates
from graphdst_jax.data.corpus import Dialogue, iterate_gold_transitions
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.features.batching import collate_inputs, compute_input_capacity, resize_axis
from graphdst_jax.features.featuriser import Featuriser, TurnContext
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.features.layout import TokenisedTurns
from graphdst_jax.features.value_alignment import align_value
from graphdst_jax.features.vocabulary import TokenisedText, Vocabulary
from graphdst_jax.history import format_turn, select_context
from graphdst_jax.schema import DONTCARE
from graphdst_jax.slots import Slot
from graphdst_jax.state import Change

MAX_VALUE_PIECES = 128
NO_VALUE, DONTCARE_ROW = 0, 1  # rows of `Examples.values`


class Examples(NamedTuple):
    """Tokenised turns and their labels. Values are rows of a shared table; row 0 is no value."""

    turns: TokenisedTurns
    operations: Int[np.ndarray, "turn slot"]
    domains: Int[np.ndarray, "turn"]
    value_rows: Int[np.ndarray, "turn slot"]  # each update's row in the value table, tokenised as in the input
    state_rows: Int[np.ndarray, "turn slot"]  # the previous state's values, tokenised alone
    repair_rows: Int[np.ndarray, "turn slot"]  # like `value_rows`, for the slots that the previous turn set
    recent: Bool[np.ndarray, "turn slot"]  # the previous turn changed the slot
    values: Int[np.ndarray, "value step"]
    value_lengths: Int[np.ndarray, "value"]
    standalone_rows: Int[np.ndarray, "value"]  # the row of the same value, tokenised alone
    value_texts: tuple[str, ...]
    masked_labels: Int[np.ndarray, "turn token"] | None = None  # IGNORED where a token is not masked

    def take(self, rows: Int[np.ndarray, "row"]) -> "Examples":
        """A copy of the turns at `rows`, which shares the value table."""
        return self._replace(
            turns=self.turns.take(rows),
            operations=self.operations[rows],
            domains=self.domains[rows],
            value_rows=self.value_rows[rows],
            state_rows=self.state_rows[rows],
            repair_rows=self.repair_rows[rows],
            recent=self.recent[rows],
            masked_labels=None if self.masked_labels is None else self.masked_labels[rows],
        )


class _ValueTable:
    """Gives each distinct tokenisation of each value a row."""

    def __init__(self, featuriser: Featuriser) -> None:
        self._featuriser = featuriser
        self.texts: list[str] = [""]
        self.targets: list[list[int]] = [[]]
        self.standalone_rows = [NO_VALUE]
        self._rows: dict[tuple[str | None, tuple[int, ...] | None], int] = {}
        self.get_row(DONTCARE)

    def get_row(self, value: str | None, sources: Iterable[TokenisedText] | None = None) -> int:
        """The row of `value` as it stands in one of `sources`, or else alone. None is the target [NULL]."""
        featuriser, vocabulary, ids = self._featuriser, self._featuriser.vocabulary, None
        if sources is not None and value and not vocabulary.is_context_free:
            ids = align_value(value, sources, vocabulary, ignore_case=not featuriser.spec.schema.exact_match)
            ids = None if ids == featuriser.tokenise_value(value).ids else ids
        key = value, tuple(ids) if ids else None
        if key not in self._rows:
            self.standalone_rows.append(self.get_row(value) if ids else len(self.texts))
            self._rows[key] = len(self.texts)
            self.texts.append(value or "")
            ids = ids or ([vocabulary.null] if value is None else featuriser.tokenise_value(value).ids)
            self.targets.append([*ids, vocabulary.eos])
        return self._rows[key]


def collect_target_values(dialogues: Sequence[Dialogue]) -> list[str]:
    """The distinct target values of `dialogues`, sorted."""
    return sorted({choices[0] for dialogue in dialogues for turn in dialogue.turns for choices in turn.labels.values()})


def compute_max_value_length(values: Sequence[str], vocabulary: Vocabulary) -> int:
    """The most tokens in one of `values`, and one for [EOS]."""
    pieces, value = max(((len(value.ids), value.text) for value in vocabulary.tokenise_texts(values)), default=(1, ""))
    if pieces > MAX_VALUE_PIECES:
        raise UserError(f"the value {value[:60]!r}... has {pieces} tokens; the limit is {MAX_VALUE_PIECES}")
    return max(pieces, 1) + 1


def build_examples(dialogues: Sequence[Dialogue], featuriser: Featuriser) -> Examples:
    """One example for each turn, read with the gold previous state.

    Raises:
        UserError: A state does not fit `model.max_length`.
    """
    spec, vocabulary = featuriser.spec, featuriser.vocabulary
    shape = (sum(len(dialogue.turns) for dialogue in dialogues), len(spec.schema.slots))
    operations = np.full(shape, spec.operations.index("carryover"), np.int32)
    value_rows, state_rows, repair_rows = np.zeros((3, *shape), np.int32)
    recent, table = np.zeros(shape, bool), _ValueTable(featuriser)
    contexts: list[TurnContext] = []
    empty_text = vocabulary.tokenise_text("")
    for dialogue in dialogues:
        texts = vocabulary.tokenise_texts([format_turn(turn.system, turn.user) for turn in dialogue.turns])
        last_changes: dict[Slot, Change] = {}
        for index, (state, changes) in enumerate(iterate_gold_transitions(dialogue, spec.schema, spec.operations)):
            with prefix_errors(f"dialogue {dialogue.id}, turn {index + 1}"):
                featuriser.validate_state_length(state)
            previous, current = select_context(texts, index, empty_text)
            for slot, value in state.items():
                cell = len(contexts), spec.schema.slot_index[slot]
                state_rows[cell] = table.get_row(value)
                if slot in last_changes:
                    recent[cell], repair_rows[cell] = True, table.get_row(value, (current, previous))
            for slot, change in changes.items():
                cell = len(contexts), spec.schema.slot_index[slot]
                operations[cell] = spec.operations.index(change.operation)
                if change.operation == "update":
                    sources = itertools.chain((current, previous), map(featuriser.tokenise_value, state.values()))
                    value_rows[cell] = table.get_row(change.value, sources)
            contexts.append(TurnContext(previous.ids, current.ids, state))
            last_changes = changes

    targets = [np.array(ids, np.int32) for ids in table.targets]
    steps = max(spec.max_value_length, *map(len, targets))
    domain_index = {domain: index for index, domain in enumerate(spec.turn_domains)}
    domains = [domain_index.get(turn.domain or "", IGNORED) for dialogue in dialogues for turn in dialogue.turns]
    return Examples(
        turns=featuriser(contexts),
        operations=operations,
        domains=np.array(domains, np.int32),
        value_rows=value_rows,
        state_rows=state_rows,
        repair_rows=repair_rows,
        recent=recent,
        values=np.stack([resize_axis(target, steps) for target in targets]),
        value_lengths=np.array([len(target) for target in targets], np.int32),
        standalone_rows=np.array(table.standalone_rows, np.int32),
        value_texts=tuple(table.texts),
    )


def compute_min_capacity(examples: Examples, graphs: GraphBuilder) -> BatchCapacity:
    """The smallest capacity that holds all of `examples` in one batch."""
    lengths = examples.value_lengths[examples.value_rows]
    return compute_input_capacity(examples.turns, graphs)._replace(
        updates=max(1, int(np.count_nonzero(lengths))), value_tokens=max(1, int(lengths.sum()))
    )


def make_batch(examples: Examples, graphs: GraphBuilder, capacity: BatchCapacity | None = None) -> Batch:
    """Pad `examples` into one batch.

    Args:
        examples: The turns, in the batch's order.
        graphs: The model's graph builder.
        capacity: The static sizes; by default the smallest that hold `examples`. Padding adds nothing to any loss.

    Raises:
        ValueError: `examples` exceed `capacity`.
    """
    required = compute_min_capacity(examples, graphs)
    capacity = capacity or required
    if any(count > limit for count, limit in zip(required, capacity, strict=True)):
        raise ValueError(f"the batch requires {required}, but the capacity is {capacity}")
    turn, slot = (index.astype(np.int32) for index in examples.value_rows.nonzero())
    rows = resize_axis(examples.value_rows[turn, slot], capacity.updates)
    lengths = examples.value_lengths[rows]
    target_token_indices = np.flatnonzero(np.arange(examples.values.shape[1]) < lengths[:, None]).astype(np.int32)
    targets = Targets(
        operations=resize_axis(examples.operations, capacity.turns, IGNORED),
        domains=resize_axis(examples.domains, capacity.turns, IGNORED),
        updates=Updates(resize_axis(turn, capacity.updates), resize_axis(slot, capacity.updates)),
        values=examples.values[rows],
        value_lengths=lengths,
        target_token_indices=resize_axis(target_token_indices, capacity.value_tokens, IGNORED),
    )
    inputs = collate_inputs(examples.turns, graphs, capacity)
    return Batch(inputs, targets)
