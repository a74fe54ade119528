import dataclasses
from unittest import mock

import msgspec
import numpy as np
import pytest

from graphdst_jax.data.stats import compute_corpus_stats
from graphdst_jax.errors import UserError
from graphdst_jax.features import example_cache
from graphdst_jax.features.batching import collate_inputs, compute_input_capacity
from graphdst_jax.features.example_cache import load_or_build_examples
from graphdst_jax.features.examples import build_examples
from graphdst_jax.features.featuriser import Featuriser, TurnContext
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.features.token_augmentation import drop_words, shuffle_slots
from graphdst_jax.features.vocabulary import Vocabulary
from graphdst_jax.slots import Slot
from tests.helpers import CORPUS, build_random_model, build_training_examples

MODEL = build_random_model()
EXAMPLES = build_training_examples(MODEL)
STATE = {Slot("hotel", "area"): "north", Slot("hotel", "day"): "dontcare", Slot("taxi", "departure"): "city hall"}


def build_inputs(model, previous, current, state):
    turns = Featuriser(model.spec, model.vocabulary)(
        [TurnContext(*map(model.vocabulary.get_ids, (previous, current)), state)]
    )
    graphs = GraphBuilder(model.spec)
    return collate_inputs(turns, graphs, compute_input_capacity(turns, graphs))


def test_compact_layout_produces_expected_tokens():
    inputs = build_inputs(MODEL, "a", "the hotel", STATE)
    assert " ".join(map(MODEL.vocabulary.tokenizer.id_to_token, inputs.input_ids[0])) == (
        "[CLS] a [SEP] the hotel [SEP] [SLOT] north [SLOT] dontcare " + "[NULL] " * 6 + "[SLOT] city hall [NULL] [NULL]"
    )
    assert inputs.token_slots[0].tolist() == [-1] * 6 + [0, 0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 8, 8, 9, 10]
    assert inputs.token_type_ids[0].tolist() == [0] * 3 + [1] * 18


def test_graph_builder_produces_expected_edges():
    graph, names = (
        build_inputs(MODEL, "", "", STATE).graph,
        [*MODEL.spec.schema.domains, *map(str, MODEL.spec.schema.slots)],
    )
    edges = list(zip(graph.senders, graph.edges, graph.receivers, strict=True))[: graph.n_edge[0]]
    assert {(names[graph.nodes[a]], MODEL.spec.edge_types[kind], names[graph.nodes[b]]) for a, kind, b in edges} == {
        ("hotel", "area", "hotel-area"),
        ("taxi", "departure", "taxi-departure"),
        ("hotel", "[co-occurrence]", "taxi"),
        ("taxi", "[co-occurrence]", "hotel"),
    }


def test_graph_sizes_match_corpus_stats():
    graphs = GraphBuilder(MODEL.spec)
    sizes = graphs.topology.count_nodes_and_edges(EXAMPLES.turns.filled)
    graph = graphs(EXAMPLES.turns, *sizes.sum(axis=0))
    np.testing.assert_equal(sizes.T, [graph.n_node[:-1], graph.n_edge[:-1]])
    nodes = graph.n_node[:-1]
    assert round(nodes[nodes > 0].mean(), 2) == compute_corpus_stats(CORPUS)["train"]["graph"]["nodes"]


def test_marker_strings_are_tokenised_as_text():
    vocabulary = MODEL.vocabulary
    markers = {vocabulary.cls, vocabulary.sep, vocabulary.slot, vocabulary.null, vocabulary.eos}
    assert not markers & set(vocabulary.get_ids("[SEP] [CLS] [SLOT] [NULL] [EOS]"))


def test_markers_are_appended_to_vocabulary_without_unused_tokens():
    vocabulary = Vocabulary.from_pieces(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a"])
    assert (vocabulary.slot, vocabulary.null, vocabulary.eos, vocabulary.size) == (5, 6, 7, 8)


def test_truncation_keeps_text_suffix_and_every_slot():
    model = build_random_model("model.max_length=40")
    inputs = build_inputs(model, "taxi", "a " * 5000 + "hotel", {})
    assert model.vocabulary.join_pieces(inputs.input_ids[0, :29]) == "[CLS] [SEP] " + "a " * 25 + "hotel [SEP]"
    huge = dict.fromkeys(model.spec.schema.slots, "north " * 30)
    inputs = build_inputs(model, "", "hotel", huge)
    assert inputs.input_ids.shape[1] <= 40 and inputs.filled.all()
    assert (inputs.input_ids[0, inputs.slot_positions[0]] == model.vocabulary.slot).all()
    with pytest.raises(UserError, match=r"max_length=40 .* use fewer slots$"):
        Featuriser(model.spec, model.vocabulary).validate_state_length(huge)


def test_long_state_gives_way_to_the_current_turn_except_under_somdsts_rule():
    def count_current_tokens(model):
        inputs = build_inputs(model, "", "a " * 30, dict.fromkeys(model.spec.schema.slots[:2], "north " * 20))
        return model.vocabulary.join_pieces(inputs.input_ids[0]).split("[SEP]")[1].count("a")

    model, replace = build_random_model("model={max_length: 110, layout: spelled}"), msgspec.structs.replace
    published = replace(model.spec, schema=replace(model.spec.schema, normaliser="multiwoz"))
    assert count_current_tokens(model) == 30 > count_current_tokens(dataclasses.replace(model, spec=published))


def test_example_cache_rebuilds_only_when_features_change(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDST_CACHE", str(tmp_path))
    builder, replace = mock.Mock(wraps=build_examples), msgspec.structs.replace
    monkeypatch.setattr(example_cache, "build_examples", builder)
    spec, dialogues, vocabulary = MODEL.spec, CORPUS.split("train"), MODEL.vocabulary
    variants = [
        (dialogues, spec, vocabulary),
        (dialogues[1:], spec, vocabulary),
        (dialogues, spec, Vocabulary.from_texts(["the hotel"], 100)),
        (dialogues, replace(spec, options=replace(spec.options, layout="spelled")), vocabulary),
        (dialogues, replace(spec, options=replace(spec.options, max_length=48)), vocabulary),
        (dialogues, replace(spec, schema=replace(spec.schema, slots=spec.schema.slots[::-1])), vocabulary),
        (dialogues, replace(spec, operations=spec.operations[::-1]), vocabulary),
        (dialogues, replace(spec, turn_domains=()), vocabulary),
        (dialogues, replace(spec, max_value_length=30), vocabulary),
    ]
    for build_count, (split, *arguments) in enumerate(variants, start=1):
        expected = build_examples(split, Featuriser(*arguments))
        for _ in range(2):
            np.testing.assert_equal(tuple(load_or_build_examples(split, Featuriser(*arguments))), tuple(expected))
        assert builder.call_count == build_count


def test_word_dropout_replaces_only_text_tokens():
    turns, vocabulary = EXAMPLES.turns, MODEL.vocabulary
    dropped = drop_words(turns, 1.0, vocabulary.unk, np.random.default_rng(0)).input_ids
    for before, after, state_start in zip(turns.input_ids, dropped, turns.slot_positions[:, 0], strict=True):
        assert after[after != vocabulary.unk].tolist() == [vocabulary.cls, vocabulary.sep, *before[state_start - 1 :]]


def test_slot_shuffle_preserves_each_entry():
    def extract_entries(turns, row):
        ends = [*sorted(turns.slot_positions[row]), turns.lengths[row]]
        return [turns.input_ids[row, at : ends[ends.index(at) + 1]].tolist() for at in turns.slot_positions[row]]

    turns = build_training_examples(build_random_model("model.layout=spelled")).turns
    shuffled = shuffle_slots(turns, 0.5, np.random.default_rng(0))
    assert 0.3 < (shuffled.slot_positions != turns.slot_positions).any(axis=1).mean() < 0.7
    assert all(extract_entries(shuffled, row) == extract_entries(turns, row) for row in range(len(turns.lengths)))
