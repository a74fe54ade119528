"""Against the outputs of the official SOM-DST."""

import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from graphdst_jax.data import load_corpus
from graphdst_jax.errors import UserError
from graphdst_jax.evaluation.evaluate import evaluate
from graphdst_jax.evaluation.stages import compute_jax_stages
from graphdst_jax.features.examples import build_examples, make_batch
from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.inference.predictor import Predictor
from graphdst_jax.inference.tracker import Tracker
from graphdst_jax.model import Numerics
from graphdst_jax.reference.engine import TorchEngine
from graphdst_jax.reference.model import from_model
from graphdst_jax.slots import Slot
from graphdst_jax.state import OPERATION_SETS, flatten_state
from graphdst_jax.training.initialisation import build_initial_model
from graphdst_jax.weights.folder import load_model
from graphdst_jax.weights.somdst import rename_somdst_tensors
from graphdst_jax.weights.torch_file import read_state_dict
from tests.helpers import assert_trees_close, load_small_config, read_lines, run_cli

FILES = {
    "checkpoint": "model_best.bin",
    "vocab": "vocab.txt",
    "bert-config": "bert_config.json",
    "ontology": "ontology.json",
}


@pytest.fixture(scope="module")
def somdst_directory(external_data_directory):
    return external_data_directory / "somdst"


def run_import(somdst_directory, out, *options, **replaced):
    checkpoint, *files = (
        (name, replaced.get(name.replace("-", "_"), somdst_directory / file)) for name, file in FILES.items()
    )
    return run_cli(
        "import-somdst", checkpoint[1], *(f"--{name}={file}" for name, file in files), "--out", out, *options
    )


@pytest.fixture(scope="module")
def imported_model_directory(somdst_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("imported")
    assert run_import(somdst_directory, directory).status == 0
    return directory


@pytest.fixture(scope="module")
def model_and_examples(somdst_directory, imported_model_directory):
    model = load_model(imported_model_directory)
    return model, build_examples(load_corpus(somdst_directory).split("test"), Featuriser(model.spec, model.vocabulary))


def test_features_match_somdst(somdst_directory, model_and_examples):
    model, examples = model_and_examples
    inputs, targets, _ = make_batch(examples, GraphBuilder(model.spec))
    expected = json.loads((somdst_directory / "features.json").read_text())
    assert len(expected) == len(inputs.input_ids) == 236
    for row, turn in enumerate(expected):
        real = inputs.attention_mask[row]
        updates = np.flatnonzero((targets.updates.turn == row) & (targets.value_lengths > 0))
        assert {key: turn[key] for key in turn if key not in ("dialogue", "turn")} == {
            "input_ids": inputs.input_ids[row, real].tolist(),
            "segment_ids": inputs.token_type_ids[row, real].tolist(),
            "slot_positions": inputs.slot_positions[row].tolist(),
            "operations": targets.operations[row].tolist(),
            "domain": targets.domains[row],
            "values": [targets.values[update, : targets.value_lengths[update]].tolist() for update in updates],
        }


def test_outputs_and_gradients_match_somdst(somdst_directory, model_and_examples):
    (model, examples), expected = model_and_examples, np.load(somdst_directory / "batch.npz")
    ids = examples.turns.input_ids
    rows = np.array(
        [np.flatnonzero((ids == expected[: ids.shape[1]]).all(axis=1))[0] for expected in expected["input_ids"]]
    )
    stages = compute_jax_stages(model, make_batch(examples.take(rows), GraphBuilder(model.spec)), Numerics())
    for stage, array in {
        "operation logits": expected["operation_logits"],
        "domain logits": expected["domain_logits"],
        "value distributions": expected["value_probs"][expected["values"] != 0],
        "losses": expected["losses"],
    }.items():
        np.testing.assert_allclose(stages[stage][""], array, rtol=0, atol=1e-4, err_msg=stage)
    gradients = rename_somdst_tensors(
        {name.removeprefix("grad/"): expected[name] for name in expected if name.startswith("grad/")}
    )
    assert_trees_close(stages["gradients"], gradients, 1e-4)


def remove_spaces(state):
    return {str(slot): value.replace(" ", "") for slot, value in state.items()}


@pytest.mark.parametrize(("mode", "oracle"), [("predicted_state", []), ("gold_previous_state", ["--oracle", "state"])])
def test_states_and_metrics_match_somdst(somdst_directory, imported_model_directory, tmp_path, mode, oracle):
    expected = json.loads((somdst_directory / "expected.json").read_text())[mode]
    metrics = run_cli(
        "eval", imported_model_directory, "--data", somdst_directory, "--out", tmp_path, "--precision=float32", *oracle
    ).json
    predictions = read_lines(tmp_path / "predictions.jsonl")
    assert {
        line["id"]: [remove_spaces(flatten_state(turn["state"])) for turn in line["turns"]] for line in predictions
    } == {name: [remove_spaces(state) for state in states] for name, states in expected.pop("states").items()}
    for key, value in expected.items():
        assert metrics[key] == pytest.approx(value, abs=1e-12), key


def test_torch_reference_states_match_somdst(somdst_directory, imported_model_directory):
    model, expected = (
        load_model(imported_model_directory),
        json.loads((somdst_directory / "expected.json").read_text())["predicted_state"],
    )
    tracked = evaluate(Predictor(model, TorchEngine(from_model(model))), load_corpus(somdst_directory), "test").tracked
    assert [[remove_spaces(turn.state) for turn in turns] for turns in tracked] == [
        [remove_spaces(state) for state in states] for states in expected["states"].values()
    ]


@pytest.mark.parametrize("code", OPERATION_SETS)
def test_import_supports_each_operation_set(somdst_directory, tmp_path, code):
    official_order = {
        "2": "update carryover",
        "3-1": "update carryover dontcare",
        "3-2": "update carryover delete",
        "4": "delete update dontcare carryover",
        "6": "delete update dontcare carryover yes no",
    }[code].split()
    weights = {
        n: torch.tensor(t)
        for n, t in read_state_dict(somdst_directory / "model_best.bin").items()
        if "domain_cls" not in n
    }
    weights["encoder.action_cls.weight"] = torch.zeros(len(official_order), 48)
    weights["encoder.action_cls.bias"] = torch.arange(len(official_order)).float()  # the last operation always wins
    torch.save({f"module.{name}": tensor for name, tensor in weights.items()}, tmp_path / "other.bin")
    if code.startswith("3"):
        assert run_import(somdst_directory, tmp_path / "model", checkpoint=tmp_path / "other.bin").assert_user_error(
            "3-1 or 3-2"
        )
    assert (
        run_import(somdst_directory, tmp_path / "model", "--op-code", code, checkpoint=tmp_path / "other.bin").status
        == 0
    )
    tracker = Tracker.load(tmp_path / "model", "float32")
    assert list(tracker.predictor.spec.operations) == official_order
    before = tracker.step(user="").conversation.corrected("hotel", "area", "north")
    after = flatten_state(tracker.step(before, user="hello").state).get(Slot("hotel", "area"))
    assert after == {"carryover": "north", "delete": None}.get(official_order[-1], official_order[-1])


def test_import_rejects_mismatched_files(somdst_directory, tmp_path):
    def import_edited_file(option, edit):
        (tmp_path / "changed").write_text(edit((somdst_directory / FILES[option.replace("_", "-")]).read_text()))
        return run_import(somdst_directory, tmp_path / "model", **{option: tmp_path / "changed"})

    assert import_edited_file("vocab", lambda text: text + "extra\n").assert_user_error("vocabulary", "954", "953")
    assert import_edited_file("vocab", lambda text: text.replace("[SLOT]\n[NULL]", "[NULL]\n[SLOT]")).assert_user_error(
        "ids 1, 2 and 3"
    )
    assert import_edited_file("ontology", lambda text: text.replace("hotel-stars", "hotel-pool")).assert_user_error(
        "lacks hotel-stars"
    )
    assert import_edited_file("bert_config", lambda text: text.replace("96", "64")).assert_user_error(
        "config", "intermediate", "96", "64"
    )
    assert import_edited_file("bert_config", lambda text: text.replace('layers": 2', 'layers": 1')).assert_user_error(
        "config", "layer.1"
    )
    assert import_edited_file("bert_config", lambda text: text.replace('layers": 2', 'layers": 3')).assert_user_error(
        "config", "layer/2"
    )
    assert not (tmp_path / "model").exists()


def test_import_accepts_multiwoz_2_1_ontology(somdst_directory, external_data_directory, tmp_path):
    assert (
        run_import(
            somdst_directory, tmp_path, ontology=external_data_directory / "samples/multiwoz21/ontology.json"
        ).status
        == 0
    )


@pytest.mark.parametrize("as_zip", [False, True])
def test_read_state_dict_reads_both_formats_without_executing_code(tmp_path, as_zip):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    def save_and_read_state_dict(value):
        torch.save(value, tmp_path / "saved.bin", _use_new_zipfile_serialization=as_zip)
        return read_state_dict(tmp_path / "saved.bin")

    base = torch.arange(12.0).reshape(3, 4)
    tensors = torch.nn.Linear(2, 3).state_dict() | {"whole": base, "view": base[1:].T, "half": base.half()}
    assert_trees_close(save_and_read_state_dict(tensors), {name: tensor.numpy() for name, tensor in tensors.items()}, 0)
    with pytest.raises(UserError, match="pickled code is never run"):
        save_and_read_state_dict({"weight": Payload()})
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UserError, match="'epoch' is not a tensor"):
        save_and_read_state_dict({"epoch": 3})


def test_fine_tuning_adds_graph_to_imported_model(somdst_directory, imported_model_directory):
    corpus = load_corpus(somdst_directory)
    corpus.splits["train"] = corpus.split("test")
    old = load_model(imported_model_directory)
    new = build_initial_model(
        load_small_config(f"init_from={imported_model_directory}", "model={layout: spelled, max_length: 256}"), corpus
    )
    assert "graph" in new.params and not new.spec.carry_decoder_state
    assert_trees_close(new.params["bert"], old.params["bert"], 0)
    hotel = new.spec.turn_domains.index("hotel")
    np.testing.assert_equal(new.params["domain_head"]["kernel"][:, hotel], old.params["domain_head"]["kernel"][:, 0])
