"""The benchmark is fair only if every system does the same work. Nothing here is timed."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from benchmarks import accelerator
from benchmarks.hlo_statistics import iterate_kernels
from benchmarks.plot_accuracy import plot_dev_accuracy
from benchmarks.torch_gpu_systems import GpuTorchSystem
from benchmarks.torch_systems import TorchSystem
from benchmarks.workload import ForcedPredictor, Workload, generate_corpus
from graphdst_jax.data.stats import compute_corpus_stats
from graphdst_jax.features.examples import build_examples
from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.inference.jax_engine import JaxEngine
from graphdst_jax.inference.rollout import roll_out
from graphdst_jax.model import Numerics
from graphdst_jax.reference.model import from_model, to_tensors
from graphdst_jax.training.trainer import Trainer
from tests.helpers import CORPUS, ROOT, build_batch, build_random_model, load_small_config, read_lines


@pytest.mark.parametrize("teacher_forced", [True, False])
def test_tuned_baseline_computes_reference_losses(teacher_forced):
    model = build_random_model()
    batch = to_tensors(build_batch(model)._replace(teacher_forced=np.array(teacher_forced)))
    tuned = TorchSystem(tuned=True).create_module(model).cpu()
    torch.testing.assert_close(tuned.compute_losses(batch), from_model(model).compute_losses(batch))


def test_baseline_receives_same_training_turns():
    config = load_small_config("train.word_dropout=0.2")
    trainer = Trainer(config, CORPUS, build_random_model())
    [[(theirs, _)]] = TorchSystem(tuned=False).create_step_runner(trainer, config).iterate_device_batches([3])
    ours = trainer.batches(3)
    for select in (
        lambda b: b.inputs.input_ids[b.inputs.attention_mask],
        lambda b: b.targets.values[b.targets.values > 0],
    ):
        assert sorted(select(ours).tolist()) == sorted(select(theirs).tolist())


def test_every_engine_decodes_the_gold_number_of_tokens():
    model, dialogues = build_random_model(), CORPUS.split("test")
    model.params["decoder"]["gate"]["bias"][:] = -20  # it copies, and so never writes [EOS]

    def count_decoded_tokens(engine):
        submit, counts = engine.submit_turns, []

        def submit_and_count_tokens(turns, forced):
            outputs = submit(turns, forced)()
            is_update = forced.operations == model.spec.operations.index("update")
            is_gold_step = np.arange(model.spec.decoding_steps) < forced.value_lengths[..., None]
            counts.extend((is_gold_step & (outputs.value_ids != model.spec.eos_id)).sum(axis=-1)[is_update])
            return lambda: outputs

        engine.submit_turns = submit_and_count_tokens
        roll_out(ForcedPredictor(model, engine), dialogues, ("operation", "value"))
        return sorted(counts)

    examples = build_examples(dialogues, Featuriser(model.spec, model.vocabulary))
    lengths = examples.value_lengths[examples.value_rows[examples.value_rows > 0]]
    expected = sorted(np.minimum(lengths, model.spec.max_value_length))
    assert count_decoded_tokens(JaxEngine(model.spec, model.params, Numerics())) == expected
    assert count_decoded_tokens(TorchSystem(tuned=False).create_engine(model)) == expected
    with torch.compiler.set_stance("force_eager"):
        assert count_decoded_tokens(GpuTorchSystem().create_engine(model)) == expected


@pytest.mark.slow
def test_accelerator_benchmark_reports_every_part_at_a_tiny_size(small_corpus, tmp_path):
    command = [sys.executable, "-m", "benchmarks.accelerator", "--tiny", "--data", small_corpus]
    environment = os.environ | {"TORCH_COMPILE_DISABLE": "1"}  # Inductor would take minutes
    process = subprocess.run([*command, "--json", tmp_path / "report.json"], cwd=ROOT, env=environment)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["errors"] == {} and report["numerics"]["passed"] and report["demo"]["runs_are_identical"]
    assert process.returncode == 1 and not report["demo"]["passed"]  # three steps learn nothing
    assert {(row["job"], row["config"], row["system"]) for row in report["rows"]} == {
        *itertools.product(["train", "evaluate", "latency"], ["fast", "paper"], ["jax", "torch-tuned"]),
        *itertools.product(["train"], ["fast", "paper"], ["torch-bert-alone"]),
    }
    assert all(row["turns_per_second"] > 0 for row in report["rows"])
    assert all(row["top_kernels"] for row in report["rows"] if row["system"] == "jax")


def test_failed_part_is_recorded_and_other_parts_still_run(small_corpus, tmp_path):
    workload = Workload(str(small_corpus), **accelerator.TINY_WORKLOAD)
    qualification = accelerator.Qualification(workload, tmp_path / "report.json", str(tmp_path), timeout_seconds=300)
    qualification.run_parts(["train:missing:jax", "train:fast:torch-plain"])
    report = json.loads((tmp_path / "report.json").read_text())
    assert (
        list(report["errors"]) == ["train:missing:jax"]
        and "missing is neither" in report["errors"]["train:missing:jax"]
    )
    assert [row["system"] for row in report["rows"]] == ["torch-plain"]


def test_hlo_statistics_count_each_kernels_operands_and_results():
    text = """%fused (p: f32[9]) -> f32[9] {
  %inner = f32[9]{0} copy(%p)
}
ENTRY %main (x: bf16[4,8]) -> f32[4] {
  %x = bf16[4,8]{1,0} parameter(0)
  %product = bf16[4,4]{1,0} custom-call(%x, %x), custom_call_target="__cublas$lt$matmul"
  ROOT %sums = (f32[4]{0}, /*index=1*/pred[]) fusion(%product), kind=kInput, calls=%fused
}"""
    assert list(iterate_kernels(text)) == [("%product", True, 64 + 64 + 32), ("%sums", False, 32 + 16 + 1)]


def test_generated_corpus_matches_multiwoz_update_rate():
    stats = compute_corpus_stats(generate_corpus())["test"]
    assert stats["updates"] / stats["turns"] == pytest.approx(1.14, abs=0.05)


def test_plot_shows_each_dev_evaluation(tiny_run):
    logged = [line for line in read_lines(tiny_run / "metrics.jsonl") if line["kind"] == "dev"]
    [line] = plot_dev_accuracy({"tiny": tiny_run}).axes[0].lines
    assert line.get_xydata().tolist() == [[dev["seconds"] / 60, 100 * dev["joint_goal_accuracy"]] for dev in logged]
