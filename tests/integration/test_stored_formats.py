"""What each format stored must open in every release."""

import shutil

import pytest

from graphdst_jax import Conversation, Tracker
from graphdst_jax.config import GraphConfig
from graphdst_jax.model.layer_interface import lower_graph_layer
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.training.checkpoints import Progress
from graphdst_jax.utils.storage import compute_digest
from tests.helpers import FIXTURES, read_lines, run_cli


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_stored_run_loads_and_resumes(tmp_path, name):
    stored = shutil.copytree(FIXTURES / name, tmp_path / "stored")
    step = Tracker.load(stored / "run", "float32").step(user="a Cheap hotel")
    assert step.state == {"hotel": {"price": "Cheap"}}
    result = run_cli("train", "--config", stored / "config.yaml", "--data", stored / "corpus", "--out", stored / "run")
    assert "resuming at step 100 of 120" in result.err and result.json["dev_joint_goal_accuracy"] == 1


def test_format_1_evaluation_is_reproduced_and_compared(tmp_path):
    stored = FIXTURES / "format_1"
    options = "--data", stored / "corpus", "--split", "dev", "--precision", "float32"
    assert run_cli("eval", stored / "run", *options, "--out", tmp_path).status == 0
    assert (tmp_path / "tallies.json").read_bytes() == (stored / "evaluation" / "tallies.json").read_bytes()
    predictions = read_lines(tmp_path / "predictions.jsonl")
    for turn in (turn for dialogue in predictions for turn in dialogue["turns"]):
        turn.pop("confidence", None)
    assert predictions == read_lines(stored / "evaluation" / "predictions.jsonl")
    comparison = run_cli("compare", stored / "evaluation", tmp_path, "--json").json
    assert (comparison["a"], comparison["difference"]) == (1, 0)

    # It names no model, so only equal scores show that an evaluation repeats it.
    copy = shutil.copytree(stored / "evaluation", tmp_path / "copy")
    tallies = (copy / "tallies.json").read_text()
    (copy / "tallies.json").write_text(tallies.replace("[2,2]", "[1,2]"))
    assert run_cli("eval", stored / "run", *options, "--out", copy).assert_user_error("its scores differ")
    (copy / "tallies.json").write_text(tallies)
    assert "data_digest" in run_cli("eval", stored / "run", *options, "--out", copy).json


def test_format_1_conversation_loads_and_continues():
    conversation = Conversation.from_json((FIXTURES / "format_1" / "conversation.json").read_text())
    assert conversation == Conversation({"hotel": {"price": "Cheap"}}, ("", "a Cheap hotel"))
    assert conversation.confidence == {"hotel": {"price": 1}}
    assert Tracker.load(FIXTURES / "format_1" / "run", "float32").step(
        conversation, user="a Cheap hotel"
    ).state.keys() == {"hotel"}


def test_format_2_evaluation_is_repeated_and_its_conversation_loads(tmp_path):
    stored = FIXTURES / "format_2"
    evaluation = shutil.copytree(stored / "evaluation", tmp_path / "evaluation")
    options = "--data", stored / "corpus", "--split", "dev", "--precision", "float32", "--out", evaluation
    assert run_cli("eval", stored / "run", *options).status == 0
    assert (evaluation / "tallies.json").read_bytes() == (stored / "evaluation" / "tallies.json").read_bytes()
    conversation = Conversation.from_json((stored / "conversation.json").read_text())
    assert conversation.confidence == {"hotel": {"price": pytest.approx(0.978, abs=0.001)}}


def test_stored_digests_are_unchanged():
    progress, schema = Progress(3, 1.5, 2, 0.25, [[1.0]]), Schema((Slot("a", "b"),), "multiwoz", True)
    assert compute_digest(progress) == "43f2f7b4b3df215e087069132c5d79196ac32199971620425f932725aeb3d79d"
    assert schema.compute_fingerprint() == "6f57aa77878864183114f377ab85c67837db66ebf5b44beb873e862172f347fc"
    assert lower_graph_layer(GraphConfig(layer="examples.gated_layer:GatedLayer")).startswith("module @jit_output ")
