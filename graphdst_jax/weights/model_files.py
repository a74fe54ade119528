"""The model directory: JSON and safetensors, so that loading one runs no code. This module needs no framework."""

import dataclasses
import hashlib
import itertools
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer

from graphdst_jax.calibration import Calibration
from graphdst_jax.config import Config
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.features.vocabulary import Vocabulary
from graphdst_jax.run_layout import MODEL, RECORD
from graphdst_jax.schema import EMPTY_VALUES, is_empty_value
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.storage import (
    compute_digest,
    create_directory_atomically,
    encode_json,
    parse_output_path,
    read_versioned,
    write_file,
)
from graphdst_jax.utils.trees import Tensors, flatten_params
from graphdst_jax.weights.bundle import Model, Provenance
from graphdst_jax.weights.hub import Repository, get_display_name, is_hub_url
from graphdst_jax.weights.torch_names import to_torch

FORMAT_VERSION = 2
Framework = Literal["jax", "torch"]

CONFIG, WEIGHTS, _TOKENIZER, _LABELS = "config.json", "model.safetensors", "tokenizer.json", "labels.json"
_CHECKSUM = "graphdst_sha256"  # in the weights' own header, so that one atomic write replaces both
_PROBED_STATES = 64


class _ConfigFile(msgspec.Struct):
    format_version: int
    framework: Framework  # whose names and layouts the weights have
    spec: ModelSpec
    calibration: Calibration | None = None
    provenance: Provenance = Provenance()


class StoredModel(NamedTuple):
    """A model directory's content, before a framework has checked the tensors' names and shapes."""

    model: Model  # without parameters
    tensors: Tensors
    framework: Framework
    directory: Path
    digest: str  # of the weights and the specification


def save_model(model: Model, directory: str | Path, framework: Framework = "jax") -> None:
    """Write `model` in `framework`'s layout. Raises UserError unless `directory` is absent or empty."""
    with create_directory_atomically(parse_output_path(directory)) as partial:
        write_model(model, partial, framework)


def write_model(model: Model, directory: Path, framework: Framework = "jax") -> None:
    """Write each file of `model` atomically, replacing that of an earlier model of the same run."""
    tensors = to_torch(model.params) if framework == "torch" else flatten_params(model.params)
    write_file(directory / WEIGHTS, safetensors.numpy.save(tensors, {_CHECKSUM: _compute_checksum(tensors)}))
    write_description(model, directory, framework)


def write_description(model: Model, directory: Path, framework: Framework = "jax") -> None:
    """Write all but the weights."""
    write_file(directory / _TOKENIZER, model.vocabulary.tokenizer.to_str().encode())
    write_file(directory / _LABELS, encode_json(model.labels))
    config = msgspec.to_builtins(
        _ConfigFile(FORMAT_VERSION, framework, model.spec, model.calibration, model.provenance)
    )
    if framework == "torch":  # with these, transformers' Auto classes load the encoder and its tokenizer
        config |= {"model_type": "bert", "pad_token_id": None} | msgspec.structs.asdict(model.spec.bert)
        write_file(directory / "tokenizer_config.json", encode_json({"tokenizer_class": "PreTrainedTokenizerFast"}))
    write_file(directory / CONFIG, encode_json(config))


def find_model_directory(model_or_run: str | Path) -> Path:
    """`model_or_run`, its `model` subdirectory, or the cached copy of a hub model. Raises UserError for no model."""
    if is_hub_url(model_or_run):
        with prefix_errors(model_or_run):
            repository = Repository(model_or_run)
            _read_config(repository.directory)  # before the weights of some other kind of model are fetched
            if missing := [name for name in (_TOKENIZER, _LABELS, WEIGHTS) if not repository.find_file(name)]:
                raise UserError(f"it has no {missing[0]}")
        return repository.directory
    path = Path(model_or_run).expanduser()
    for directory in (path, path / MODEL):
        if (directory / CONFIG).is_file():
            return directory
    if not path.exists():
        raise UserError(f"{path} does not exist; MODEL is a model directory, a run, or hf://OWNER/NAME")
    raise UserError(f"{path} is neither a model directory nor a run that has saved a model")


def get_model_name(model_or_run: str | Path) -> str:
    """A name for reports: the hub's, that of the run or the directory, or `VARIANT/seed-N` in a sweep."""
    path = Path(model_or_run).expanduser()
    if not path.exists():
        return get_display_name(model_or_run)
    run = path.resolve().parent if path.name == MODEL else path.resolve()
    return f"{run.parent.name}/{run.name}" if re.fullmatch(r"seed-\d+", run.name) else run.name


def compute_weights_fingerprint(model_or_run: str | Path) -> str:
    """The SHA-256 of a model's weights file."""
    file = find_model_directory(model_or_run) / WEIGHTS
    with prefix_errors(file, OSError), file.open("rb") as weights:
        return hashlib.file_digest(weights, "sha256").hexdigest()


def read_description(directory: Path) -> Model:
    """All but the weights. A custom layer or builder is still only a name, which must not be imported."""
    config = _read_config(directory)
    with prefix_errors(directory / _TOKENIZER, Exception):  # tokenizers raises nothing narrower
        vocabulary = Vocabulary(Tokenizer.from_file(str(directory / _TOKENIZER)))
        if vocabulary.size > config.spec.bert.vocab_size:
            raise UserError(f"it has {vocabulary.size} tokens, but the model has {config.spec.bert.vocab_size}")
    with prefix_errors(directory / _LABELS, OSError, msgspec.DecodeError):
        labels = msgspec.json.decode((directory / _LABELS).read_bytes(), type=tuple[str, ...])
    model = Model(config.spec, {}, vocabulary, labels, config.calibration, config.provenance)
    return _migrate_format_1(model, directory) if config.format_version == 1 else model


def read_stored_model(model_or_run: str | Path) -> StoredModel:
    """Read a model directory, and verify the weights' checksum if they have one."""
    directory = find_model_directory(model_or_run)
    model = read_description(directory)
    with prefix_errors(directory / WEIGHTS, OSError, safetensors.SafetensorError):
        with safetensors.safe_open(directory / WEIGHTS, "numpy") as file:
            names, expected = file.keys(), (file.metadata() or {}).get(_CHECKSUM)
            tensors = {name: file.get_tensor(name) for name in names}
        if (checksum := _compute_checksum(tensors)) != (expected or checksum):
            raise UserError("the weights do not match their checksum: the file is damaged or was edited")
    return StoredModel(
        model, tensors, _read_config(directory).framework, directory, compute_digest(checksum, model.spec)
    )


def replace_graph_options(model: Model, **changes: Any) -> Model:
    """`model`, with other `model.graph` settings."""
    replace, options = msgspec.structs.replace, model.spec.options
    return dataclasses.replace(
        model, spec=replace(model.spec, options=replace(options, graph=replace(options.graph, **changes)))
    )


def attach_builder(model: Model, builder: str | None) -> Model:
    """`model` with the graph builder that the user named. Raises UserError unless that gives the stored edges."""
    if (stored := model.spec.options.graph.custom_builder) is None:
        return model
    if builder is None:
        raise UserError(
            f"the model has a custom graph builder, {stored!r}, and loading a model never imports code by itself. "
            "Name the class with --builder, builder= (Python) or model.graph.builder (fine-tuning)"
        )
    model = replace_graph_options(model, builder=builder)
    if probe_graph_builder(model) != model.provenance.builder_probe:
        raise UserError(f"the graph builder {builder} gives other edges than {stored} gave when the model was trained")
    return model


def probe_graph_builder(model: Model) -> str:
    """A digest of the edge types, and of the edges of fixed states that are made of the model's labels."""
    rng, slots, states = np.random.RandomState(0), model.spec.schema.slots, []
    for size in itertools.islice(itertools.cycle(range(min(len(slots), 32) + 1)), _PROBED_STATES):
        values = rng.randint(len(model.labels), size=size)
        states.append(
            {slots[slot]: model.labels[value] for slot, value in zip(rng.permutation(len(slots)), values, strict=False)}
        )
    edges = model.spec.topology.list_value_edges(states)
    return compute_digest(model.spec.edge_types, [sorted(turn) for turn in edges.tolist()])


def _read_config(directory: Path) -> _ConfigFile:
    return read_versioned(directory / CONFIG, _ConfigFile, FORMAT_VERSION)


def _compute_checksum(tensors: Tensors) -> str:
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(np.ascontiguousarray(tensors[name]).reshape(-1).view(np.uint8))
    return hasher.hexdigest()


def _migrate_format_1(model: Model, directory: Path) -> Model:
    """Such a model learned `none` as a value if its corpus had it, and only its run knows its encoder."""
    empty_values = tuple(
        word for word in EMPTY_VALUES if not any(is_empty_value(label, [word]) for label in model.labels)
    )
    spec = msgspec.structs.replace(
        model.spec, schema=msgspec.structs.replace(model.spec.schema, empty_values=empty_values)
    )
    record, provenance = directory.parent / RECORD, Provenance("0.1.0")
    if directory.name == MODEL and record.is_file():
        with prefix_errors(record, msgspec.DecodeError):
            config = msgspec.json.decode(record.read_bytes(), type=_RunRecord).config
        provenance = describe_config(config, "0.1.0")
    return dataclasses.replace(model, spec=spec, provenance=provenance)


class _RunRecord(msgspec.Struct):
    config: Config


def describe_config(config: Config, version: str) -> Provenance:
    """The provenance of a model that `config` trains."""
    names = {
        key: get_display_name(value) for key in ("encoder", "init_from", "data") if (value := getattr(config, key))
    }
    if config.init_from:
        names["encoder"] = None  # type: ignore[assignment]
    settings = msgspec.json.decode(msgspec.json.encode(msgspec.structs.replace(config, **names)))
    del settings["runtime"]  # it may change when a run resumes, and does not change the result
    return Provenance(
        version, names.get("encoder"), has_own_vocabulary=not (config.encoder or config.init_from), config=settings
    )
