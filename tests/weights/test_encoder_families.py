import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from graphdst_jax.errors import UserError
from graphdst_jax.features.featuriser import Featuriser, TurnContext
from graphdst_jax.inference.jax_engine import JaxEngine
from graphdst_jax.model import Numerics
from graphdst_jax.model.bert import Bert
from graphdst_jax.model.parameters import WORD_EMBEDDING
from graphdst_jax.reference import parity
from graphdst_jax.reference.engine import TorchEngine
from graphdst_jax.reference.model import from_model
from graphdst_jax.training import initialisation
from graphdst_jax.training.optimiser import get_frozen_paths
from graphdst_jax.weights.pretrained import load_pretrained
from tests.helpers import CORPUS, assert_trees_close, build_random_model, build_unforced_outputs, load_small_config
from tests.weights.tiny_encoders import edit_json, write_encoder


def assert_equals_transformers(pretrained, module):
    vocabulary = pretrained.vocabulary
    ids = np.array([[vocabulary.cls, *vocabulary.get_ids("I need a Hotel called Maple Lodge"), vocabulary.sep]])
    with torch.no_grad():
        expected = module(torch.tensor(ids), output_hidden_states=True).hidden_states
    width = pretrained.size.hidden_size
    params = {"pooler": {"dense": {"kernel": np.eye(width), "bias": np.zeros(width)}}} | pretrained.params
    # A family without token types must compute the same for the second type.
    types = np.full_like(ids, getattr(module.config, "type_vocab_size", 1) == 1)
    states, _ = jax.jit(Bert(pretrained.size, Numerics()).apply)({"params": params}, ids, types, ids >= 0)
    for ours, theirs in zip(states, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def assert_parity(model):
    batch = parity.sample_batch(model, CORPUS, "train")
    ours, theirs = (
        parity.compute_jax_stages(model, batch, Numerics()),
        parity.compute_torch_stages(from_model(model), batch),
    )
    assert [stage for stage in parity.compare_stages(ours, theirs) if not stage["passed"]] == []


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_family_equals_transformers(tmp_path, model_type):
    module = write_encoder(tmp_path, model_type)
    assert_equals_transformers(load_pretrained(str(tmp_path)), module)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_real_weights_equal_transformers_and_pass_parity(name):
    from transformers import AutoModel

    assert_equals_transformers(load_pretrained(name), AutoModel.from_pretrained(name).eval())
    assert_parity(initialisation.build_initial_model(load_small_config(f"encoder={name}"), CORPUS))


def test_shards_and_pickles_hold_the_same_weights(tmp_path):
    module = write_encoder(tmp_path / "whole", "roberta")
    write_encoder(tmp_path / "sharded", "roberta", max_shard_size="10KB")
    expected = load_pretrained(str(tmp_path / "whole")).params
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 1
    assert_trees_close(load_pretrained(str(tmp_path / "sharded")).params, expected, 0)
    torch.save(module.state_dict(), tmp_path / "whole" / "pytorch_model.bin")
    module.to(torch.bfloat16).save_pretrained(tmp_path / "whole")
    assert_trees_close(load_pretrained(str(tmp_path / "whole")).params, expected, 0.01)
    (tmp_path / "whole" / "model.safetensors").unlink()
    assert_trees_close(load_pretrained(str(tmp_path / "whole")).params, expected, 0)
    (tmp_path / "whole" / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match="Git LFS pointer"):
        load_pretrained(str(tmp_path / "whole"))


def test_cased_tokenizer_stays_cased_and_unknown_class_is_rejected(tmp_path, monkeypatch):
    write_encoder(tmp_path, "bert")
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    vocabulary = load_pretrained(f"~/{tmp_path.name}").vocabulary
    assert vocabulary.get_ids("Hotel hotel") == [5, 6]
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(UserError, match="BertJapaneseTokenizer"):
        load_pretrained(str(tmp_path))


def test_large_vocabulary_generates_label_tokens_and_copies_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(initialisation, "MAX_GENERATED_VOCABULARY", 50)
    write_encoder(tmp_path, "roberta")
    model = build_random_model(f"encoder={tmp_path}", "model.max_length=256")
    spec = model.spec
    assert len(spec.output_ids) < spec.bert.vocab_size / 2 and get_frozen_paths(spec, None) == {WORD_EMBEDDING}
    assert_parity(model)
    turns = Featuriser(spec, model.vocabulary)([TurnContext([], model.vocabulary.get_ids("Белая Гора"), {})])
    forced = build_unforced_outputs(turns)
    forced.operations[:], forced.value_lengths[:] = spec.operations.index("update"), 3
    engines = JaxEngine(spec, model.params, Numerics()), TorchEngine(from_model(model))
    ours, theirs = (engine.submit_turns(turns, forced)() for engine in engines)
    np.testing.assert_equal(ours.value_ids, theirs.value_ids)
    np.testing.assert_allclose(ours.confidences, theirs.confidences, rtol=1e-3)
