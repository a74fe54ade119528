import functools
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from graphdst_jax.errors import UserError
from graphdst_jax.model import Numerics, apply
from graphdst_jax.model.bert import Bert
from graphdst_jax.training.initialisation import build_initial_model
from graphdst_jax.weights.folder import load_model
from graphdst_jax.weights.pretrained import load_pretrained
from graphdst_jax.weights.torch_names import to_torch
from tests.helpers import CORPUS, FIXTURES, assert_trees_close, build_batch, load_small_config
from tests.weights.tiny_encoders import edit_json

FLAX_BERT = FIXTURES / "flax_bert"


def run_bert(pretrained, *inputs):
    return jax.jit(Bert(pretrained.size, Numerics()).apply)({"params": pretrained.params}, *inputs)


def test_flax_msgpack_reproduces_flax_bert_outputs():
    expected = np.load(FLAX_BERT / "outputs.npz")
    states, pooled = run_bert(load_pretrained(str(FLAX_BERT)), expected["ids"], expected["segments"], expected["mask"])
    np.testing.assert_allclose(states[-1], expected["hidden"], atol=1e-5)
    np.testing.assert_allclose(pooled, expected["pooled"], atol=1e-5)


def write_safetensors_encoder(directory, edit=lambda tensors: tensors):
    shutil.copytree(FLAX_BERT, directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.msgpack"))
    safetensors.numpy.save_file(edit(to_torch(load_pretrained(str(FLAX_BERT)).params)), directory / "model.safetensors")
    return str(directory)


def test_loader_accepts_legacy_names_prefix_and_extra_heads(tmp_path):
    def apply_legacy_names(tensors):
        old = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for n, t in tensors.items()}
        return {f"bert.{name}": tensor for name, tensor in old.items()} | {"cls.predictions.bias": np.zeros(3)}

    assert_trees_close(
        load_pretrained(write_safetensors_encoder(tmp_path, apply_legacy_names)).params,
        load_pretrained(str(FLAX_BERT)).params,
        0,
    )


def test_encoder_without_pooler_or_unused_tokens_initialises_model(tmp_path):
    directory = write_safetensors_encoder(
        tmp_path, lambda tensors: {n: t for n, t in tensors.items() if "pooler" not in n}
    )
    bert = build_initial_model(load_small_config(f"encoder={directory}", "model.max_length=128"), CORPUS).params["bert"]
    assert bert["embeddings"]["word_embeddings"]["embedding"].shape == (35, 8) and "pooler" in bert
    assert_trees_close(bert["encoder"], load_pretrained(directory).params["encoder"], 0)


def test_cased_tokenizer_preserves_case(tmp_path):
    directory = write_safetensors_encoder(tmp_path)
    assert load_pretrained(directory).vocabulary.get_ids("A a") == [5, 5]
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert load_pretrained(directory).vocabulary.get_ids("A a") == [31, 5]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda tensors: {n: t for n, t in tensors.items() if "1.output.dense.b" not in n},
            "missing parameter .*layer/1",
        ),
        (lambda tensors: tensors | {"pooler.dense.bias": np.zeros(3, "f")}, r"pooler/dense/bias has shape \(3,\)"),
    ],
)
def test_missing_or_misshapen_parameter_is_rejected(tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        load_pretrained(write_safetensors_encoder(tmp_path, edit))


def test_unsupported_architecture_is_rejected(tmp_path):
    directory = write_safetensors_encoder(tmp_path)
    edit_json(tmp_path / "config.json", model_type="albert")
    with pytest.raises(UserError, match="model_type=albert"):
        load_pretrained(directory)


def test_newer_or_corrupt_model_directory_is_rejected(tiny_run, tmp_path):
    directory = shutil.copytree(tiny_run / "model", tmp_path / "model")
    for name in ("model.safetensors", "labels.json", "tokenizer.json", "config.json"):
        (directory / name).write_bytes((directory / name).read_bytes()[:-20])
        with pytest.raises(UserError, match=name):
            load_model(directory)
    (directory / "config.json").write_text('{"format_version": 3, "unheard_of": 1}')
    with pytest.raises(UserError, match="format version 3 is newer"):
        load_model(directory)


@pytest.mark.parametrize("layout", ["compact", "spelled"])
def test_embedding_scale_affects_only_decoder(layout):
    plain, scaled = (
        build_initial_model(load_small_config(f"model.layout={layout}", f"train.embedding_scale={scale}"), CORPUS)
        for scale in (1, 8)
    )
    forward, batch = jax.jit(functools.partial(apply, plain.spec)), build_batch(plain)
    before, after = forward(plain.params, batch), forward(scaled.params, batch)
    np.testing.assert_allclose(after.encoded.encoder_output.hidden, before.encoded.encoder_output.hidden, atol=1e-5)
    assert np.abs(after.value_log_probabilities - before.value_log_probabilities).max() > 0.01
