"""The three jobs. Each does one round of work, and knows the tokens in it."""

import time
from collections.abc import Callable, Iterable
from statistics import median
from typing import NamedTuple, Protocol

import numpy as np

from benchmarks.workload import ForcedPredictor, Workload
from graphdst_jax.config import Config, EncoderConfig
from graphdst_jax.data.corpus import Corpus, iterate_gold_transitions
from graphdst_jax.data.normalise import normalise_text
from graphdst_jax.features.examples import build_examples
from graphdst_jax.history import format_turn, select_context
from graphdst_jax.inference.engine import Engine
from graphdst_jax.inference.predictor import TurnRequest
from graphdst_jax.inference.rollout import roll_out
from graphdst_jax.runtime.devices import Hardware
from graphdst_jax.state import apply_changes
from graphdst_jax.training.trainer import Trainer
from graphdst_jax.weights.bundle import Model


class StepRunner(Protocol):
    def iterate_device_batches(self, steps: list[int]) -> Iterable[object]: ...
    def run_step(self, batch: object) -> None: ...
    def wait_for_device(self) -> None: ...


class System(Protocol):
    hardware: Hardware

    def compile_ahead(self) -> None: ...
    def create_step_runner(self, trainer: Trainer, config: Config) -> StepRunner: ...
    def create_engine(self, model: Model) -> Engine: ...
    def get_peak_device_bytes(self) -> int | None: ...


class Job(NamedTuple):
    run: Callable[[], float | None]  # returns the seconds spent waiting for input, where that is measured
    lengths: np.ndarray  # the tokens in each of a round's turns
    passes: int  # 1 for inference, 3 with the backward pass

    def time_round(self) -> tuple[float, float | None]:
        """The seconds that a round takes, and those of them spent waiting for input."""
        start = time.perf_counter()
        wait_seconds = self.run()
        return time.perf_counter() - start, wait_seconds

    def count_flops(self, size: EncoderConfig) -> float:
        """Of the encoder's products on real tokens: padding and the decoder count as overhead."""
        width, tokens = size.hidden_size, self.lengths.astype(float)
        per_token = 8 * width**2 + 4 * width * size.intermediate_size + 4 * width * tokens
        return float(self.passes * size.num_hidden_layers * (tokens * per_token).sum())


def build_training_jobs(
    system: System, workload: Workload, config: Config, corpus: Corpus, model: Model, step_count: int | None = None
) -> dict[str, Job]:
    trainer = Trainer(config, corpus, model, system.hardware)
    batches, runner = trainer.batches, system.create_step_runner(trainer, config)
    # Steps from across the range of lengths, so that a few stand for an epoch.
    by_length = sorted(range(min(500, batches.total_steps)), key=lambda step: batches.get_lengths(step).sum())
    count = step_count or workload.train_steps * (config.train.length_buckets if config.train.batch_by_length else 1)
    steps = [by_length[int((index + 0.5) / count * len(by_length))] for index in range(count)]

    def run_training() -> float:
        wait_seconds, request_time = 0.0, time.perf_counter()
        for batch in runner.iterate_device_batches(steps):
            wait_seconds += time.perf_counter() - request_time
            runner.run_step(batch)
            request_time = time.perf_counter()
        runner.wait_for_device()
        return wait_seconds

    return {"train": Job(run_training, np.concatenate([batches.get_lengths(step) for step in steps]), 3)}


def build_inference_jobs(
    system: System, workload: Workload, config: Config, corpus: Corpus, model: Model
) -> dict[str, Job]:
    predictor, schema = ForcedPredictor(model, system.create_engine(model)), model.spec.schema
    test = corpus.split("test")
    dialogues = test[:: max(1, len(test) // workload.dialogues)][: workload.dialogues]
    lengths = build_examples(dialogues, predictor.featuriser).turns.lengths
    turns = [
        (dialogue.turns[max(0, number - 1) : number + 1], state, changes)
        for dialogue in dialogues
        for number, (state, changes) in enumerate(iterate_gold_transitions(dialogue, schema))
    ]
    chosen = lengths.argsort()[
        ((np.arange(workload.latency_turns) + 0.5) / workload.latency_turns * len(turns)).astype(int)
    ]

    def run_evaluation() -> None:
        roll_out(predictor, dialogues, ("operation", "value"))

    def run_single_turns() -> None:
        for recent_turns, state, gold in (turns[index] for index in chosen):
            for text in (text for turn in recent_turns for text in (turn.system, turn.user)):
                normalise_text(text, schema.normaliser)  # timed but unused: the corpus's text has been through it once
            context = select_context(
                [format_turn(turn.system, turn.user) for turn in recent_turns], len(recent_turns) - 1, ""
            )
            previous, current = map(predictor.vocabulary.tokenise_text, context)
            [prediction] = predictor.submit_requests([TurnRequest(previous, current, state, gold)])()
            apply_changes(state, prediction.changes)

    return {"evaluate": Job(run_evaluation, lengths, 1), "latency": Job(run_single_turns, lengths[chosen], 1)}


def measure_rates[K](work: dict[K, Job], round_count: int) -> dict[K, float]:
    """Each job's median turns a second. The jobs take turns, after a first round that compiles."""
    _compiling, *rounds = [
        {name: len(job.lengths) / job.time_round()[0] for name, job in work.items()} for _ in range(1 + round_count)
    ]
    return {name: median(rates[name] for rates in rounds) for name in work}
