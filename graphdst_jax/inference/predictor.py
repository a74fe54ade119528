"""One turn of many conversations: normalised text and a state in, changes out."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from graphdst_jax.arrays import IGNORED, ForcedOutputs, Predictions
from graphdst_jax.features.detokenisation import Detokeniser, SourceText
from graphdst_jax.features.featuriser import Featuriser, TurnContext
from graphdst_jax.features.layout import TokenisedTurns, get_entry_ends, get_text_spans
from graphdst_jax.features.vocabulary import TokenisedText
from graphdst_jax.inference.engine import Engine
from graphdst_jax.inference.inspection import build_graph_views
from graphdst_jax.inference.value_search import ValueSearch
from graphdst_jax.schema import is_empty_value
from graphdst_jax.slots import Slot
from graphdst_jax.state import CONSTANTS, Change, GraphView, State
from graphdst_jax.weights.bundle import Model

MAX_N_BEST = 10


class TurnRequest(NamedTuple):
    """One turn to predict: its normalised texts and the previous state."""

    previous_text: TokenisedText
    text: TokenisedText
    state: State
    forced_changes: Mapping[Slot, Change] | None = None  # their operations replace the classifier's
    n_best: int = 0  # how many values to list for each update


class TurnPrediction(NamedTuple):
    """The slots that are not carried over and, if requested, the graph's view and each update's best values."""

    changes: dict[Slot, Change]
    graph: GraphView | None
    truncated: bool
    alternatives: dict[Slot, list[tuple[str, float]]]  # with their confidence; the first is the change's value


class Predictor:
    """Featurises requests, runs them on `engine`, and detokenises the values."""

    def __init__(self, model: Model, engine: Engine, provenance: Mapping[str, Any] | None = None) -> None:
        self.spec = model.spec
        self.engine = engine
        self.provenance = dict(provenance or {})  # for metrics.json
        self.vocabulary = model.vocabulary
        self.featuriser = Featuriser(model.spec, model.vocabulary)
        self._detokeniser = Detokeniser(model.vocabulary, model.spec.schema, model.labels)
        self._calibration, self._search = model.calibration, ValueSearch(engine, self.featuriser)

    def warm_up(self) -> None:
        """Compile every program that a request can need."""
        self.engine.warm_up()

    def validate_request(self, request: TurnRequest) -> None:
        """Raise UserError if the current turn of `request` would not be read whole."""
        self.featuriser.layout.validate_turn_length(len(request.text.ids))

    def submit_requests(
        self, requests: Sequence[TurnRequest], return_graph_view: bool = False
    ) -> Callable[[], list[TurnPrediction]]:
        """Start predicting `requests`. The returned function waits for their predictions."""
        if not requests:
            return list
        turns = self.featuriser([TurnContext(r.previous_text.ids, r.text.ids, r.state) for r in requests])
        wait_for_outputs = self.engine.submit_turns(turns, self.build_forced_outputs(requests))

        def wait_for_predictions() -> list[TurnPrediction]:
            outputs = wait_for_outputs()
            has_views = return_graph_view and outputs.gates is not None
            views = build_graph_views(self.spec, turns, outputs) if has_views else [None] * len(requests)
            changes, alternatives = self._build_changes(requests, turns, outputs)
            return list(map(TurnPrediction, changes, views, turns.truncated.tolist(), alternatives))

        return wait_for_predictions

    def build_forced_outputs(self, requests: Sequence[TurnRequest]) -> ForcedOutputs:
        """The operations of each request's `forced_changes`. Values are never forced."""
        schema, names = self.spec.schema, self.spec.operations
        operations, lengths = np.full((2, len(requests), len(schema.slots)), IGNORED, np.int32)
        for row, request in enumerate(requests):
            if request.forced_changes is not None:
                operations[row] = names.index("carryover")
                for slot in request.forced_changes.keys() & schema.slot_index.keys():
                    operations[row, schema.slot_index[slot]] = names.index(request.forced_changes[slot].operation)
        return ForcedOutputs(operations, lengths)

    def _build_changes(
        self, requests: Sequence[TurnRequest], turns: TokenisedTurns, outputs: Predictions
    ) -> tuple[list[dict[Slot, Change]], list[dict[Slot, list[tuple[str, float]]]]]:
        names, schema = self.spec.operations, self.spec.schema
        changed = np.nonzero(outputs.operations != names.index("carryover"))
        value_ids = outputs.value_ids[changed]
        # Most of the decoding steps are unused, and converting them to lists would take longer than the rest.
        is_eos = value_ids == self.spec.eos_id
        is_update = outputs.operations[changed] == names.index("update")
        steps = np.where(is_eos.any(axis=1), is_eos.argmax(axis=1) + 1, is_eos.shape[1])[is_update].max(initial=0)
        columns = outputs.operations[changed], self._calibrate_confidences(outputs.confidences[changed])
        tokens = value_ids[:, :steps], outputs.copied_from[changed][:, :steps]
        ends = np.column_stack([*(span.ends for span in get_text_spans(turns)), get_entry_ends(turns)]).tolist()
        changes: list[dict[Slot, Change]] = [{} for _ in requests]
        alternatives: list[dict[Slot, list[tuple[str, float]]]] = [{} for _ in requests]
        for row, slot_index, index, confidence, ids, sources in zip(
            *(array.tolist() for array in (*changed, *columns, *tokens)), strict=True
        ):
            operation, slot, request = names[index], schema.slots[slot_index], requests[row]
            value: str | None = operation if operation in CONSTANTS else None
            if operation == "update" and ids[:2] != [self.vocabulary.null, self.spec.eos_id]:
                value = self._decode_value(request, ends[row], ids, sources)
                value = value and schema.find_allowed_value(slot, value)
                if request.n_best or (value is None and slot in schema.slot_constraints):
                    ranked = self._rank_values(request, turns.take(np.array([row])), ends[row], slot)
                    if value is None and ranked and slot in schema.slot_constraints:
                        value, confidence = ranked[0]
                    if value and request.n_best:
                        others = [pair for pair in ranked if not schema.matches_label(pair[0], [value])]
                        alternatives[row][slot] = [(value, confidence), *others][: request.n_best]
                value = value or request.state.get(slot)  # an update that wrote no valid value changes nothing
            changes[row][slot] = Change(operation, value, confidence)
        return changes, alternatives

    def _calibrate_confidences(self, probabilities: Float[np.ndarray, "change"]) -> Float[np.ndarray, "change"]:
        return self._calibration.calibrate_probabilities(probabilities) if self._calibration else probabilities

    def _rank_values(
        self, request: TurnRequest, turn: TokenisedTurns, ends: list[int], slot: Slot
    ) -> list[tuple[str, float]]:
        """The allowed values of `slot`, best first, with their confidence."""
        sources = [source.tokenised for source in self._iterate_source_texts(request, ends)]
        decode_value = functools.partial(self._decode_value, request, ends)
        ranked = self._search.rank_values(turn, slot, sources, decode_value)
        confidences = self._calibrate_confidences(np.array([probability for _, probability in ranked]))
        return [(value, confidence) for (value, _), confidence in zip(ranked, confidences.tolist(), strict=True)]

    def _decode_value(
        self, request: TurnRequest, ends: list[int], ids: list[int], copied_from: list[int]
    ) -> str | None:
        """None if `ids` never end, hold only markers, or spell an empty value."""
        vocabulary, eos = self.vocabulary, self.spec.eos_id
        if eos not in ids and not self.spec.carry_decoder_state:
            return None
        steps = range(ids.index(eos) if eos in ids else len(ids))
        kept = [step for step in steps if ids[step] == vocabulary.unk or ids[step] not in vocabulary.markers]
        if not kept:
            return None
        tokens, sources = [ids[step] for step in kept], [copied_from[step] for step in kept]
        value = self._detokeniser.decode_value(tokens, sources, self._iterate_source_texts(request, ends))
        return None if is_empty_value(value, self.spec.schema.empty_values) else value

    def _iterate_source_texts(self, request: TurnRequest, ends: list[int]) -> Iterator[SourceText]:
        """`ends` are those of the previous text, the current text and each slot's value."""
        yield SourceText(request.text, ends[1])
        yield SourceText(request.previous_text, ends[0])
        for slot, value in request.state.items():
            yield SourceText(self.featuriser.tokenise_value(value), ends[2 + self.spec.schema.slot_index[slot]])
