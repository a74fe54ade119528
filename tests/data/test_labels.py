import pytest

from graphdst_jax.data import load_corpus, write_corpus
from graphdst_jax.data.formats.native import read_constraints
from graphdst_jax.schema import Constraint
from graphdst_jax.slots import Slot
from tests.data.layouts import build_sgd, write_dialogues
from tests.helpers import run_cli, write_lines

AREA, TIME = Slot("hotel", "area"), Slot("hotel", "time")


def write_states(file, *states, **options):
    return write_dialogues(file, {str(index): [("", "hi", state)] for index, state in enumerate(states)}, **options)


def list_labels(corpus, split="train"):
    return [turn.labels for dialogue in corpus.split(split) for turn in dialogue.turns]


@pytest.mark.parametrize("step", [1, -1])
def test_spellings_merge_into_one_slot(tmp_path, step):
    states = [{"Hotel": {"Area": "x"}}, {"hotel": {"area": "x"}}, {"hotel": {"area ": "x"}}][::step]
    corpus = load_corpus(write_states(tmp_path / "train.jsonl", *states))
    assert corpus.schema.slots == (AREA,) and list_labels(corpus) == [{AREA: ("x",)}] * 3
    assert corpus.respelled_slots == {"Hotel-Area": "hotel-area", "hotel-area ": "hotel-area"}


def test_training_spelling_wins(tmp_path):
    write_states(tmp_path / "train.jsonl", {"hotel": {"Price Range": "x"}})
    write_states(tmp_path / "test.jsonl", *[{"hotel": {"pricerange": "x"}}] * 3)
    assert load_corpus(tmp_path).schema.slots == (Slot("hotel", "Price Range"),)


def test_conflicting_spellings_are_rejected(tmp_path):
    file = write_states(tmp_path / "train.jsonl", {"hotel": {"area": "north", "Area": "south"}})
    assert run_cli("data", "stats", file).assert_user_error("turn 1", "'hotel-Area' and 'hotel-area'")


@pytest.mark.parametrize(
    ("schema", "is_value"),
    [
        (None, False),
        ({"slots": {"hotel": ["area"]}}, False),
        ({"slots": {"hotel": ["area"]}, "format_version": 1}, True),
        ({"empty_values": ["n/a"]}, True),
        ({"values": {"hotel": {"area": ["north", "none"]}}}, True),
    ],
)
def test_none_is_empty_unless_schema_says_otherwise(tmp_path, schema, is_value):
    file = write_states(tmp_path / "data/train.jsonl", {"hotel": {"area": "None"}})
    if schema:
        write_lines(tmp_path / "data/Schema.json", schema)
    corpus = load_corpus(file)
    assert list_labels(corpus) == [{AREA: ("None",)} if is_value else {}]
    assert corpus.skipped == ({} if is_value else {"train": {"labels with the empty value 'none'": 1}})
    write_corpus(corpus, tmp_path / "converted")
    assert load_corpus(tmp_path / "converted").schema == corpus.schema


def test_schema_declares_allowed_values_and_patterns(tmp_path):
    write_states(tmp_path / "data/train.jsonl", {"hotel": {"area": "mars", "time": "9:00"}})
    schema = {
        "slots": {"hotel": ["area", "time"]},
        "values": {"Hotel": {"area": ["north", 4]}},
        "patterns": {"hotel": {"time": r"\d+:\d\d"}},
    }
    expected = (Constraint(AREA, ("north", "4")), Constraint(TIME, pattern=r"\d+:\d\d"))
    assert read_constraints(write_lines(tmp_path / "data/schema.json", schema)) == expected
    write_corpus(load_corpus(tmp_path / "data"), tmp_path / "converted")
    assert load_corpus(tmp_path / "converted").schema.constraints == expected
    assert run_cli("data", "stats", tmp_path / "data", "--json").json["train"]["disallowed_labels"] == {"hotel-area": 1}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"patterns": {"hotel": {"area": "("}}}, "not a regular expression"),
        ({"values": {"hotel": {"area": []}}}, "allows no value"),
        ({"values": {"spa": {"area": ["x"]}}}, "spa-area"),
        ({"allowed_values": {}}, "under `values` and `patterns`"),
        ({"format_version": 3}, "format version 3"),
    ],
)
def test_invalid_schema_is_rejected(tmp_path, schema, words):
    write_states(tmp_path / "train.jsonl", {})
    write_lines(tmp_path / "schema.json", {"slots": {"hotel": ["area"]}} | schema)
    assert run_cli("data", "stats", tmp_path).assert_user_error("schema.json", words)


def test_sgd_categorical_slots_allow_listed_and_training_values(tmp_path):
    slots = [{"name": "hotel-area", "is_categorical": True, "possible_values": ["north"]}, {"name": "hotel-time"}]
    for split, area in (("train", "east"), ("test", "west")):
        state = {"hotel": {"hotel-area": area, "hotel-time": "9"}}
        write_states(tmp_path / split / "dialogues_001.json", state, build_record=build_sgd, container="array")
        write_lines(tmp_path / split / "schema.json", [{"service_name": "hotel", "slots": slots}])
    corpus = load_corpus(tmp_path)
    assert (corpus.schema.constraints, corpus.unread_files) == ((Constraint(AREA, ("north", "east")),), ())


def test_turn_labels_accumulate_without_belief_state(tmp_path):
    changes = [[["food", "thai"]], [["area", "east"], ["request", "phone"]], [["food", "none"]]]
    turns = [{"system_transcript": "", "transcript": "hi", "turn_label": change} for change in changes]
    corpus = load_corpus(write_lines(tmp_path / "train.json", [{"dialogue_idx": 0, "dialogue": turns}]))
    assert [[slot.name for slot in labels] for labels in list_labels(corpus)] == [["food"], ["food", "area"], ["area"]]
    assert corpus.skipped["train"]["requests"] == 1


def test_chat_prompt_is_not_an_utterance(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    corpus = load_corpus(write_lines(tmp_path / "log.jsonl", {"messages": messages}), labelled=False)
    [dialogue] = corpus.split("train")
    assert (dialogue.id, [(turn.system, turn.user) for turn in dialogue.turns]) == ("log-1", [("", "hi")])
    assert corpus.skipped == {"train": {"messages with the role system": 1}}


def test_stats_and_log_report_new_slots_long_turns_and_duplicates(tmp_path):
    write_states(tmp_path / "data/train.jsonl", {"hotel": {"area": "x"}})
    long_turns = [("", "word " * 300, {"spa": {"day": "x"}})] * 2
    write_dialogues(tmp_path / "data/dev.jsonl", {"long": long_turns, "short": [("", "Hi", {})]})
    stats = run_cli("data", "stats", tmp_path / "data", "--json").json["dev"]
    assert (stats["slots_not_in_train"], stats["truncated_turns"]) == ({"spa-day": 2}, 1)
    assert stats["dialogues_also_in_train"] == 1
    assert "dev has the slot spa-day" in run_cli("data", "convert", tmp_path / "data", "--out", tmp_path / "out").err
