"""A run stays tied to its own tokenizer, splits and recipe."""

import errno
import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from graphdst_jax.config import load_config, unflatten_config
from graphdst_jax.data import Corpus, Dialogue, Turn
from graphdst_jax.data.splitting import hold_out_by_seed
from graphdst_jax.errors import UserError
from graphdst_jax.runtime import compilation
from graphdst_jax.training import distributed
from graphdst_jax.training.initialisation import build_initial_model, compute_word_rate_factor
from graphdst_jax.training.metrics_log import MetricsLog
from graphdst_jax.training.run_directory import adopt_stored_recipe, check_run, describe_run, read_run_record
from graphdst_jax.training.splits import ensure_dev_split, record_dev_dialogues
from graphdst_jax.training.sweep import _adopt_sweep_recipe
from graphdst_jax.utils.flattening import flatten_record
from graphdst_jax.utils.storage import encode_json, write_file
from graphdst_jax.variants import Variant
from graphdst_jax.weights.folder import load_model
from graphdst_jax.weights.model_files import save_model
from tests.helpers import (
    CORPUS,
    TINY,
    build_random_model,
    load_small_config,
    read_directory,
    run_cli,
    write_lines,
)
from tests.integration.test_runs import interrupt_at_step
from tests.weights.tiny_encoders import edit_json, write_encoder

WITHOUT_DEV = Corpus(CORPUS.schema, {"train": CORPUS.split("train")})


def write_format_1_record(directory, config, corpus):
    record = describe_run(config, corpus)
    record.format_version = 1
    write_file(directory / "run.json", encode_json(record))


def test_resume_keeps_own_tokenizer_and_recipe_is_reproducible(small_corpus, tmp_path, monkeypatch):
    write_encoder(encoder := tmp_path / "encoder", "bert")
    recipe = (
        "train={masking: 0.2, max_steps: 8, evaluations: 1, teacher_forcing: 1, state_noise: {drop: 0.3, surplus: 0.5}}"
    )
    settings = f"encoder={encoder}", "model.max_length=160", "model.graph.enabled=false", recipe
    command = "train", *TINY, *settings, "--data", small_corpus, "--out"
    assert "with their history truncated" in run_cli(*command, tmp_path / "whole").err
    interrupt_at_step(3, [*command, tmp_path / "resumed"], monkeypatch)
    shutil.rmtree(encoder)

    with monkeypatch.context() as patch:
        patch.setattr(ocp.CheckpointManager, "restore", lambda *_, **__: open("/" + "x" * 5000))  # noqa: PTH123, SIM115
        assert run_cli(*command, tmp_path / "resumed").assert_user_error("could not read the checkpoint at step 3")
    assert "resuming at step 3" in run_cli(*command, tmp_path / "resumed").err
    assert read_directory(tmp_path / "resumed" / "model") == read_directory(tmp_path / "whole" / "model")
    assert "masked_language_head" not in load_model(tmp_path / "whole").params
    assert json.loads((tmp_path / "whole" / "metrics.jsonl").read_text().splitlines()[0])["masked_language_loss"] > 1


def test_finished_run_rebuilds_its_model_and_reports_damaged_result(tiny_run, small_corpus, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    command = "train", *TINY, "--data", small_corpus, "--out", run
    assert "rebuilding its model" in run_cli(*command).err
    assert read_directory(run) == read_directory(tiny_run)
    (run / "result.json").write_text("")
    assert run_cli(*command).assert_user_error("result.json is damaged")


def test_leak_unreadable_text_and_url_are_rejected_before_a_run_exists(tiny_run, small_corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    leaking = shutil.copytree(small_corpus, tmp_path / "leaking")
    shutil.copy(leaking / "train.jsonl", leaking / "dev.jsonl")
    records = (
        {"id": str(n), "turns": [{"user": f"отель Гора {n}", "state": {"hotel": {"name": "Гора"}}}]} for n in range(5)
    )
    russian = write_lines(tmp_path / "russian.jsonl", *records)
    assert run_cli("train", *TINY, "--data", leaking, "--out", "run").assert_user_error("dev", "train")
    assert run_cli("train", *TINY, f"init_from={tiny_run}", "--data", russian, "--out", "run").assert_user_error(
        "multilingual"
    )
    assert run_cli("train", *TINY, "--out", "gs://bucket/run").assert_user_error("is a URL", "mount")
    assert {path.name for path in tmp_path.iterdir()} == {"leaking", "russian.jsonl"}


def test_hold_out_ignores_the_seed_but_a_stored_run_and_its_children_keep_theirs(tmp_path):
    def get_dev(*settings, directory=None):
        return ensure_dev_split(WITHOUT_DEV, load_small_config("train.dev_share=0.3", *settings), directory).split(
            "dev"
        )

    kept, held = hold_out_by_seed(CORPUS.split("train"), 0.3, 5)
    write_format_1_record(
        tmp_path,
        load_small_config("train.dev_share=0.3", "seed=5"),
        Corpus(CORPUS.schema, {"train": kept, "dev": held}),
    )
    assert get_dev("seed=1") == get_dev("seed=5") != held == get_dev("seed=5", directory=tmp_path)
    save_model(build_random_model(), tmp_path / "model")
    edit_json(tmp_path / "model" / "config.json", format_version=1)
    assert get_dev("seed=1", f"init_from={tmp_path}") == held
    save_model(record_dev_dialogues(build_random_model(), Corpus(CORPUS.schema, {"dev": held})), tmp_path / "child")
    assert get_dev("seed=2", f"init_from={tmp_path / 'child'}") == held


def test_format_1_run_of_cpu_resumes_with_its_recipe_and_its_text(tmp_path):
    def build_corpus(text):
        schema = type(CORPUS.schema)(CORPUS.schema.slots, "multiwoz")
        return Corpus(schema, {split: [Dialogue(split, [Turn("", text, {})])] for split in ("train", "dev")})

    current = load_config("cpu")
    released = {
        "train.min_steps": 1500,
        "train.batch_size": 32,
        "train.word_dropout": 0.03,
        "train.state_corruption": 0.2,
    }
    released |= {"train.plain_epochs": 3, "optimiser.encoder.rate": 3e-4, "train.masking": 0}
    released = unflatten_config(
        flatten_record(current) | released | {f"train.state_noise.{k}": 0 for k in ("drop", "replace", "surplus")}
    )
    write_format_1_record(tmp_path, released, build_corpus("a cabed and breakfastook"))
    assert adopt_stored_recipe(current, read_run_record(tmp_path)) == released
    assert _adopt_sweep_recipe(Variant("new", current), [tmp_path]).config == released
    corpus = ensure_dev_split(build_corpus("a cab and book"), current, tmp_path)
    check_run(tmp_path, describe_run(current, corpus))
    with pytest.raises(UserError, match="batch_size was 32 and is now 8"):
        check_run(tmp_path, describe_run(load_config("cpu", ["train.batch_size=8"]), corpus))


def test_fine_tuning_derives_encoder_rate_labels_and_graph_from_the_parent(tmp_path):
    parent = build_initial_model(load_small_config("seed=1"), CORPUS)
    save_model(parent, tmp_path)
    one_dialogue = Corpus(CORPUS.schema, {"train": CORPUS.split("train")[:1]})
    config = load_config("cpu", [f"init_from={tmp_path}", "train.reset_graph=true"])
    child = build_initial_model(config, one_dialogue)
    assert config.encoder is None and compute_word_rate_factor(config, child) == 1 / 8
    assert compute_word_rate_factor(config, build_random_model()) == 1
    assert (
        compute_word_rate_factor(load_config("cpu", [f"init_from={tmp_path}", "optimiser.words.rate=2e-4"]), child) == 1
    )
    assert set(child.labels) == {
        value for turn in one_dialogue.split("train")[0].turns for (value,) in turn.labels.values()
    }
    fresh = build_initial_model(load_small_config(), CORPUS)
    np.testing.assert_equal(child.params["graph"], fresh.params["graph"])
    np.testing.assert_equal(child.params["bert"], parent.params["bert"])
    with pytest.raises(UserError, match="init_from supplies the encoder"):
        build_initial_model(load_config("cpu", [f"init_from={tmp_path}", "encoder=lab/other"]), CORPUS)


def test_zeroed_or_non_finite_weights_are_rejected(tmp_path):
    save_model(build_random_model(), tmp_path)
    file = tmp_path / "model.safetensors"
    content, tensors = file.read_bytes(), safetensors.numpy.load_file(file)
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(UserError, match="checksum"):
        load_model(tmp_path)
    safetensors.numpy.save_file(tensors | {"operation_head/bias": np.full(4, np.nan, np.float32)}, file)
    with pytest.raises(UserError, match="operation_head/bias holds NaN"):
        load_model(tmp_path)


def test_reopened_log_keeps_event_times_and_skips_foreign_lines(tmp_path):
    def read_wall_times():
        return [
            event.wall_time for event in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("train/loss")
        ]

    log = MetricsLog(tmp_path, 0)
    for step in (1, 2):
        log.write_record("train", step, {"loss": 1.0})
    log.close()
    before = read_wall_times()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"note": "mine"}\n[1]\n')
    MetricsLog(tmp_path, 1).close()
    assert read_wall_times() == before[:1]


def test_detected_coordinator_binds_only_its_own_address(monkeypatch):
    calls = []
    slurm = {
        "JOB_ID": "7",
        "STEP_NODELIST": "localhost",
        "NTASKS": "2",
        "PROCID": "0",
        "LOCALID": "0",
        "STEP_NUM_NODES": "1",
    }
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments, **options: calls.append((arguments, options)))
    distributed.connect_hosts()
    [((address, processes, process_id, devices), options)] = calls
    assert options["coordinator_bind_address"] == address and address.startswith("localhost:")
    assert (processes, process_id, devices) == (2, 0, [0])


def test_compilation_cache_has_a_size_limit():
    assert jax.config.values["jax_compilation_cache_max_size"] == compilation.MAX_CACHE_BYTES


def test_failed_write_names_its_file(tmp_path, monkeypatch):
    def fail_write(*_):
        raise OSError(errno.EFBIG, "File too large")

    monkeypatch.setattr("pathlib.Path.write_bytes", fail_write)
    with pytest.raises(OSError, match=r"metrics\.json"):
        write_file(tmp_path / "metrics.json", b"")
