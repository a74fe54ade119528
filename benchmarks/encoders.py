"""Training and inference speed with the real tokenizer and weights of each encoder family. It downloads them."""

import msgspec

from benchmarks import jobs
from benchmarks.jax_system import JaxSystem
from benchmarks.workload import Workload
from graphdst_jax.config import load_config
from graphdst_jax.training.initialisation import build_initial_model

# The members of a group take turns, so that a noisy minute hits each. Larger encoders do not fit in memory together.
GROUPS = (
    ("sentence-transformers/all-MiniLM-L12-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    ("google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased"),
    ("FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"),
)
_DIALOGUE_COUNT = 1000


def measure_encoders(names: tuple[str, ...], workload: Workload, cache_directory: str) -> dict[str, dict[str, float]]:
    """Turns a second in evaluation, and in training with `multilingual`'s recipe on a few typical batches."""
    corpus, work = workload.load_corpus(), {}
    corpus = msgspec.structs.replace(corpus, splits=corpus.splits | {"train": corpus.split("train")[:_DIALOGUE_COUNT]})
    for name in names:
        config = load_config("multilingual", [f"encoder={name}", f"train.batch_size={workload.batch_size}"])
        system, model = JaxSystem(cache_directory), build_initial_model(config, corpus)
        work[name, "train"] = jobs.build_training_jobs(system, workload, config, corpus, model, workload.train_steps)[
            "train"
        ]
        work[name, "evaluate"] = jobs.build_inference_jobs(system, workload, config, corpus, model)["evaluate"]
    rates = jobs.measure_rates(work, workload.rounds)
    return {name: {job: rates[name, job] for job in ("train", "evaluate")} for name in names}
