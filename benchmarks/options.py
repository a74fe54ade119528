"""What a training option costs or saves, with the size of `cpu`'s encoder."""

import dataclasses

from benchmarks import jobs
from benchmarks.jax_system import JaxSystem
from benchmarks.workload import Workload
from graphdst_jax.config import EncoderConfig, load_config

MINILM = EncoderConfig(384, 6, 12, 1536, 30522)
OPTIONS = {
    "cpu": [],
    "no noise or masking": ["train={masking: 0, state_noise: {drop: 0, replace: 0, surplus: 0}}"],
    "richest topology": ["model.graph={slot_nodes: all, same_name_edges: true, same_value_edges: true}"],
    # The model is handed over, so `init_from` is never opened.
    "last block only": ["init_from=random weights", "train.trained_blocks=1"],
}


def measure_training_rates(workload: Workload, cache_directory: str) -> dict[str, float]:
    """The options take turns on the same batches."""
    workload, work = dataclasses.replace(workload, encoder=MINILM), {}
    corpus = workload.load_corpus()
    for name, settings in OPTIONS.items():
        config = load_config("cpu", settings)
        model = workload.build_model(config, corpus)
        work[name] = jobs.build_training_jobs(
            JaxSystem(cache_directory), workload, config, corpus, model, workload.train_steps
        )["train"]
    return jobs.measure_rates(work, workload.rounds)
