"""Translates between a model's slot spellings and empty values, and a corpus's."""

from collections.abc import Mapping, Sequence

import msgspec

from graphdst_jax.data.corpus import Dialogue
from graphdst_jax.evaluation.provenance import get_predicted_empty_values
from graphdst_jax.schema import Schema, is_empty_value
from graphdst_jax.slots import Slot
from graphdst_jax.state import Edge, GraphView, Node, State, TrackedTurn


class SchemaAlignment:
    """Pairs a model's slot with a corpus's if each is the other's only match. Other slots keep their spelling."""

    def __init__(self, model_schema: Schema, corpus_schema: Schema) -> None:
        pairs = {
            slot: match
            for slot in model_schema.slots
            if (match := corpus_schema.find_slot(slot)) and model_schema.find_slot(match) == slot
        }
        self._corpus_slots = {slot: match for slot, match in pairs.items() if slot != match}
        self._corpus_domains = {slot.domain: match.domain for slot, match in pairs.items()}
        self._empty_values = get_predicted_empty_values(corpus_schema)
        # The model's slots with the corpus's rule for equal values, in each side's spelling.
        self.model_schema = msgspec.structs.replace(model_schema, exact_match=corpus_schema.exact_match)
        self.scoring_schema = Schema(
            tuple(pairs.get(slot, slot) for slot in model_schema.slots), exact_match=corpus_schema.exact_match
        )

    def convert_dialogues(self, dialogues: Sequence[Dialogue]) -> Sequence[Dialogue]:
        """`dialogues`, with their labels in the model's spelling."""
        if not self._corpus_slots:
            return dialogues
        model_slots = {match: slot for slot, match in self._corpus_slots.items()}
        replace = msgspec.structs.replace
        return [
            replace(dialogue, turns=[replace(t, state=_rename_keys(t.labels, model_slots)) for t in dialogue.turns])
            for dialogue in dialogues
        ]

    def convert_predictions(self, tracked: list[list[TrackedTurn]]) -> list[list[TrackedTurn]]:
        """`tracked` in the corpus's spelling, and without the values that the corpus takes as empty."""
        values = {change.value for turns in tracked for turn in turns for change in turn.changes.values()}
        empty = {value for value in values if value is not None and is_empty_value(value, self._empty_values)}
        if not empty and not self._corpus_slots:
            return tracked
        return [[self._convert_turn(turn, empty) for turn in turns] for turns in tracked]

    def _convert_turn(self, turn: TrackedTurn, empty_values: set[str]) -> TrackedTurn:
        def convert_state(state: State) -> State:
            return _rename_keys({slot: value for slot, value in state.items() if value not in empty_values}, slots)

        slots = self._corpus_slots
        changes = {
            slot: change._replace(value=None) if change.value in empty_values else change
            for slot, change in _rename_keys(turn.changes, slots).items()
        }
        state = convert_state(turn.state)
        confidence = turn.confidence and {
            slot: value for slot, value in _rename_keys(turn.confidence, slots).items() if slot in state
        }
        graph = self._convert_graph(turn.graph) if turn.graph and slots else turn.graph
        return turn._replace(
            previous=convert_state(turn.previous), changes=changes, state=state, confidence=confidence, graph=graph
        )

    def _convert_graph(self, graph: GraphView) -> GraphView:
        def rename_node(node: Node) -> Node:
            return slots.get(node, node) if isinstance(node, Slot) else domains.get(node, node)

        slots, domains = self._corpus_slots, self._corpus_domains
        return graph._replace(
            gates=_rename_keys(graph.gates, slots),
            domain_attention=_rename_keys(graph.domain_attention, domains),
            slot_attention=_rename_keys(graph.slot_attention, slots),
            edges=tuple(Edge(rename_node(edge.sender), edge.type, rename_node(edge.receiver)) for edge in graph.edges),
        )


def _rename_keys[K, V](mapping: Mapping[K, V], names: Mapping[K, K]) -> dict[K, V]:
    return {names.get(key, key): value for key, value in mapping.items()}
