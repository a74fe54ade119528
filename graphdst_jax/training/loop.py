"""The training loop: steps, logs, evaluations and checkpoints."""

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from tqdm import tqdm

from graphdst_jax.calibration import fit_calibration
from graphdst_jax.config import Config
from graphdst_jax.data.corpus import Corpus
from graphdst_jax.errors import UserError
from graphdst_jax.evaluation.evaluate import score_predictions
from graphdst_jax.evaluation.metrics import Evaluation, collect_change_outcomes
from graphdst_jax.evaluation.output_directory import write_scores
from graphdst_jax.features.batching import round_up
from graphdst_jax.inference.jax_engine import JaxEngine
from graphdst_jax.inference.predictor import Predictor
from graphdst_jax.inference.rollout import roll_out
from graphdst_jax.model.losses import Losses
from graphdst_jax.run_layout import BEST_DEV, MODEL
from graphdst_jax.runtime.compilation import run_in_parallel
from graphdst_jax.state import TrackedTurn
from graphdst_jax.training import distributed
from graphdst_jax.training.checkpoints import Checkpoints, Progress, compute_checksum
from graphdst_jax.training.metrics_log import MetricsLog
from graphdst_jax.training.step import TrainState
from graphdst_jax.training.trainer import Trainer
from graphdst_jax.weights.bundle import Model
from graphdst_jax.weights.model_files import save_model, write_model

log = logging.getLogger(__name__)

_MIN_STEPS_BETWEEN_SAVES = 200  # an epoch of a small corpus can be a single step


@dataclasses.dataclass(kw_only=True)
class TrainingLoop:
    """Schedules the steps, logs, dev evaluations and checkpoints of a run."""

    config: Config
    corpus: Corpus
    trainer: Trainer
    directory: Path
    checkpoints: Checkpoints
    metrics: MetricsLog | None  # the leader's alone
    state: TrainState
    progress: Progress

    def __post_init__(self) -> None:
        self._started = time.monotonic() - self.progress.elapsed_seconds
        self._window = self.progress.step, time.monotonic()  # what the next logged speed is measured from
        self._losses: list[Any] = [Losses(*losses) for losses in self.progress.unlogged_losses]  # type: ignore[arg-type]
        model, hardware = self.trainer.model, self.trainer.hardware.select_local_devices()
        self._engine = JaxEngine(model.spec, None, self.trainer.numerics, hardware, minimal=True)
        self._predictor = Predictor(dataclasses.replace(model, calibration=None), self._engine)

    def compile_programs(self) -> None:
        """Compile, in parallel, every program that the run can need."""
        started = time.monotonic()
        checks = [lambda: _is_state_finite(self.state), lambda: compute_checksum(self.state, self.progress)]
        run_in_parallel(
            itertools.chain(checks, self.trainer.iterate_compile_tasks(), self._engine.iterate_compile_tasks())
        )
        log.info("compiled in %.0f s", time.monotonic() - started)
        self._window = self.progress.step, time.monotonic()

    def run_steps(self, stop_requested: Callable[[], bool]) -> bool:
        """Train to the last step and return True, or save and return False once a stop is requested."""
        progress, batches, runtime = self.progress, self.trainer.batches, self.config.runtime
        total, evaluations = batches.total_steps, self.config.train.evaluations
        evaluation_steps = {math.ceil(total * (index + 1) / evaluations) for index in range(evaluations)}
        saved_at = time.monotonic()
        steps_between_saves = round_up(_MIN_STEPS_BETWEEN_SAVES, batches.steps_per_epoch)
        size = self.config.train.batch_size
        disable_progress = None if distributed.is_leader() else True
        with tqdm(
            total=total * size, initial=progress.step * size, unit="turn", desc="training", disable=disable_progress
        ) as bar:
            for batch in self.trainer.iterate_device_batches(range(progress.step, total)):
                self.state, losses = self.trainer.run_step(self.state, batch)
                self._losses.append(losses)
                jax.block_until_ready(self._losses[-self.trainer.steps_in_flight :][0])
                progress.step += 1
                bar.update(size)

                evaluates = progress.step in evaluation_steps
                logs = evaluates or progress.step % runtime.log_every == 0
                if logs:
                    self._log_losses(bar)
                if evaluates:
                    self.evaluate_dev()
                stop = overdue = False
                if logs or jax.process_count() == 1:  # the all-gather blocks dispatch
                    local_flags = stop_requested(), time.monotonic() - saved_at >= 60 * runtime.checkpoint_minutes
                    stop, overdue = map(
                        any, zip(*distributed.all_gather_values(local_flags, tuple[bool, bool]), strict=True)
                    )
                if evaluates or stop or overdue or progress.step % steps_between_saves == 0:
                    self._save_checkpoint()
                    saved_at = time.monotonic()
                if stop and progress.step < total:
                    return False
        return True

    def _log_losses(self, bar: tqdm) -> None:
        losses = Losses(*np.mean(jax.device_get(self._losses), axis=0, dtype=float))
        loss, step, now = float(losses.compute_total_loss(self.config.train.loss)), self.progress.step, time.monotonic()
        self._check_finite(math.isfinite(loss))
        first_step, since = self._window
        speed = sum(len(self.trainer.batches.get_rows(index)) for index in range(first_step, step)) / (now - since)
        parts = {f"{name}_loss": float(value) for name, value in losses._asdict().items()}
        if not self.config.train.masking:
            del parts["masked_language_loss"]
        self._write_metrics("train", {"loss": loss} | parts | {"turns_per_second": round(speed, 2)})
        self._losses, self._window = [], (step, now)
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        if bar.disable:
            total = self.trainer.batches.total_steps
            left = tqdm.format_interval((total - step) * (now - since) / (step - first_step))
            log.info("step %d/%d, loss %.3f, %.1f turns/s, %s left", step, total, loss, speed, left)

    def evaluate_dev(self, save_always: bool = False) -> None:
        """Score the current weights on dev, and save them as the run's model if they are the best so far."""
        self._check_finite(_is_state_finite(self.state))
        model = self.trainer.extract_model(self.state)
        self._engine.set_params(model.params)
        dialogues, count = self.corpus.split("dev"), jax.process_count()
        local_turns = roll_out(
            self._predictor, dialogues[jax.process_index() :: count], progress=distributed.is_leader(), validate=False
        )
        self._engine.set_params(None)
        turns_by_host = distributed.all_gather_values(local_turns, list[list[TrackedTurn]])
        tracked = [turns_by_host[index % count][index // count] for index in range(len(dialogues))]
        evaluation = score_predictions(self._predictor, self.corpus, "dev", tracked)
        self._write_metrics("dev", evaluation.metrics)
        score = evaluation.metrics["joint_goal_accuracy"]
        log.info("step %d, dev joint goal accuracy %.2f%%", self.progress.step, 100 * score)
        if save_always or score >= (self.progress.best_accuracy or 0):
            self.progress.best_step, self.progress.best_accuracy = self.progress.step, score
            if distributed.is_leader():
                self._save_best_model(model, evaluation)
        self._window = self.progress.step, time.monotonic()

    def _save_best_model(self, model: Model, evaluation: Evaluation) -> None:
        outcomes = collect_change_outcomes(evaluation.dialogues, evaluation.tracked, self.corpus.schema)
        score = evaluation.metrics["joint_goal_accuracy"]
        provenance = msgspec.structs.replace(model.provenance, step=self.progress.step, dev_joint_goal_accuracy=score)
        model = dataclasses.replace(model, calibration=fit_calibration(*outcomes), provenance=provenance)
        (write_model if (self.directory / MODEL).exists() else save_model)(model, self.directory / MODEL)
        write_scores(self.directory / BEST_DEV, evaluation, self.corpus.schema)

    def _save_checkpoint(self) -> None:
        self._check_finite(_is_state_finite(self.state))
        self.progress.elapsed_seconds = time.monotonic() - self._started
        self.progress.unlogged_losses = [[float(loss) for loss in losses] for losses in self._losses]
        self.checkpoints.save_state(self.state, self.progress)

    def _write_metrics(self, kind: str, values: dict[str, Any]) -> None:
        if self.metrics:
            epoch = round(self.progress.step / self.trainer.batches.steps_per_epoch, 4)
            seconds = round(time.monotonic() - self._started, 2)
            self.metrics.write_record(kind, self.progress.step, {"epoch": epoch, "seconds": seconds} | values)

    def _check_finite(self, finite: bool | jax.Array) -> None:
        if not finite:
            raise UserError(
                f"the loss or the weights are NaN or infinite by step {self.progress.step}, so training has stopped. "
                "Earlier checkpoints and the best model are kept; try lower optimiser rates in a new run"
            )


@jax.jit
def _is_state_finite(tree: TrainState) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
