"""Interruptions and failures must neither lose a run nor change its result."""

import json
import os
import random
import resource
import shlex
import shutil
import signal
import socket
import subprocess
import time

import filelock
import jax
import numpy as np
import pytest
import tensorstore
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from graphdst_jax.training.loop import TrainingLoop
from graphdst_jax.training.trainer import Trainer
from graphdst_jax.weights.folder import load_model
from tests.helpers import (
    TINY,
    assert_trees_close,
    read_directory,
    read_lines,
    run_cli,
    start_cli_process,
    wait_for_exit,
)

EVERY_STEP = "runtime.checkpoint_minutes=0"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def build_command(small_corpus, run):
    return lambda *settings: ["train", *TINY, *settings, "--data", small_corpus, "--out", run]


def read_logged_metrics(run):
    timings = ("seconds", "turns_per_second")
    return [{key: line[key] for key in line if key not in timings} for line in read_lines(run / "metrics.jsonl")]


def assert_same_run(run, undisturbed):
    assert read_directory(run / "model") == read_directory(undisturbed / "model")
    assert read_logged_metrics(run) == read_logged_metrics(undisturbed)


def list_saved_steps(run):
    return sorted(int(directory.name) for directory in run.glob("checkpoints/*") if directory.name.isdecimal())


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, wait_for_exit(process)
        assert time.monotonic() < deadline
        time.sleep(0.002)


def interrupt_at_step(step, build_command, monkeypatch):
    """Train in this process, with a SIGTERM once `step` is reached."""
    run = TrainingLoop.run_steps

    def run_with_interrupt(self, stop_requested):
        def is_stop_requested():
            if self.progress.step == step:
                signal.raise_signal(signal.SIGTERM)
            return stop_requested()

        return run(self, is_stop_requested)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "run_steps", run_with_interrupt)
        result = run_cli(*build_command)
    assert result.status == 143 and f"saved at step {step}" in result.err


def test_run_records_config_metrics_and_checkpoints(tiny_run):
    record = json.loads((tiny_run / "run.json").read_text())
    assert record["format_version"] == 2 and record["config"]["seed"] == 0
    assert record["versions"]["jax"] == jax.__version__ and record["hardware"]["devices"] == jax.device_count()
    assert [line["step"] for line in read_logged_metrics(tiny_run) if line["kind"] == "dev"] == [30, 60]
    board = EventAccumulator(str(tiny_run / "tensorboard")).Reload()
    assert [event.step for event in board.Tensors("dev/joint_goal_accuracy")] == [30, 60]
    assert {60, json.loads((tiny_run / "result.json").read_text())["best_step"]} <= set(list_saved_steps(tiny_run))


def train_with_random_kills(build_command, run, kills, longest_pause):
    rng, inside_a_save = random.Random(0), 0
    for kill in range(kills):
        before, process = list_saved_steps(run)[-1:], start_cli_process(*build_command)
        if kill % 5 != 4:  # the fifth dies while it starts
            wait_until(lambda before=before: list_saved_steps(run)[-1:] != before, process)
        time.sleep(rng.uniform(0, longest_pause))
        if kill % 5 in (1, 3):
            wait_until(lambda: any(run.glob("checkpoints/*tmp*")), process)
        process.kill()
        assert wait_for_exit(process).status == -signal.SIGKILL
        inside_a_save += any(run.glob("checkpoints/*tmp*"))
    assert inside_a_save
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"kind": "tr')
    assert "resuming at step" in run_cli(*build_command).err


def start_pausing_process(pause_point, *arguments, env=os.environ):
    """Start a command that waits for a line on stdin at `pause_point`: `step:N`, or `save:N` inside that save."""
    environment = env | {"PAUSE_POINT": pause_point}
    return start_cli_process(*arguments, module="tests.integration.pausing_cli", stdin=subprocess.PIPE, env=environment)


def wait_until_paused(process):
    assert "paused\n" in iter(process.stdout.readline, ""), wait_for_exit(process)


def test_resume_after_kill_during_save_is_identical(build_command, run, tiny_run):
    process = start_pausing_process("save:32", *build_command(EVERY_STEP))
    wait_until_paused(process)
    process.kill()
    assert wait_for_exit(process).status == -signal.SIGKILL and any(run.glob("checkpoints/32*tmp*"))
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"kind": "tr')
    assert "resuming at step 31" in run_cli(*build_command()).err
    assert_same_run(run, tiny_run)
    events = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}, purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Tensors("train/loss")] == sorted({*range(4, 61, 4), 30})


@pytest.mark.slow
def test_demo_is_identical_after_twenty_kills(run, tmp_path):
    command = "train", "--config=demo", "--set=runtime.checkpoint_minutes=0.005", "--out"
    train_with_random_kills([*command, run], run, 20, 1)
    assert run_cli(*command, tmp_path / "undisturbed").status == 0
    assert_same_run(run, tmp_path / "undisturbed")


def test_sigint_saves_checkpoint_and_exits(build_command, run, tiny_run):
    process = start_pausing_process("step:7", *build_command())
    wait_until_paused(process)
    process.send_signal(signal.SIGINT)
    result = wait_for_exit(process)
    assert result.status == 130 and "saved at step 7" in result.err and list_saved_steps(run) == [7]
    assert run_cli(*build_command()).status == 0
    assert_same_run(run, tiny_run)


def flip_bits(state):
    """In every data file, because which of them are superseded and never read differs from save to save."""
    for file in state.glob("**/d/*"):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)


def delete_data_files(state):
    for file in list(state.glob("**/d/*")):
        file.unlink()


def perturb_weight(state):
    """The files stay well formed, so only our own checksum can tell."""
    store = {"driver": "ocdbt", "base": f"file://{state}/", "path": "params.operation_head.bias"}
    bias = tensorstore.open({"driver": "zarr", "kvstore": store}).result()
    bias[0] = np.nextafter(bias[0].read().result(), np.float32(np.inf))


@pytest.mark.parametrize(
    ("damage", "reason"), [(flip_bits, ""), (delete_data_files, ""), (perturb_weight, "its checksum")]
)
def test_corrupt_checkpoint_falls_back_to_previous(build_command, run, tiny_run, monkeypatch, damage, reason):
    interrupt_at_step(33, build_command(), monkeypatch)
    damage(run / "checkpoints" / "33" / "state")
    result = run_cli(*build_command())
    assert f"step 33 is damaged ({reason}" in result.err
    assert "falling back to the checkpoint at step 30" in result.err
    assert_same_run(run, tiny_run)


def test_write_failure_preserves_earlier_checkpoints(build_command, run, tiny_run, monkeypatch):
    interrupt_at_step(5, build_command(), monkeypatch)
    process = start_pausing_process("step:6", *build_command(EVERY_STEP))
    wait_until_paused(process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8000, 8000))  # writes past this size fail, as on a full disk
    assert wait_for_exit(process).assert_user_error("could not write a checkpoint")
    assert "resuming at step 5" in run_cli(*build_command()).err
    assert_same_run(run, tiny_run)


def test_nan_stops_run_and_is_never_saved(build_command, run, tiny_run, monkeypatch):
    save = TrainingLoop._save_checkpoint

    def save_then_inject_nan(self):
        save(self)
        if self.progress.step == 30:
            self.state = self.state._replace(params=jax.tree.map(lambda array: array * np.nan, self.state.params))

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_save_checkpoint", save_then_inject_nan)
        assert run_cli(*build_command(EVERY_STEP)).assert_user_error("NaN", "step 31")
    assert list_saved_steps(run)[-1] == 30
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(load_model(run).params))


def test_out_of_memory_error_suggests_settings(build_command, monkeypatch):
    def raise_out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes.")

    monkeypatch.setattr(Trainer, "iterate_device_batches", raise_out_of_memory)
    assert run_cli(*build_command()).assert_user_error("runtime.micro_batch_size=4", "runtime.remat=true")


def test_finished_run_is_unchanged_and_mismatch_is_rejected(build_command, run, tiny_run, small_corpus, tmp_path):
    shutil.copytree(tiny_run, run)
    assert run_cli(*build_command("runtime.remat=true")).json["steps"] == 60
    assert run_cli(*build_command("seed=1")).assert_user_error("seed was 0 and is now 1")
    other = shutil.copytree(small_corpus, tmp_path / "other")
    assert run_cli(*build_command(), "--data", other).status == 0
    (other / "dev.jsonl").write_text(
        (other / "dev.jsonl").read_text().replace("hotel in", "inn in").replace("i need", "I need")
    )
    assert run_cli(*build_command(), "--data", other).assert_user_error("corpus differs in its dev data")
    assert read_directory(run) == read_directory(tiny_run)
    (run / "run.json").write_text('{"format_version": 3}')
    assert run_cli(*build_command()).assert_user_error("format version 3 is newer")


def test_non_run_directory_is_rejected(build_command, run):
    run.mkdir()
    (run / "thesis.tex").write_text("mine")
    assert run_cli(*build_command()).assert_user_error("not a run")
    assert [file.name for file in run.iterdir()] == ["thesis.tex"]


def test_locked_run_directory_is_rejected(build_command, run):
    run.mkdir()
    with filelock.FileLock(run / ".lock"):
        assert run_cli(*build_command()).assert_user_error("another process is training")


@pytest.mark.parametrize(("host_fails", "device_count"), [(False, 1), pytest.param(True, 4, marks=pytest.mark.slow)])
def test_two_host_run_resumes_on_other_devices(build_command, run, tmp_path, host_fails, device_count):
    settings = "model={dropout: 0, attention_dropout: 0}", "optimiser.epsilon=1e-3"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}

    def start_hosts(pause_point):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        joining = "--coordinator", address, "--num-processes", 2, "--process-id"
        command = *build_command(*settings, EVERY_STEP), *joining
        leader = start_cli_process(*command, 0, env=environment)
        follower = start_pausing_process(pause_point, *command, 1, env=environment)
        wait_until_paused(follower)
        return leader, follower

    if host_fails:
        leader, follower = start_hosts("step:12")
        follower.kill()
        result, _ = wait_for_exit(leader), wait_for_exit(follower)
        assert result.status != 0 and "lost contact with another host" in result.err

    leader, follower = start_hosts("step:36")
    follower.terminate()
    assert [wait_for_exit(process).status for process in (follower, leader)] == [143, 143]

    resumed = start_cli_process(*build_command(*settings), env=environment | {"JAX_NUM_CPU_DEVICES": str(device_count)})
    assert "resuming" in wait_for_exit(resumed).err
    assert run_cli(*build_command(*settings), "--out", tmp_path / "alone").status == 0
    assert_trees_close(load_model(run).params, load_model(tmp_path / "alone").params, 2e-5)
    for together, alone in zip(read_logged_metrics(run), read_logged_metrics(tmp_path / "alone"), strict=True):
        for key in ("step", {"train": "loss", "dev": "slot_accuracy"}[alone["kind"]]):
            assert together[key] == pytest.approx(alone[key], abs=1e-4)


def test_config_mismatch_error_suggests_overrides(tiny_run, build_command, run):
    shutil.copytree(tiny_run, run)
    changed = build_command(
        "train.value_swap=0.5", "model.graph.enabled=false", "optimiser.epsilon=0.1", "train.max_steps=9"
    )
    advice = shlex.split(run_cli(*changed).err.partition("by adding")[2])
    assert "finished already" in run_cli(*changed, *advice).err
    assert "train.epochs=1.0 train.min_steps=60" in run_cli(*build_command("train.epochs=2")).err
