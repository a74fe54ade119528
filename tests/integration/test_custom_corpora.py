"""Training on schemas other than MultiWOZ's."""

import numpy as np
import pytest

from graphdst_jax import Tracker
from graphdst_jax.data import load_corpus
from graphdst_jax.training.initialisation import build_initial_model
from graphdst_jax.training.trainer import Trainer
from graphdst_jax.weights.folder import load_model
from tests.helpers import SMALL, assert_trees_close, load_small_config, run_cli, write_lines


def build_single_turn_dialogue(name, user, state):
    return {"id": str(name), "turns": [{"system": "", "user": user, "state": state}]}


def test_training_without_dev_split_preserves_value_text(tmp_path):
    long = " ".join("abcdefghijklmnopqrst").upper()
    values = ["Saint-Étienne", "Dickey's", "5:30pm", "$1,250.50", "東京", long]
    records = [
        build_single_turn_dialogue(f"{n}{v}", f"make it {v} please", {"Trip-Plan": {"Go to": v}})
        for v in values
        for n in range(5)
    ]
    file = write_lines(tmp_path / "mine.jsonl", *records)
    settings = "train={min_steps: 300, batch_size: 9}", "scratch_encoder.num_hidden_layers=1", "model.max_length=48"
    result = run_cli("train", "--config", "demo", "--data", file, "--out", tmp_path / "run", "--set", *settings)
    assert result.status == 0 and "holding out 3 of 30" in result.err
    steps = Tracker.load(tmp_path / "run").step_many([(None, "", f"make it {value} please") for value in values])
    assert [step.state for step in steps] == [{"Trip-Plan": {"Go to": value}} for value in values]


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["google-bert/bert-base-cased", "google-bert/bert-base-multilingual-cased"])
def test_cased_and_multilingual_encoders_train_by_hub_name(tmp_path, encoder):
    values = ["Saint-Étienne", "saint-étienne", "Dickey's", "東京"]
    records = [build_single_turn_dialogue(v, f"to {v} please", {"trip": {"to": v}}) for v in values]
    write_lines(tmp_path / "data" / "train.jsonl", *records)
    write_lines(tmp_path / "data" / "dev.jsonl", *(record | {"id": f"dev {record['id']}"} for record in records))
    settings = f"encoder={encoder}", "train={max_steps: 120, batch_size: 4, evaluations: 1, word_dropout: 0}"
    command = "train", "--config", "fast", "--data", tmp_path / "data", "--out", tmp_path / "run", "--set", *settings
    assert run_cli(*command).status == 0
    steps = Tracker.load(tmp_path / "run").step_many([(None, "", f"to {value} please") for value in values])
    assert [step.state for step in steps] == [{"trip": {"to": value}} for value in values]


def test_150_slots_fit_compact_layout_and_overflow_spelled_layout(tmp_path):
    state = {f"domain {d}": {f"slot-{s}": "x" for s in range(10)} for d in range(15)}
    records = [{"id": name, "turns": 2 * build_single_turn_dialogue(name, "x", state)["turns"]} for name in "ab"]
    command = "train", "--config", "demo", "--data", write_lines(tmp_path / "wide.jsonl", *records), "--set", *SMALL
    assert run_cli(*command, "model.layout=spelled", "--out", tmp_path / "run").assert_user_error(
        "150 slots", "spelled"
    )
    assert run_cli(*command, "model.max_length=200", "--out", tmp_path / "run").assert_user_error(
        "turn 2", "max_length=200"
    )
    config, corpus = load_small_config(), load_corpus(tmp_path / "wide.jsonl")
    batch = Trainer(config, corpus, build_initial_model(config, corpus)).batches(0)
    assert batch.inputs.filled.sum(axis=-1).max() == 150


def test_model_schema_excludes_slots_absent_from_training(tmp_path):
    write_lines(tmp_path / "train.jsonl", build_single_turn_dialogue(1, "a", {"d": {"seen": "a"}}))
    write_lines(tmp_path / "test.jsonl", build_single_turn_dialogue(1, "a", {"d": {"unseen": "a"}}))
    assert build_initial_model(load_small_config(), load_corpus(tmp_path)).spec.schema.slots == (("d", "seen"),)


def test_fine_tuning_copies_shared_parameters(tiny_run, tmp_path):
    state = {"bar": {"area": "east", "music": "jazz"}, "taxi": {"leaveat": "9:15"}}
    file = write_lines(
        tmp_path / "new.jsonl", *(build_single_turn_dialogue(n, "a bar in the east", state) for n in range(4))
    )
    old, new = load_model(tiny_run), build_initial_model(load_small_config(f"init_from={tiny_run}"), load_corpus(file))
    for part in ("bert", "decoder", "operation_head"):
        assert_trees_close(new.params[part], old.params[part], 0)
    assert_trees_close(new.params["graph"]["block_0"], old.params["graph"]["block_0"], 0)

    def get_shared_rows(model):
        slots, graph, spec = model.params["slot_embeddings"], model.params["graph"], model.spec
        return [
            slots["embedding"][spec.schema.slots.index(("taxi", "leaveat"))],
            graph["domain_embeddings"]["embedding"][spec.schema.domains.index("taxi")],
            *(graph["edge_embeddings"]["embedding"][spec.edge_types.index(edge)] for edge in ("area", "[self-loop]")),
        ]

    np.testing.assert_equal(get_shared_rows(new), get_shared_rows(old))
    settings = f"init_from={tiny_run}", "train={max_steps: 2, batch_size: 2}", "model.max_length=128"
    assert (
        run_cli("train", "--config", "demo", "--data", file, "--out", tmp_path / "run", "--set", *settings).status == 0
    )
