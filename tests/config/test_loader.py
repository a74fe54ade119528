import re

import pytest

from graphdst_jax.config import Config, load_config
from graphdst_jax.model.parameters import GROUPS
from graphdst_jax.utils.flattening import flatten_record
from tests.helpers import ROOT, run_cli


def test_overrides_take_precedence_over_file_and_base_config(tmp_path):
    (tmp_path / "mine.yaml").write_bytes(
        b"\xef\xbb\xbfextends: paper\r\noptimiser:\r\n  encoder: {rate: 1e-5}\r\nseed: 1"
    )
    config = load_config(tmp_path / "mine.yaml", ["seed=2", "model.graph.enabled=false"])
    assert (config.optimiser.encoder.rate, config.optimiser.encoder.weight_decay) == (1e-5, 0.01)
    assert (config.seed, config.model.layout, config.model.graph.enabled) == (2, "spelled", False)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("train.epoch=3", "did you mean train.epochs"),
        ("epochs=3", "did you mean train.epochs"),
        ("train.batch_size=0", "train.batch_size"),
        ("train.epochs=.nan", "train.epochs"),
        ("model.dropout=1", "model.dropout"),
        ("model.layout=wide", "model.layout"),
        ("scratch_encoder.hidden_size=30", "multiple of num_attention_heads"),
        ("model.graph.blocks=3", "2 blocks"),
        ("model.max_length=600", "512 positions"),
        ("train", "key=value"),
        ("seed=[", "--set seed"),
    ],
)
def test_invalid_setting_is_rejected_before_run_is_created(tmp_path, small_corpus, setting, words):
    options = "--data", small_corpus, "--out", tmp_path / "run", "--set", setting
    assert run_cli("train", "--config", "demo", *options).assert_user_error(words)
    assert not (tmp_path / "run").exists()


def test_setting_epochs_resets_min_steps():
    assert load_config("cpu").train.min_steps > 1
    assert load_config("cpu", ["train.epochs=1"]).train.min_steps == 1
    assert load_config("cpu", ["train.min_steps=7", "train.epochs=1"]).train.min_steps == 7


def test_duplicate_section_is_rejected(tmp_path):
    (tmp_path / "mine.yaml").write_text("train: {epochs: 9}\ntrain: {batch_size: 8}")
    assert run_cli("train", "--config", tmp_path / "mine.yaml", "--out", tmp_path).assert_user_error(
        "train is repeated"
    )


def test_unknown_config_error_lists_shipped_configs(tmp_path):
    assert run_cli("train", "--config", "papr", "--out", tmp_path).assert_user_error(
        "cpu, demo, fast, multilingual, paper"
    )


def test_every_key_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    documented = set()
    for cells in re.findall(r"^\| (`.*?) \|(.*)", page, re.MULTILINE):
        first, *others = re.findall("`(.*?)`", cells[0])
        documented |= {first, *(first.rpartition(".")[0] + key if key.startswith(".") else key for key in others)}
        if first == "scratch_encoder":
            documented |= {f"{first}.{key}" for key in re.findall("`(.*?)`", cells[1])}
    documented |= {key.replace("GROUP", group) for key in documented for group in GROUPS}
    assert flatten_record(Config()).keys() - documented == set()


def test_ordinary_spellings_are_read_as_meant(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: demo\ntrain:\n  # epochs: 9\nencoder: 1.10\nruntime: {remat: yes}")
    config = load_config(tmp_path / "mine.yaml", ["train.max_steps=5", "train.max_steps=none", "data=2024"])
    assert (config.train, config.data, config.encoder) == (load_config("demo").train, "2024", "1.10")
    assert config.runtime.remat and load_config("demo", ["data=2024-13-45"]).data == "2024-13-45"


def test_edge_types_and_layer_arguments_take_the_users_names():
    settings = "model.graph.edges.near.by=[[a/b, c]]", "model.graph.layer_args={rate: 1e-2, mode: none, sizes: [1, 2]}"
    graph = load_config("demo", settings).model.graph
    assert graph.edges == {"near.by": (("a/b", "c"),)}
    assert graph.layer_args == {"rate": 0.01, "mode": "none", "sizes": [1, 2]}
