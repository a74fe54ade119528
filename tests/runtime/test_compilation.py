"""Which programs are compiled, and when."""

import itertools
from unittest import mock

import jax
import pytest

from benchmarks.workload import Workload, generate_corpus
from graphdst_jax import Conversation, Tracker
from graphdst_jax.config import EncoderConfig, load_config
from graphdst_jax.inference.batch_planning import BatchPlanner
from graphdst_jax.inference.jax_engine import JaxEngine
from graphdst_jax.training.run import train
from graphdst_jax.training.trainer import Trainer
from tests.helpers import (
    CORPUS,
    TINY_SETTINGS,
    build_accelerator_hardware,
    build_random_model,
    load_small_config,
    record_compilations,
)


def test_run_compiles_nothing_after_its_first_step(tmp_path, monkeypatch):
    config = load_small_config(*TINY_SETTINGS, "train={min_steps: 12, value_swap: 1, state_corruption: 0.9}")
    step, counts = Trainer.run_step, []
    jax.clear_caches()
    with record_compilations() as names:
        monkeypatch.setattr(Trainer, "run_step", lambda *arguments: counts.append(len(names)) or step(*arguments))
        train(config, CORPUS, tmp_path)
    assert len(counts) == 12 and "jit(predict_packed)" in names
    assert names[counts[0] :] == []


def test_tracker_compiles_nothing_after_warm_up():
    model = build_random_model("scratch_encoder.num_hidden_layers=1", "model.max_length=192")
    model.params["operation_head"]["bias"][model.spec.operations.index("update")] = 50
    full = Conversation({domain: {} for domain in model.spec.schema.domains})
    for slot in model.spec.schema.slots:
        full = full.corrected(*slot, "north " * 8)
    tracker = Tracker(model)
    with record_compilations() as names:
        tracker.warm_up()
        compiled_count = len(names)
        for conversation, word_count, batch_size in itertools.product([None, full], [0, 90, 170], [1, 3, 9]):
            steps = tracker.step_many([(conversation, "", "hotel " * word_count)] * batch_size)
            assert len(steps) == batch_size and steps[0].state == steps[-1].state
    assert compiled_count == len(names) > 0


def test_fast_run_has_at_most_eight_encoder_programs_on_an_accelerator():
    config, corpus, hardware = (
        load_config("fast", ["train.plain_epochs=0"]),
        generate_corpus(),
        build_accelerator_hardware(),
    )
    model = Workload(None).build_model(config, corpus, EncoderConfig(vocab_size=30522))
    training = Trainer(config, corpus, model, hardware).batches.capacities
    assert len(training) == config.train.length_buckets + 1
    assert len(training) + len(BatchPlanner(model.spec, hardware, minimal=True).capacities) <= 8


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_training_and_inference_lower_for_accelerators(platform):
    config, model = load_small_config("train.teacher_forcing=0.5", "runtime.precision=auto"), build_random_model()
    hardware = build_accelerator_hardware(has_bfloat16=True, has_cudnn_attention=platform == "cuda")
    trainer = Trainer(config, CORPUS, model, hardware)
    engine = JaxEngine(model.spec, None, trainer.numerics, hardware)
    with mock.patch("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", return_value=92300):
        programs = (
            trainer.trace_step(trainer.batches.capacities[0]),
            engine.program.trace_prediction(engine.planner.capacities[0]),
        )
        texts = [program.lower(lowering_platforms=(platform,)).as_text() for program in programs]
    for text in texts:
        assert "bf16" in text and ("__cudnn$fmha" in text) == (platform == "cuda")
