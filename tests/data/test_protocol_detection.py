import pytest

from graphdst_jax.data import load_corpus
from graphdst_jax.data.normalise import normalise_text
from graphdst_jax.slots import Slot
from tests.data.layouts import build_multiwoz, build_native, build_trade, write_dialogues, write_multiwoz
from tests.helpers import run_cli, write_lines

CENTER, SAUNA = {"hotel": {"area": "center"}}, {"hotel": {"area": "center", "sauna": "yes"}}


@pytest.mark.parametrize(
    ("build_record", "dialogue_id", "user", "state", "expected"),
    [
        (build_multiwoz, "SNG1", "it’s fine", CENTER | {"bus": {"day": "monday"}}, "multiwoz"),
        (build_multiwoz, "SNG1", "hi", {"hotel": {"area": ["center"]}}, "none"),
        (build_multiwoz, "shop-1", "hi", SAUNA, "none"),
        (build_multiwoz, "shop-1", "hi", CENTER, None),
        (build_multiwoz, "SNG1", "hi", SAUNA, None),
        (build_multiwoz, "SNG1", "un hôtel", CENTER, None),
        (build_trade, "mul1.json", "hi", {"Hotel": {"semi-Area": "center"}}, "multiwoz"),
        (build_trade, "shop-1", "hi", CENTER, "none"),
        (build_trade, "WOZ1", "hi", SAUNA, None),
        (build_native, "SNG1", "hi", CENTER, "none"),
    ],
)
def test_protocol_is_detected_or_required(tmp_path, build_record, dialogue_id, user, state, expected):
    file = write_dialogues(tmp_path / "test.json", {dialogue_id: [("", user, state)]}, build_record, "array")
    if expected is None:
        assert run_cli("data", "stats", file).assert_user_error("--protocol none")
    corpus = load_corpus(file, protocol=None if expected else "none")
    assert corpus.protocol == (expected or "none")
    area = corpus.split("test")[0].turns[0].labels[Slot("hotel", "area")]
    assert area == (("centre",) if expected == "multiwoz" else ("center",))


def test_protocol_is_rejected_where_it_cannot_apply(tmp_path):
    native = write_dialogues(tmp_path / "test.jsonl", {"SNG1": [("", "hi", CENTER)]})
    for data in (native, "demo"):
        assert run_cli("data", "stats", data, "--protocol", "multiwoz").assert_user_error("applies only to")
    foreign = write_dialogues(tmp_path / "dev.json", {"SNG1": [("", "hi", {"spa": {"day": "x"}})]}, build_trade)
    assert run_cli("data", "stats", foreign, "--protocol", "multiwoz").assert_user_error("leaves no label", "spa-day")


@pytest.mark.parametrize(
    ("directory", "protocol", "user", "area"),
    [
        ("MULTIWOZ2.4", None, "a guest house", "east|west"),
        ("copy", "multiwoz-2.4", "a guest house", "east|west"),
        ("MultiWOZ2.4/mwz2.1", None, "a guesthouse", "eastwest"),
        ("MULTIWOZ2.4", "multiwoz", "a guesthouse", "eastwest"),
    ],
)
def test_release_2_4_has_its_own_rules(tmp_path, directory, protocol, user, area):
    state = {"hotel": {"area": "east>west", "name": "Elm Guesthouse"}}
    corpus = load_corpus(write_multiwoz(tmp_path / directory, {"SNG1": [("", "A Guesthouse", state)]}), True, protocol)
    [turn] = corpus.split("train")[0].turns
    assert turn.user == normalise_text("A Guesthouse", corpus.schema.normaliser) == user
    assert list(turn.labels.values()) == [(area,), (f"elm {user.removeprefix('a ')}",)]


def test_goal_metadata_is_not_a_domain(tmp_path):
    record = build_multiwoz("SNG1", [("", "hi", CENTER)])
    record["goal"] = {"eod": True, "messageLen": 5} | record["goal"]
    assert load_corpus(write_lines(tmp_path / "test.json", record)).split("test")[0].turns[0].domain == "hotel"


def test_final_utterance_without_reply_is_counted(tmp_path):
    record = build_multiwoz("SNG1", [("", "hi", CENTER)])
    record["log"].append({"text": "bye"})
    corpus = load_corpus(write_lines(tmp_path / "test.json", record), protocol="none")
    assert corpus.left_out == {"test": {"final turns with no reply": 1}}


def test_invalid_unicode_in_left_out_dialogue_is_rejected(tmp_path):
    records = [build_multiwoz(f"SNG{n}", [("", user, CENTER)]) for n, user in enumerate(["hi", "\ud800"])]
    result = run_cli("data", "stats", write_lines(tmp_path / "test.json", records), "--protocol", "multiwoz")
    assert result.assert_user_error("not valid Unicode")
