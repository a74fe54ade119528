import json

import pytest

from graphdst_jax.data import load_corpus, write_corpus
from graphdst_jax.errors import UserError
from graphdst_jax.evaluation.predictions import read_predictions
from graphdst_jax.slots import Slot
from graphdst_jax.state import to_state
from tests.data.layouts import build_chat, build_native, build_sgd, iterate_labels, write_dialogues, write_multiwoz
from tests.helpers import run_cli, write_lines

CHEAP, TAXI = {"hotel": {"pricerange": "cheap"}}, {"taxi": {"leaveAt": "09:15", "departure": "dontcare"}}
CLINIC = {"hospital": {"department": "eyes"}}
GOLD = {
    "MUL1.json": [("", "Cheap hotels?", CHEAP), ("Ok", "A clinic", CHEAP | CLINIC), ("Ok", "Two taxis", CHEAP | TAXI)],
    "SNG2.json": [("", "word " * 51, CHEAP)],
    "SNG3.json": [("", "Cheap hotels?", CHEAP)],
}
FIRST = {"Hotel": {"price range": "cheap", "book-day": "a-b", "area": "none"}}
LAST = {"taxi": {"leave": "09:15"}, "spa": {"day": "x"}} | CLINIC
PREDICTED = {
    "sng3": [("", "Cheap hotels?", {})],
    "mul1": [("", "Cheap hotels?", FIRST), ("", "A clinic", CLINIC), ("", "Two taxis", LAST)],
    "sng2": [("", "word " * 51, CHEAP)],
}
EXPECTED = [
    [
        {Slot("hotel", "pricerange"): "cheap", Slot("hotel", "book day"): "a-b"},
        {Slot("taxi", "leaveat"): "09:15", Slot("spa", "day"): "x"},
    ],
    [{}],
]


def list_triples(state):
    return ["-".join(label) for label in iterate_labels(state)]


def build_convlab_list(dialogues):
    return [
        {"speaker": "user", "utterance": user, "state": CHEAP, "predictions": {"state": state}}
        for turns in dialogues.values()
        for _, user, state in turns
    ]


LAYOUTS = {
    "native": lambda dialogues: [build_native(*pair) for pair in dialogues.items()],
    "chat": lambda dialogues: [build_chat(*pair) for pair in dialogues.items()],
    "sgd": lambda dialogues: [build_sgd(*pair) for pair in dialogues.items()],
    "convlab": build_convlab_list,
    "mwzeval": lambda dialogues: {key: [{"state": turn[2]} for turn in turns] for key, turns in dialogues.items()},
    "trade": lambda dialogues: {
        key: {n * 5: {"turn_belief": [], "pred_bs_ptr": list_triples(t[2])} for n, t in list(enumerate(turns))[::-1]}
        for key, turns in dialogues.items()
    },
    "somdst": lambda dialogues: {
        f"{key}_{n}": [list_triples(turn[2]), []] for key, turns in dialogues.items() for n, turn in enumerate(turns)
    },
}


@pytest.fixture
def gold_directory(tmp_path):
    return write_multiwoz(tmp_path / "gold", GOLD, test="\n".join(GOLD))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("covers_left_out", [True, False])
def test_layout_gives_states_in_corpus_spellings(tmp_path, gold_directory, layout, covers_left_out):
    dialogues = PREDICTED if covers_left_out else {"MUL1.json": PREDICTED["mul1"][::2], "SNG3": PREDICTED["sng3"]}
    file = write_lines(tmp_path / "p.json", LAYOUTS[layout](dialogues))
    assert read_predictions(file, load_corpus(gold_directory), "test") == (EXPECTED, {"spa-day": 1})


def test_score_logs_skipped_and_unknown_predictions(tmp_path, gold_directory):
    file = write_dialogues(tmp_path / "p.json", PREDICTED)
    result = run_cli("score", file, "--data", gold_directory, "--out", tmp_path / "out")
    assert result.status == 0
    for words in ("hospital-department (1)", "dialogues that the corpus leaves out (1)", "'none' (1)", "spa-day"):
        assert words in result.err


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (build_convlab_list(PREDICTED | {"sng3": [("", "Other text", {})]}), "no remaining dialogue"),
        ([turn | {"dialogue_id": "mul1"} for turn in build_convlab_list({1: PREDICTED["mul1"][::-1]})], "is for 'Two"),
        (LAYOUTS["mwzeval"](PREDICTED | {"SNG3": PREDICTED["sng3"]}), "predicted twice"),
        (LAYOUTS["mwzeval"]({"mul1": PREDICTED["mul1"]}), "SNG3.json has 1 turns, but 0"),
        ({"mul1": [{"response": "hi"}]}, "turn 1 has no state"),
        ({"id": "mul1", "turns": [{"state": CHEAP, "predicted": {}}]}, "has `predicted`"),
        ({"mul1_0": [["hotel-area"], []]}, "not domain-slot-value"),
        ({"accuracy": 0.5}, "supported prediction formats"),
    ],
)
def test_invalid_predictions_are_rejected(tmp_path, gold_directory, document, words):
    with pytest.raises(UserError, match=words):
        read_predictions(write_lines(tmp_path / "p.json", document), load_corpus(gold_directory), "test")


def export_gold(data, directory, target):
    write_corpus(load_corpus(data), directory / "native")
    file = directory / f"{target}.json"
    result = run_cli(
        "export-predictions", directory / "native/test.jsonl", "--data", data, "--to", target, "--out", file
    )
    assert result.status == 0, result.err
    return file


def test_mwzeval_export_has_every_turn_and_no_dontcare(tmp_path, gold_directory):
    states = [CHEAP, CHEAP, CHEAP | {"taxi": {"leaveat": "09:15"}}]
    assert json.loads(export_gold(gold_directory, tmp_path, "mwzeval").read_text()) == {
        "mul1": [{"response": "", "state": state} for state in states],
        "sng3": [{"response": "", "state": CHEAP}],
    }


def test_convlab_export_has_every_slot_under_its_names(tmp_path, gold_directory):
    turn = json.loads(export_gold(gold_directory, tmp_path, "convlab").read_text())[1]
    expected = {"arrive by": "", "departure": "dontcare", "destination": "", "leave at": "09:15"}
    assert turn["state"]["taxi"] == turn["predictions"]["state"]["taxi"] == expected


@pytest.mark.parametrize("target", ["mwzeval", "convlab"])
def test_exported_gold_reads_back(tmp_path, small_corpus, target):
    corpus = load_corpus(small_corpus)
    omitted = "dontcare" if target == "mwzeval" else None
    assert read_predictions(export_gold(small_corpus, tmp_path, target), corpus, "test").states == [
        [{slot: value for slot, value in to_state(turn.labels).items() if value != omitted} for turn in dialogue.turns]
        for dialogue in corpus.split("test")
    ]


def test_export_does_not_overwrite_its_input(tmp_path, gold_directory):
    file = write_dialogues(tmp_path / "p.json", PREDICTED)
    result = run_cli("export-predictions", file, "--data", gold_directory, "--to", "convlab", "--out", file)
    assert result.assert_user_error("already exists")
