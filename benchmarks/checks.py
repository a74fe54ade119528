"""Correctness checks on the device at hand: a whole run of the demo, and the numerics."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from benchmarks.workload import Workload
from graphdst_jax import Tracker
from graphdst_jax.config import load_config
from graphdst_jax.data import load_corpus
from graphdst_jax.evaluation.evaluate import evaluate
from graphdst_jax.evaluation.stages import Stages, compare_stages, compute_jax_stages, sample_batch
from graphdst_jax.model import Numerics
from graphdst_jax.runtime.compilation import use_compilation_cache
from graphdst_jax.runtime.devices import detect_hardware
from graphdst_jax.training.run import train
from graphdst_jax.weights.model_files import compute_weights_fingerprint

MIN_DEMO_ACCURACY = 0.95
MAX_BFLOAT16_ERROR = 0.05  # of a stage's norm
_CHECKED_BLOCKS = 2


def check_demo(cache_directory: str, overrides: list[str]) -> dict[str, Any]:
    """Train the demo twice with one seed, and evaluate the first run on test."""
    use_compilation_cache(cache_directory)
    config, corpus = load_config("demo", overrides), load_corpus("demo")
    with tempfile.TemporaryDirectory() as directory:
        runs = Path(directory, "first"), Path(directory, "second")
        seconds = [train(config, corpus, run).seconds for run in runs]
        accuracy = evaluate(Tracker.load(runs[0]).predictor, corpus, "test").metrics["joint_goal_accuracy"]
        return {
            "passed": accuracy >= MIN_DEMO_ACCURACY,
            "joint_goal_accuracy": accuracy,
            "training_seconds": seconds,
            "runs_are_identical": compute_weights_fingerprint(runs[0]) == compute_weights_fingerprint(runs[1]),
        }


def check_numerics(workload: Workload) -> dict[str, Any]:
    """Compare every stage and gradient: float32 with PyTorch on the CPU, and bfloat16 with float32."""
    config, corpus = workload.load_config("fast"), workload.load_corpus()
    encoder = msgspec.structs.replace(workload.encoder, num_hidden_layers=_CHECKED_BLOCKS)
    model = workload.build_model(config, corpus, encoder)
    batch = sample_batch(model, corpus, "test")
    exact = compute_jax_stages(model, batch, Numerics())
    variants = {
        "bfloat16": Numerics("bfloat16"),
        "bfloat16_default_attention": detect_hardware().choose_numerics("bfloat16"),
    }
    stages = {numerics: compute_jax_stages(model, batch, numerics) for numerics in set(variants.values())}
    errors = {name: _compute_relative_errors(stages[numerics], exact) for name, numerics in variants.items()}
    report: dict[str, Any] = {
        "passed": all(error < MAX_BFLOAT16_ERROR for by_stage in errors.values() for error in by_stage.values()),
        "default_attention_is_fused": variants["bfloat16_default_attention"].fused_attention,
        "relative_error_against_float32": errors,
    }
    if importlib.util.find_spec("torch"):
        from graphdst_jax.reference.model import from_model
        from graphdst_jax.reference.parity import compute_torch_stages

        report["float32_against_pytorch"] = compare_stages(exact, compute_torch_stages(from_model(model), batch))
        report["passed"] &= all(stage["passed"] for stage in report["float32_against_pytorch"])
    return report


def _compute_relative_errors(actual: Stages, expected: Stages) -> dict[str, float]:
    def flatten_stage(stages: Stages, stage: str) -> np.ndarray:
        return np.concatenate([np.ravel(array).astype(np.float32) for array in stages[stage].values()])

    return {
        stage: float(
            np.linalg.norm(flatten_stage(actual, stage) - flatten_stage(expected, stage))
            / np.linalg.norm(flatten_stage(expected, stage))
        )
        for stage in expected
    }
