"""A run's directory: who may write to it, and what it was started with."""

import contextlib
import json
import platform
import shlex
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import jax
import msgspec

from graphdst_jax.config import Config, load_config, unflatten_config
from graphdst_jax.data.corpus import Corpus
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.model.layer_interface import lower_graph_layer
from graphdst_jax.run_layout import DESCRIPTION, RECORD
from graphdst_jax.utils.flattening import flatten_record
from graphdst_jax.utils.storage import (
    PARTIAL_SUFFIX,
    compute_digest,
    encode_json,
    read_versioned,
    remove_path,
    write_file,
)
from graphdst_jax.weights.model_files import CONFIG, attach_builder, compute_weights_fingerprint, read_description

FORMAT_VERSION = 2
LOCK = ".lock"

# The keys that `cpu` or `fast` sets differently than in release 0.1.0.
_CHANGED_RECIPE_KEYS = (
    "train.batch_size",
    "train.epochs",
    "train.length_buckets",
    "train.masking",
    "train.min_steps",
    "train.plain_epochs",
    "train.state_noise.drop",
    "train.state_noise.replace",
    "train.state_noise.surplus",
    "train.word_dropout",
    "optimiser.encoder.rate",
    "optimiser.layer_decay",
)
_LIBRARIES = ("graphdst-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "numpy")


class RunRecord(msgspec.Struct):
    """The content of run.json."""

    format_version: int
    config: Config
    data: dict[str, str]  # fingerprints of the schema and of the splits that training reads
    versions: dict[str, str]
    hardware: dict[str, Any]
    custom_layer_digest: str | None = msgspec.field(default=None, name="own_layer")  # of its lowered program
    parent: str | None = None  # and of the weights in `init_from`
    encoder_revision: str | None = None
    word_rate_factor: float = 1.0  # see `compute_word_rate_factor`


def describe_run(config: Config, corpus: Corpus) -> RunRecord:
    """The record of a run that starts now."""
    data = {"schema": corpus.get_training_schema().compute_fingerprint()} | {
        split: compute_split_fingerprint(corpus, split) for split in ("train", "dev")
    }
    installed = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    hardware = {
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "hosts": jax.process_count(),
        "system": platform.platform(),
    }
    versions, graph = {"python": platform.python_version()} | installed, config.model.graph
    layer = compute_digest(lower_graph_layer(graph)) if graph.custom_layer else None
    parent = None
    with contextlib.suppress(UserError):  # a finished run no longer needs its parent
        parent = compute_weights_fingerprint(config.init_from) if config.init_from else None
    return RunRecord(FORMAT_VERSION, config, data, versions, hardware, layer, parent)


def compute_split_fingerprint(corpus: Corpus, split: str) -> str:
    """Of the meaning, so that a corpus may be moved, converted or saved with its keys in another order."""
    return compute_digest([
        compute_digest(dialogue.id, [(t.system, t.user, t.domain, sorted(t.labels.items())) for t in dialogue.turns])
        for dialogue in corpus.split(split)
    ])  # fmt: skip


def read_run_record(directory: Path) -> RunRecord | None:
    """The record of the run in `directory`, if there is one."""
    return read_versioned(directory / RECORD, RunRecord, FORMAT_VERSION) if (directory / RECORD).is_file() else None


def adopt_stored_recipe(config: Config, stored: RunRecord | None) -> Config:
    """`config`, with the stored values of a format-1 run where they differ only because the shipped recipes changed."""
    if stored is None or stored.format_version > 1:
        return config
    before, now = flatten_record(stored.config), flatten_record(config)
    shipped = [flatten_record(load_config(name)) for name in ("cpu", "fast")]
    # Format 1 had no masking, so a config with it derives from today's `cpu` or `fast`.
    keys = _CHANGED_RECIPE_KEYS if config.train.masking else ()
    adopted = {key: before[key] for key in keys if any(now[key] == recipe[key] for recipe in shipped)}
    if config.init_from:  # format 1 recorded these two, although a parent made them void
        adopted |= {key: before[key] for key in ("encoder", "train.embedding_scale")}
    return unflatten_config(now | adopted)


def check_run(directory: Path, record: RunRecord) -> None:
    """Raise UserError unless `directory` is absent, empty, or holds the run that `record` describes."""
    if started := read_run_record(directory):
        before, now = flatten_record(started.config), flatten_record(adopt_stored_recipe(record.config, started))
        fixed = [key for key in now | before if key != "data" and not key.startswith("runtime.")]
        changed = [key for key in fixed if before.get(key) != now.get(key)]
        differences = [f"{key} was {before.get(key)} and is now {now.get(key)}" for key in changed]
        if parts := [part for part in record.data if started.data.get(part) != record.data[part]]:
            differences.append(f"the corpus differs in its {' and '.join(parts)} data")
        compiles_alike = (started.versions, started.hardware["device"]) == (record.versions, record.hardware["device"])
        if compiles_alike and started.custom_layer_digest != record.custom_layer_digest:
            differences.append("the graph layer's code differs")
        if record.config.model.graph.custom_builder and not differences and (directory / DESCRIPTION / CONFIG).exists():
            with prefix_errors(f"{directory} holds another run, so choose a new --out"):
                attach_builder(read_description(directory / DESCRIPTION), record.config.model.graph.builder)
        if started.parent and record.parent and started.parent != record.parent and "init_from" not in changed:
            differences.append(f"the model in {record.config.init_from} has changed")
        if differences:
            needed = dict.fromkeys([*changed, *(["train.min_steps"] if "train.epochs" in changed else [])])
            restoring = shlex.join(f"{key}={json.dumps(before.get(key))}" for key in needed)
            way_back = f", or resume that run by adding --set {restoring}" if len(changed) == len(differences) else ""
            raise UserError(f"{directory} holds another run: {'; '.join(differences)}. Choose a new --out{way_back}")
    elif directory.exists() and (
        not directory.is_dir() or any(not _is_temporary_file(entry) for entry in directory.iterdir())
    ):
        raise UserError(f"{directory} already holds something that is not a run; choose a new or empty directory")


def _is_temporary_file(entry: Path) -> bool:
    return entry.name == LOCK or (entry.name.startswith(".") and entry.name.endswith(PARTIAL_SUFFIX))


@contextlib.contextmanager
def lock_run_directory(directory: Path, record: RunRecord) -> Iterator[None]:
    """Lock `directory`, delete its temporary files and write run.json. The lock ends with the process."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"another process is training in {directory}") from None
    with lock:
        check_run(directory, record)
        for partial in list(directory.glob(f"**/.*{PARTIAL_SUFFIX}")):
            remove_path(partial)
        if not (directory / RECORD).exists():
            write_file(directory / RECORD, encode_json(record))
        yield
