"""Starting, resuming and finishing a run."""

import contextlib
import dataclasses
import logging
import re
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import jax
import msgspec
import numpy as np

from graphdst_jax.config import Config
from graphdst_jax.data.corpus import Corpus
from graphdst_jax.data.splitting import require_no_leak
from graphdst_jax.errors import TrainingInterruptedError, UserError, prefix_errors
from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.features.validation import validate_dialogues
from graphdst_jax.model import get_parameter_shapes
from graphdst_jax.run_layout import CHECKPOINTS, DESCRIPTION, MODEL, RECORD, RESULT
from graphdst_jax.runtime.compilation import use_compilation_cache
from graphdst_jax.training import distributed
from graphdst_jax.training.checkpoints import Checkpoints, Progress
from graphdst_jax.training.initialisation import build_initial_model, compute_word_rate_factor, restore_format_1_encoder
from graphdst_jax.training.loop import TrainingLoop
from graphdst_jax.training.metrics_log import MetricsLog
from graphdst_jax.training.run_directory import (
    RunRecord,
    adopt_stored_recipe,
    check_run,
    describe_run,
    lock_run_directory,
    read_run_record,
)
from graphdst_jax.training.splits import ensure_dev_split, record_dev_dialogues
from graphdst_jax.training.trainer import Trainer
from graphdst_jax.utils.storage import encode_json, parse_output_path, write_file
from graphdst_jax.weights.model_files import CONFIG, WEIGHTS, read_description, write_description

log = logging.getLogger(__name__)


class Result(msgspec.Struct):
    """The content of result.json."""

    steps: int
    seconds: float
    best_step: int | None
    dev_joint_goal_accuracy: float | None


def train(config: Config, corpus: Corpus, out: str | Path) -> Result:
    """Start or resume a run. A finished run is left unchanged.

    Args:
        config: Only its `runtime` keys may differ from those that the run started with.
        corpus: Without a dev split, one is held out.
        out: The run's directory.

    Raises:
        UserError: `out` holds something else or is locked, the data does not fit, or the loss is not finite.
        TrainingInterruptedError: A signal or the loss of a host stopped the run. The same call resumes it.
    """
    use_compilation_cache()
    directory = parse_output_path(out)
    with contextlib.ExitStack() as stack:
        with distributed.broadcast_user_errors():
            stored = read_run_record(directory)
            if (adopted := adopt_stored_recipe(config, stored)) != config:
                log.info("%s was started by release 0.1.0, and keeps its own recipe; see its %s", directory, RECORD)
            config = adopted
            corpus = ensure_dev_split(corpus, config, directory)
            record = describe_run(config, corpus)
            check_run(directory, record)
            result = _read_result(directory)
            if not (is_complete := result is not None and (directory / MODEL / WEIGHTS).exists()):
                # Before the directory is locked, so that an invalid corpus or encoder creates no files.
                trainer, record = _create_trainer(config, corpus, directory, stored or record)
        if result and is_complete:
            log.info("%s is finished already", directory)
            return result
        with distributed.broadcast_user_errors():  # only now, when every host has read the directory
            if distributed.is_leader():
                stack.enter_context(lock_run_directory(directory, record))
                write_description(trainer.model, directory / DESCRIPTION)

        stack.enter_context(_translate_device_errors(trainer))
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(directory / CHECKPOINTS)))
        state, progress = checkpoints.restore_state(
            trainer.get_state_shapes(), result.best_step if result else None
        ) or (
            trainer.create_initial_state(),
            Progress(),
        )
        if not result:
            _log_run_summary(trainer, progress)
        metrics = (
            stack.enter_context(contextlib.closing(MetricsLog(directory, progress.step)))
            if distributed.is_leader() and not result
            else None
        )
        loop = TrainingLoop(
            config=config,
            corpus=corpus,
            trainer=trainer,
            directory=directory,
            checkpoints=checkpoints,
            metrics=metrics,
            state=state,
            progress=progress,
        )
        if result:
            log.info("%s is finished; rebuilding its model from the checkpoint at step %d", directory, progress.step)
            loop.evaluate_dev(save_always=True)
            return result
        loop.compile_programs()
        signals = stack.enter_context(_catch_signals())
        completed = loop.run_steps(lambda: bool(signals))
        checkpoints.wait_for_save()
        if not completed:
            status = 128 + (signals[0] if signals else signal.SIGTERM)
            raise TrainingInterruptedError(
                f"stopped and saved at step {progress.step}; run the same command to resume", status
            )
        result = Result(progress.step, round(progress.elapsed_seconds, 1), progress.best_step, progress.best_accuracy)
        if distributed.is_leader():
            write_file(directory / RESULT, encode_json(result))
    return result


def _read_result(directory: Path) -> Result | None:
    if not (file := directory / RESULT).exists():
        return None
    with prefix_errors(f"{file} is damaged; delete it, and the same command writes it again", msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=Result)


def _create_trainer(config: Config, corpus: Corpus, directory: Path, record: RunRecord) -> tuple[Trainer, RunRecord]:
    """The trainer, and `record` completed. A run with a checkpoint no longer needs its encoder or its parent."""
    replace = msgspec.structs.replace
    has_checkpoint = any(entry.name.isdecimal() for entry in directory.glob(f"{CHECKPOINTS}/*"))
    described = [path for path in (directory / DESCRIPTION, directory / MODEL) if (path / CONFIG).is_file()]
    if has_checkpoint and described:
        model = read_description(described[0])
        model = dataclasses.replace(model, spec=replace(model.spec, options=config.model))  # only the user names code
        zeros = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), get_parameter_shapes(model.spec))
        model = dataclasses.replace(model, params=zeros)
    elif (directory / RESULT).exists() and not has_checkpoint:
        raise UserError(f"{directory} is finished, but has neither its model nor a checkpoint; train into a new --out")
    elif (directory / RECORD).exists():
        encoder = None if config.init_from else config.encoder
        if encoder and record.encoder_revision:
            encoder = f"{encoder.partition('@')[0]}@{record.encoder_revision}"
        model = build_initial_model(replace(config, encoder=encoder), corpus)
        model = restore_format_1_encoder(model, encoder) if record.format_version == 1 else model
    else:
        require_no_leak(corpus)
        model = build_initial_model(config, corpus)
        for split in ("train", "dev"):
            with prefix_errors(f"the {split} split"):
                validate_dialogues(corpus.split(split), Featuriser(model.spec, model.vocabulary))
        factor = compute_word_rate_factor(config, model)
        record = replace(record, encoder_revision=model.provenance.encoder_revision, word_rate_factor=factor)
    model = record_dev_dialogues(model, corpus)
    words = replace(config.optimiser.words, rate=config.optimiser.words.rate * record.word_rate_factor)
    if record.word_rate_factor != 1:
        log.info("the embeddings in init_from are not scaled, so their rate is %g", words.rate)
    return Trainer(replace(config, optimiser=replace(config.optimiser, words=words)), corpus, model), record


def _log_run_summary(trainer: Trainer, progress: Progress) -> None:
    spec = trainer.model.spec
    log.info(
        "%s %d steps: %d slots, %s layout, %.1fM parameters, %s on %d x %s",
        f"resuming at step {progress.step} of" if progress.step else "training for",
        trainer.batches.total_steps,
        len(spec.schema.slots),
        spec.options.layout,
        sum(leaf.size for leaf in jax.tree.leaves(trainer.model.params)) / 1e6,
        trainer.numerics.dtype,
        jax.device_count(),
        jax.devices()[0].device_kind,
    )
    if trainer.truncated_turn_count:
        message = "%d training turns exceed model.max_length=%d, and are read with their history truncated"
        log.info(message, trainer.truncated_turn_count, spec.options.max_length)


@contextlib.contextmanager
def _catch_signals() -> Iterator[list[int]]:
    """Record SIGTERM and SIGINT in the yielded list. A second SIGINT raises KeyboardInterrupt."""
    received: list[int] = []

    def record_signal(number: int, _frame: object) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, record_signal) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _translate_device_errors(trainer: Trainer) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if isinstance(error, UserError):
            raise
        if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|out of memory", str(error), re.IGNORECASE):
            smaller = max(1, trainer.batches.capacities[0].turns // 2)
            raise UserError(
                f"out of memory. Run the same command with --set runtime.micro_batch_size={smaller}, "
                "or --set runtime.remat=true, or both: the run resumes, with the same batches"
            ) from error
        if jax.process_count() > 1:
            cause = str(error).partition("\n")[0][:300]
            raise TrainingInterruptedError(
                f"lost contact with another host ({cause}); start all hosts again to resume", 1
            ) from error
        raise
