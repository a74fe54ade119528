"""How a conversation is read, with an untrained model."""

import copy
import io
import json
import pickle
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphdst_jax import Conversation, Tracker, UserError
from graphdst_jax.schema import Constraint
from graphdst_jax.slots import Slot
from graphdst_jax.state import flatten_state, nest_state
from tests.helpers import CORPUS, FIXTURES, run_cli, write_lines
from tests.serving.models import build_model, build_tracker, replace_schema

AREA, LEAVE_AT = Slot("hotel", "area"), Slot("taxi", "leaveat")
TEXTS = st.text('a é"', max_size=3)


def read_state(state, tracker=None):
    """The state that the model is given."""
    return (tracker or build_tracker()).prepare_turn(Conversation(state), "", "hi").request.state


@pytest.mark.parametrize("value", ["", " \t", None, "none", "Not  Mentioned"])
def test_empty_values_are_empty_in_any_slot(value):
    state = nest_state(dict.fromkeys([*CORPUS.schema.slots, Slot("spa", "day")], value))
    conversation = Conversation.from_json(json.dumps({"state": state}))
    assert build_tracker().step(conversation, system=None, user="a hotel") == build_tracker().step(user="a hotel")


def test_schema_decides_which_values_are_empty():
    tracker = Tracker(replace_schema(build_model(), empty_values=("n/a",)))
    assert read_state({"hotel": {"area": "None", "day": "N/A"}}, tracker) == {AREA: "None"}


@pytest.mark.parametrize("spelling", ["taxi/leaveAt", "Taxi/leave at", "taxi/semi-leave_at", "taxi/leave"])
def test_slot_spellings_are_matched_and_conflicts_refused(spelling):
    domain, name = spelling.split("/")
    assert read_state({domain: {name: "9"}}) == {LEAVE_AT: "9"}
    for other_value in ("9", "", "none"):
        assert read_state(nest_state({Slot(domain, name): "9", LEAVE_AT: other_value})) == {LEAVE_AT: "9"}
    with pytest.raises(UserError, match="two spellings of the slot taxi-leaveat"):
        read_state(nest_state({Slot(domain, name): "9", LEAVE_AT: "10"}))


def test_correction_replaces_every_spelling_at_confidence_1():
    confidence = {"taxi": {"leaveAt": 0.2, "departure": 0.4}}
    conversation = Conversation({"taxi": {"leaveAt": "9", "leave at": "10", "departure": "a"}}, None, confidence)
    corrected = conversation.corrected("Taxi", "leave_at", 11)
    assert read_state(corrected.state) == {LEAVE_AT: "11", Slot("taxi", "departure"): "a"}
    assert sorted(corrected.confidence["taxi"].values()) == [0.4, 1]
    emptied = conversation.corrected("taxi", "leaveat", " ")
    assert emptied == Conversation({"taxi": {"departure": "a"}}, None, {"taxi": {"departure": 0.4}})


@pytest.mark.parametrize(("value", "text"), [(4, "4"), (0, "0"), (4.0, "4"), (4.5, "4.5"), (" 4.0 ", "4.0")])
def test_numbers_are_read_as_text(value, text):
    assert Conversation().corrected("hotel", "stars", value).state == {"hotel": {"stars": text}}


@given(st.dictionaries(TEXTS, st.dictionaries(TEXTS, st.none() | TEXTS | st.integers(), max_size=2), max_size=2))
def test_conversation_survives_json_copy_and_pickle(state):
    conversation = Conversation(state, ("a", "b"))
    assert flatten_state(conversation.confidence) == dict.fromkeys(flatten_state(conversation.state), 1)
    assert Conversation.from_json(conversation.to_json()) == conversation
    assert pickle.loads(pickle.dumps(conversation)) == copy.deepcopy(conversation) == conversation


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tracker: tracker.step(tracker.step(user="hi"), user="hi"), "not Step; pass step.conversation"),
        (lambda tracker: tracker.step({}, user="hi"), "not dict"),
        (lambda tracker: tracker.step("", user="hi"), "not str"),
        (lambda tracker: tracker.step(user=None), "user utterance must be text"),
        (lambda tracker: tracker.step(Conversation({}, (1, 2)), user="hi"), "must be text"),
        (lambda tracker: tracker.step_many([(None, "", "hi"), "hi"]), "turns[1]: a turn must be"),
        (lambda tracker: tracker.step(user="hi", n_best=11), "n_best must be an integer from 0 to 10"),
        (lambda _: Conversation({"hotel-area": "north"}), "{domain: {slot: value}}"),
        (lambda _: Conversation({}, "hi"), "last_turn"),
        (lambda _: Conversation().corrected("hotel", "parking", True), "hotel-parking must be text, not bool"),
        (lambda _: Conversation().corrected("hotel", "stars", float("nan")), "hotel-stars must be text"),
        (lambda _: Conversation().corrected("hotel", None, "4"), "slot name must be text"),
        (lambda _: Conversation.from_json({}), "not a saved conversation"),
    ],
)
def test_wrong_types_are_user_errors(call, message):
    with pytest.raises(UserError, match=re.escape(message)):
        call(build_tracker())


def test_values_outside_constraint_are_refused():
    constraints = Constraint(AREA, ("north",)), Constraint(LEAVE_AT, pattern=r"\d+")
    tracker = Tracker(replace_schema(build_model(), constraints=constraints))
    state = read_state({"hotel": {"area": "North"}, "taxi": {"leaveat": "dontcare"}}, tracker)
    assert state == {AREA: "north", LEAVE_AT: "dontcare"}
    for invalid in ({"hotel": {"area": "up"}}, {"taxi": {"leave at": "9 am"}}):
        with pytest.raises(UserError, match="the schema does not allow"):
            read_state(invalid, tracker)


def test_each_slot_keeps_confidence_of_turn_that_set_it():
    carried_count = 0
    for dialogue in CORPUS.split("train")[:4]:
        conversation, expected = None, {}
        for turn in dialogue.turns:
            conversation, changes = build_tracker().step(conversation, system=turn.system, user=turn.user)
            expected |= {slot: change.confidence for slot, change in changes.items()}
            filled = flatten_state(conversation.state).keys()
            assert flatten_state(conversation.confidence) == {slot: expected[slot] for slot in filled}
            carried_count += len(filled - changes.keys())
    assert carried_count > 10


def test_long_turn_is_refused_and_dropped_history_is_flagged():
    tracker, text = build_tracker(), "hotel " * 60
    with pytest.raises(UserError, match="split it into several turns"):
        tracker.step(user=text * 3)
    first = tracker.step(user=text)
    assert not first.truncated and tracker.step(first.conversation, user=text).truncated


def test_step_many_can_return_errors_in_place():
    turns = [(None, "", "a hotel"), (Conversation({"spa": {"day": "friday"}}), "", "hi"), (None, "", "a taxi")]
    first, error, last = build_tracker().step_many(turns, return_errors=True)
    assert [first, last] == build_tracker().step_many(turns[::2])
    assert isinstance(error, UserError) and str(error).startswith("turns[1]: the conversation has the slot spa-day")


def test_track_prints_no_control_characters(tmp_path, monkeypatch):
    run, text = FIXTURES / "format_1" / "run", "a Ch\x1b\x9b\u202eeap hotel"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{text}\n"))
    typed = run_cli("track", run, "--precision", "float32").out
    file = write_lines(tmp_path / "test.jsonl", {"id": "a", "turns": [{"user": text}]})
    printed = run_cli("track", run, file, "--precision", "float32").out
    assert "\\u009b" in typed and (typed + printed).replace("\n", "").isprintable()
    assert json.loads(printed)["turns"][0]["user"] == text
