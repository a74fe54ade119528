import dataclasses
import io
import json

import msgspec
import pytest

from graphdst_jax import Conversation, Tracker, UserError
from graphdst_jax.slots import Slot
from graphdst_jax.state import nest_state
from graphdst_jax.weights.folder import load_model
from graphdst_jax.weights.model_files import save_model
from tests.helpers import read_lines, run_cli, write_lines


@pytest.fixture(scope="module")
def tracker(demo_run):
    return Tracker.load(demo_run)


def test_conversation_is_tracked_saved_and_corrected(tracker):
    first = tracker.step(user="I need a hotel called Maple Lodge")
    assert first.state == {"hotel": {"name": "Maple Lodge"}}
    [(slot, change)] = first.changes.items()
    assert (slot, change.operation) == (Slot("hotel", "name"), "update") and 0.5 < change.confidence <= 1

    restored = Conversation.from_json(first.conversation.to_json())
    assert restored == first.conversation
    corrected = restored.corrected("hotel", "name", "Amber Inn")
    second = tracker.step(corrected, system="done . anything else ?", user="i need a taxi from the hotel")
    assert second.state == {"hotel": {"name": "Amber Inn"}, "taxi": {"departure": "Amber Inn"}}
    assert restored.state == first.state and restored.corrected("hotel", "name", None).state == {}


@pytest.mark.parametrize("text", ["", "[SEP] [SLOT] [EOS]", "\x00\u200b😀"], ids=range(3))
def test_step_handles_empty_and_control_text(tracker, text):
    step = tracker.step(system=text, user=f"{text} i need a hotel in the north")
    assert step.changes and all(0 < change.confidence <= 1 for change in step.changes.values())
    assert step.state == nest_state({slot: change.value for slot, change in step.changes.items()})
    assert step.state["hotel"]["area"] == "north"


def test_state_longer_than_input_is_not_truncated(tracker):
    conversation, value = Conversation(), " ".join(["north"] * 200)
    for slot in tracker.schema.slots:
        conversation = conversation.corrected(*slot, value)
    step = tracker.step(conversation, user="thanks for your help")
    assert step.truncated
    kept = [slot for slot in tracker.schema.slots if slot not in step.changes]
    assert kept and all(step.state[domain][name] == value for domain, name in kept)


def test_n_best_lists_distinct_values_of_each_update(tracker):
    step = tracker.step(user="i need a hotel in the north", n_best=3)
    [(slot, alternatives)] = step.alternatives.items()
    assert alternatives[0] == ("north", step.changes[slot].confidence) and len(dict(alternatives)) == 3
    [change] = json.loads(step.to_json())["changes"]
    assert change["alternatives"] == [{"value": value, "confidence": score} for value, score in alternatives]
    assert tracker.step_many([(None, "", "i need a hotel in the north")], n_best=3) == [step]


def test_tracker_rejects_invalid_input(tracker):
    assert tracker.step_many([]) == []
    with pytest.raises(UserError, match="spa-day"):
        tracker.step(Conversation({"spa": {"day": "friday"}}), user="hello")
    with pytest.raises(UserError, match="limit is 100,000"):
        tracker.step(user="a" * 100_001)
    with pytest.raises(UserError, match="must be text"):
        tracker.step(system=4, user="hello")
    with pytest.raises(UserError, match="not a saved conversation"):
        Conversation.from_json("[]")


def test_tracker_track_and_eval_agree_on_raw_text(demo_run, small_corpus, tmp_path):
    model = load_model(demo_run)
    spec = msgspec.structs.replace(model.spec, schema=msgspec.structs.replace(model.spec.schema, normaliser="multiwoz"))
    save_model(dataclasses.replace(model, spec=spec), tmp_path / "model")
    records = read_lines(small_corpus / "train.jsonl")
    records.append({"id": "two", "turns": [{"user": "I need a restaurant for two 7 pm", "state": {}}]})
    for turn in (turn for record in records for turn in record["turns"]):
        turn["user"] = turn["user"].title().replace(" 4 ", " four ")
    labelled = write_lines(tmp_path / "labelled.jsonl", *records)
    for turn in (turn for record in records for turn in record["turns"]):
        del turn["state"]

    assert run_cli("eval", tmp_path / "model", "--data", labelled, "--out", tmp_path / "eval").status == 0
    tracked = run_cli("track", tmp_path / "model", write_lines(tmp_path / "bare.jsonl", *records)).out
    assert tracked == (tmp_path / "eval" / "predictions.jsonl").read_text()
    tracker, results = Tracker.load(tmp_path / "model"), list(map(json.loads, tracked.splitlines()))
    for record in results:
        conversation = None
        for turn in record["turns"]:
            conversation = tracker.step(conversation, system=turn["system"], user=turn["user"]).conversation
            assert conversation.state == turn["state"]
    openings = [record["turns"][0] for record in results]
    assert [step.state for step in tracker.step_many([(None, "", turn["user"]) for turn in openings])] == [
        turn["state"] for turn in openings
    ]
    assert "Two 7" in openings[-1]["user"]
    assert tracker._format_turn("", openings[-1]["user"]) == " ; i need a restaurant for 2 7 pm"


def test_track_command_reads_standard_input(demo_run, monkeypatch):
    typed = "i need a hotel in the north\nsystem: what day would you like for the hotel ?\nany is fine\n/new\nthanks\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    lines = [line.partition(" (")[0] for line in run_cli("track", demo_run).out.splitlines()]
    assert lines[:4] == [
        "  update hotel-area = north",
        '{"hotel": {"area": "north"}}',
        "  dontcare hotel-day = dontcare",
        '{"hotel": {"area": "north", "day": "dontcare"}}',
    ]
    assert "north" not in lines[-1]
