"""Every dialogue, turn and label of the input is in the corpus or is counted, whichever reader reads it."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphdst_jax.data import load_corpus
from graphdst_jax.errors import UserError
from graphdst_jax.state import nest_state, to_state
from tests.data.layouts import BUILDERS, build_multiwoz, build_trade, iterate_labels, write_dialogues

EMPTY = ("none", "Not Mentioned")
values = st.sampled_from(["north", "blue boar", "dontcare", "fun", *EMPTY])
slots = st.dictionaries(st.sampled_from(["area", "name", "sauna"]), values, min_size=1)
states = st.dictionaries(st.sampled_from(["hotel", "attraction", "hospital"]), slots, min_size=1)
utterances = st.sampled_from(["hello", "in the north", "thanks", "a café", "word " * 50 + "end"])
turns = st.lists(st.tuples(utterances, utterances, states), min_size=1, max_size=3).map(
    lambda drawn: [("", *drawn[0][1:]), *drawn[1:]]
)
corpora = st.dictionaries(st.integers(1, 99).map("MUL{}".format), turns, min_size=1, max_size=4)
containers = st.sampled_from(["lines", "array", "mapping"])


def load_written(dialogues, build_record, container, protocol):
    with tempfile.TemporaryDirectory() as directory:
        write_dialogues(Path(directory, "test.json"), dialogues, build_record, container)
        Path(directory, "notes.txt").touch()
        return load_corpus(directory, protocol=protocol)


@pytest.mark.parametrize("build_record", BUILDERS)
@settings(max_examples=15)
@given(corpora, containers)
def test_reader_keeps_or_counts_every_label(build_record, dialogues, container):
    corpus = load_written(dialogues, build_record, container, "none")
    actual = {
        dialogue.id: [
            (t.system, t.user, sorted(iterate_labels(nest_state(to_state(t.labels))))) for t in dialogue.turns
        ]
        for dialogue in corpus.split("test")
    }
    assert actual == {
        key: [(s, u, sorted(x for x in iterate_labels(state) if x[2] not in EMPTY)) for s, u, state in own_turns]
        for key, own_turns in dialogues.items()
    }
    labels = [label for own_turns in dialogues.values() for *_, state in own_turns for label in iterate_labels(state)]
    assert sum(corpus.skipped.get("test", {}).values()) == sum(value in EMPTY for *_, value in labels)
    assert (corpus.left_out, corpus.unread_files) == ({}, ("notes.txt",))


@pytest.mark.parametrize("build_record", [build_multiwoz, build_trade])
@settings(max_examples=50)
@given(corpora, containers)
def test_protocol_keeps_or_counts_every_dialogue_turn_and_label(build_record, dialogues, container):
    try:
        corpus = load_written(dialogues, build_record, container, "multiwoz")
    except UserError as error:
        assert "--protocol none keeps them" in str(error)
        return
    kept, left_out = corpus.split("test"), corpus.left_out.get("test", {})
    assert len(kept) + sum(n for reason, n in left_out.items() if reason.startswith("dialogues")) == len(dialogues)
    label_count = 0
    for key, own_turns in dialogues.items():
        indices = corpus.left_out_turns.get("test", {}).get(key, {})
        assert sum(len(dialogue.turns) for dialogue in kept if dialogue.id == key) + len(indices) == len(own_turns)
        label_count += sum(len(iterate_labels(turn[2])) for index, turn in enumerate(own_turns) if index not in indices)
    used_count = sum(len(turn.labels) for dialogue in kept for turn in dialogue.turns)
    assert used_count + sum(corpus.skipped.get("test", {}).values()) == label_count
