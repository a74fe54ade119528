import errno
import itertools
import json
import os
import shutil

import pytest

from tests.helpers import FIXTURES, read_directory, read_lines, run_cli, write_lines

GOLD = [{}, {"hotel": {"area": "north", "day": ["fri", "friday"]}}, {"hotel": {"area": "north"}, "taxi": {"to": "Ely"}}]
PREDICTED = [
    {},
    {"hotel": {"area": "North ", "day": "Fri day"}},
    {"hotel": {"area": "north"}, "taxi": {"to": "x", "at": "5"}},
]


def build_dialogue(states, name="d", user=""):
    return {"id": name, "turns": [{"system": "", "user": user, "state": state} for state in states]}


def run_score(directory, *predicted, gold=None, out="scores"):
    write_lines(directory / "gold" / "test.jsonl", *(gold or [build_dialogue(GOLD)]))
    file = write_lines(directory / "predicted.jsonl", *predicted)
    return run_cli("score", file, "--data", directory / "gold", "--out", directory / out)


def test_metrics_equal_known_values(tmp_path):
    metrics = run_score(tmp_path, build_dialogue(PREDICTED)).json
    assert metrics == json.loads((tmp_path / "scores" / "metrics.json").read_text())
    assert metrics["joint_goal_accuracy"] == pytest.approx(2 / 3)
    assert metrics["slot_accuracy"] == pytest.approx((1 + 1 + 2 / 4) / 3)
    assert metrics["slot_f1"] == pytest.approx((1 + 1 + 2 * (1 / 3) * (1 / 2) / (1 / 3 + 1 / 2)) / 3)
    assert metrics["final_turn_joint_accuracy"] == 0
    assert metrics["domain_joint_accuracy"] == {"hotel": 1, "taxi": 0}


def test_exact_match_schema_compares_values_exactly(tmp_path):
    write_lines(
        tmp_path / "gold" / "schema.json", {"slots": {"hotel": ["area", "day"], "taxi": ["to"]}, "exact_match": True}
    )
    assert run_score(tmp_path, build_dialogue(PREDICTED)).json["joint_goal_accuracy"] == pytest.approx(1 / 3)


def test_score_rejects_missing_and_extra_turns(tmp_path):
    assert run_score(tmp_path, build_dialogue(PREDICTED[:2])).assert_user_error("3 turns, but 2 predictions")
    assert run_score(tmp_path, build_dialogue(PREDICTED), build_dialogue(PREDICTED, "extra")).assert_user_error(
        "extra is not in the split"
    )


def test_score_reads_somdst_predictions(tmp_path):
    write_lines(tmp_path / "test.jsonl", build_dialogue(GOLD, "a_b.json"))
    turns = {
        "a_b.json_10": [["taxi-to-a-b"], []],
        "a_b.json_0": [[], []],
        "a_b.json_2": [["hotel-area-north", "hotel-day-fri"], []],
    }
    result = run_cli(
        "score", write_lines(tmp_path / "preds_3.json", turns), "--data", tmp_path, "--out", tmp_path / "out"
    )
    assert result.json["joint_goal_accuracy"] == pytest.approx(2 / 3)


def test_score_does_not_overwrite_unrelated_files(tmp_path):
    write_lines(tmp_path / "scores" / "metrics.json", {"mine": 1})
    assert run_score(tmp_path, build_dialogue(PREDICTED)).assert_user_error("did not write")


def test_eval_does_not_overwrite_scored_predictions(tiny_run, tmp_path):
    mine = write_lines(tmp_path / "scores" / "predictions.jsonl", build_dialogue(PREDICTED))
    assert (
        run_score(tmp_path, build_dialogue(PREDICTED)).status == run_score(tmp_path, build_dialogue(GOLD)).status == 0
    )
    assert run_cli("eval", tiny_run, "--data", tmp_path / "gold", "--out", mine.parent).assert_user_error(
        "did not write"
    )


def test_score_does_not_overwrite_best_dev_scores(tiny_run, tmp_path):
    shutil.copytree(tiny_run / "best-dev", tmp_path / "scores")
    assert run_score(tmp_path, build_dialogue(PREDICTED)).assert_user_error("did not write")


def test_oracles_use_corpus_value_equality(tiny_run, tmp_path):
    write_lines(
        tmp_path / "data" / "test.jsonl", build_dialogue([{"hotel": {"area": area}} for area in ("north", "North")])
    )
    schema = {"format_version": 1, "slots": {"hotel": ["area"]}, "exact_match": True}
    write_lines(tmp_path / "data" / "schema.json", schema)
    command = "eval", tiny_run, "--data", tmp_path / "data", "--oracle", "operation,value", "--out", tmp_path / "out"
    assert run_cli(*command).json["joint_goal_accuracy"] == 1


def test_unknown_predicted_slot_lowers_slot_accuracy(tmp_path):
    def compute_slot_accuracy(first):
        return run_score(tmp_path, build_dialogue([first, {}, {}])).json["slot_accuracy"]

    assert compute_slot_accuracy({}) - compute_slot_accuracy({"made": {"up": "x"}}) == pytest.approx(1 / 4 / 3)


def test_compare_rejects_seeds_with_different_oracles(tiny_run, small_corpus, tmp_path):
    for oracle in ("state", "value"):
        run_cli("eval", tiny_run, "--data", small_corpus, "--oracle", oracle, "--out", tmp_path / oracle)
    assert run_cli("compare", tmp_path, tmp_path / "state").assert_user_error("not seeds of one system")


def test_interval_matches_binomial_and_includes_seed_variance(tmp_path):
    def write_scores(right, out):
        gold = [build_dialogue(GOLD[2:], str(index)) for index in range(400)]
        run_score(
            tmp_path,
            *gold[:right],
            *(build_dialogue([{}], str(index)) for index in range(right, 400)),
            gold=gold,
            out=out,
        )

    for right, out in [(200, "a"), (240, "b/0"), (160, "b/1")]:
        write_scores(right, out)
    result = run_cli("compare", tmp_path / "a", tmp_path / "b/0", "--json").json
    margin = 1.96 * (0.1 * 0.9 / 400) ** 0.5
    assert result["difference"] == pytest.approx(0.1)
    assert result["interval"] == pytest.approx([0.1 - margin, 0.1 + margin], abs=0.004)
    own = json.loads((tmp_path / "a" / "metrics.json").read_text())["joint_goal_accuracy_interval"]
    assert own == pytest.approx([0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025], abs=0.004)
    low, high = run_cli("compare", tmp_path / "a", tmp_path / "b", "--json").json["interval"]
    assert low < -0.1 and high > 0.1
    assert "+10.00" in run_cli("compare", tmp_path / "a", tmp_path / "b/0").out
    run_score(tmp_path, build_dialogue(PREDICTED), out="other")
    assert run_cli("compare", tmp_path / "a", tmp_path / "other").assert_user_error("not of the same")


def test_demo_reaches_accuracy_and_score_equals_eval(demo_run, tmp_path):
    metrics = run_cli("eval", demo_run, "--data", "demo", "--out", tmp_path / "eval").json
    assert metrics["joint_goal_accuracy"] >= 0.9
    assert min(metrics["operation_f1"].values()) > 0.8
    scores = run_cli("score", tmp_path / "eval/predictions.jsonl", "--data", "demo", "--out", tmp_path / "score").json
    assert scores.items() <= metrics.items()


def test_oracles_replace_model_outputs(tiny_run, small_corpus, tmp_path):
    def evaluate_with_oracles(oracles):
        return run_cli("eval", tiny_run, "--data", small_corpus, "--out", tmp_path / oracles, "--oracle", oracles).json

    assert evaluate_with_oracles("operation,value")["joint_goal_accuracy"] == 1
    only_operations = evaluate_with_oracles("operation")
    assert only_operations["operation_accuracy"] == 1 and only_operations["joint_goal_accuracy"] < 1
    assert evaluate_with_oracles("state")["slot_accuracy"] > evaluate_with_oracles("value")["slot_accuracy"]
    assert {path.name for path in read_directory(tmp_path / "state")} >= {
        "metrics.json",
        "report.html",
        "predictions.jsonl",
    }


def test_eval_counts_and_reports_unknown_gold_slots(demo_run, tmp_path):
    states = [{"hotel": {"area": "north"}}, {"hotel": {"area": "north"}, "spa": {"day": "friday"}}]
    file = write_lines(tmp_path / "mine.jsonl", build_dialogue(states, user="i need a hotel in the north"))
    result = run_cli("eval", demo_run, "--data", file, "--out", tmp_path / "out", "--oracle", "operation,value")
    assert result.json["joint_goal_accuracy"] == 0.5 and result.json["unknown_slots"] == {"spa-day": 1}
    assert "spa-day" in result.err and len(read_lines(tmp_path / "out" / "predictions.jsonl")) == 1


def test_eval_replaces_only_the_same_evaluation(tiny_run, small_corpus, tmp_path):
    data = write_lines(tmp_path / "data" / "test.jsonl", build_dialogue(GOLD, user="a hotel")).parent
    write_lines(data / "dev.jsonl", build_dialogue(GOLD, "other", "a taxi"))
    command = "eval", tiny_run, "--data", data, "--precision", "float32", "--out", tmp_path / "out"
    metrics = run_cli(*command).json
    assert metrics["model"]["digest"] and metrics["model"]["config"] and metrics["version"]
    assert metrics["precision"] == "float32" and metrics["truncated_turns"] == 0
    before = read_directory(tmp_path / "out")
    assert not any(str(tiny_run).encode() in content for content in before.values())
    for options, cause in [
        (["--split", "dev"], "the split was test"),
        (["--oracle", "state"], "the oracles were none"),
        (["--data", small_corpus], "the dialogues were other ones"),
        (["--precision", "bfloat16"], "the precision was float32"),
    ]:
        assert run_cli(*command, *options).assert_user_error(cause)
    assert run_cli("eval", FIXTURES / "format_1" / "run", *command[2:]).assert_user_error("the model was")
    assert run_cli(*command).json == metrics and read_directory(tmp_path / "out") == before


def test_eval_matches_slot_spellings_and_writes_confidences(tiny_run, tmp_path):
    states = [{"Hotel": {"AREA": "north"}}, {"Hotel": {"AREA": "south"}}]
    file = write_lines(tmp_path / "test.jsonl", build_dialogue(states, user="a hotel"))
    metrics = run_cli("eval", tiny_run, "--data", file, "--oracle", "operation,value", "--out", tmp_path / "out").json
    assert (metrics["joint_goal_accuracy"], metrics["operation_accuracy"], metrics["unknown_slots"]) == (1, 1, {})
    turns = read_lines(tmp_path / "out" / "predictions.jsonl")[0]["turns"]
    assert [turn["state"] for turn in turns] == states
    mean_confidence = sum(turn["confidence"]["Hotel"]["AREA"] for turn in turns) / 2
    assert metrics["calibration_error"] == pytest.approx(1 - mean_confidence, abs=1e-3)
    scores = run_cli("score", tmp_path / "out", "--data", file, "--out", tmp_path / "scores").json
    assert "predictions_digest" in scores and scores.items() <= metrics.items()


def test_score_replaces_only_scores_of_the_same_data(tmp_path):
    digests = {run_score(tmp_path, build_dialogue(states)).json["predictions_digest"] for states in (GOLD, PREDICTED)}
    assert len(digests) == 2
    result = run_score(tmp_path, build_dialogue(PREDICTED), gold=[build_dialogue(GOLD, user="other text")])
    assert result.assert_user_error("holds another evaluation")


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
def test_failed_write_keeps_all_old_files(tmp_path, monkeypatch, function_name):
    run_score(tmp_path, build_dialogue(PREDICTED))
    before, function = read_directory(tmp_path / "scores"), getattr(os, function_name)
    for failing_call in itertools.count():

        def fail_once(*arguments, calls=itertools.count(-failing_call)):  # noqa: B008
            if next(calls) == 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments)

        monkeypatch.setattr(os, function_name, fail_once)
        if (result := run_score(tmp_path, build_dialogue([{}, {}, {}]))).status == 0:
            break
        assert result.assert_user_error("No space") and read_directory(tmp_path / "scores") == before
    after = read_directory(tmp_path / "scores")
    assert failing_call >= 3 and after.keys() == before.keys() and not after.items() & before.items()


def edit_metrics(directory, **changes):
    write_lines(directory / "metrics.json", json.loads((directory / "metrics.json").read_text()) | changes)


def test_compare_shows_oracles_and_transfers_and_escapes_text(tmp_path):
    gold = [{"a\x1b[2J": {"name": "ritz"}}, {"a\x1b[2J": {"name": "ritz", "to": "ritz"}}]
    for out, states in [("a", [gold[0]] * 2), ("b", gold)]:
        run_score(tmp_path, build_dialogue(states), gold=[build_dialogue(gold)], out=out)
    edit_metrics(tmp_path / "b", oracles=["state"])
    lines = run_cli("compare", tmp_path / "a", tmp_path / "b").out.splitlines()
    assert "B with oracle state" in lines[1] and "+50.00" in lines[1] and lines[2].startswith("a\\u001b[2J")
    assert lines[-1].split()[:6] == ["transfer", "accuracy,", "%", "0.00", "100.00", "+100.00"]
    assert run_cli("compare", tmp_path / "a", tmp_path / "b", "--json").json["oracles"] == [[], ["state"]]


def test_compare_rejects_different_scoring_rules(tmp_path):
    run_score(tmp_path, build_dialogue(PREDICTED), out="loose")
    schema = {"slots": {"hotel": ["area", "day"], "taxi": ["to"]}, "exact_match": True}
    write_lines(tmp_path / "gold" / "schema.json", schema)
    run_score(tmp_path, build_dialogue(PREDICTED), out="exact")
    assert run_cli("compare", tmp_path / "loose", tmp_path / "exact").assert_user_error("scoring rules differ")


def test_compare_rejects_run_whose_test_directory_holds_another_split(tmp_path):
    run_score(tmp_path, build_dialogue(PREDICTED), out="run/test")
    for name in ("run.json", "result.json"):
        write_lines(tmp_path / "run" / name, {})
    edit_metrics(tmp_path / "run" / "test", split="train")
    assert run_cli("compare", tmp_path / "run", tmp_path / "run", "--split", "test").assert_user_error("train split")


@pytest.mark.parametrize("joint", [None, [0, 0], [3, 2], [-1, 2], "all"])
def test_compare_rejects_invalid_tallies(tmp_path, joint):
    write_lines(tmp_path / "tallies.json", {"d": {"joint": joint, "domains": {}, "gold": ""}} if joint else {})
    assert run_cli("compare", tmp_path, tmp_path).assert_user_error("tallies.json")


def test_comparison_report_reads_format_1_and_replaces_only_a_comparison(tmp_path):
    a, b, out = tmp_path / "a", tmp_path / "b", tmp_path / "out"
    for directory in (a, b):
        run_score(tmp_path, build_dialogue([{}]), gold=[build_dialogue([{"x": {"y": "z"}}])], out=directory.name)
    assert run_cli("compare", a, b, "--out", b).assert_user_error("did not write")

    def write_format_1_report(row):
        turn = {"system": "", "user": "", "state": [row], "domains": [], "slots": [], "otherGates": []}
        data = json.dumps([{"id": "d", "turns": [turn]}])
        (a / "report.html").write_text(f'<script id="data" type="application/json">{data}</script>')

    write_format_1_report(["x-y", "stored value", ["z"], "update", "wrong value"])
    assert run_cli("compare", a, b, "--out", out).status == run_cli("compare", b, a, "--out", out).status == 0
    assert "stored value" in (out / "report.html").read_text()
    write_format_1_report(["x-y", "z", ["z"], "update", None])
    assert run_cli("compare", a, b, "--out", out).assert_user_error("does not agree")
    (a / "report.html").unlink()
    assert run_cli("compare", a, b, "--out", out).assert_user_error("has no report.html")
