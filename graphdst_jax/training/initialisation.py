"""The model that a run starts from: from scratch, from a pretrained encoder, or from a trained model."""

import dataclasses
import logging
from collections.abc import Sequence

import jax
import msgspec
import numpy as np

from graphdst_jax import __version__
from graphdst_jax.config import Config, EncoderConfig
from graphdst_jax.data.corpus import Corpus
from graphdst_jax.errors import UserError
from graphdst_jax.features.examples import Examples, collect_target_values, compute_max_value_length
from graphdst_jax.features.vocabulary import Vocabulary
from graphdst_jax.history import format_turn
from graphdst_jax.model import get_parameter_shapes, init
from graphdst_jax.model.layer_interface import import_graph_layer, probe_graph_layer
from graphdst_jax.model.parameters import (
    INITIAL_STANDARD_DEVIATION,
    SLOT_EMBEDDING,
    WORD_EMBEDDING,
    draw_parameter,
    get_word_embedding,
    is_custom_layer,
    is_input_embedding,
)
from graphdst_jax.schema import DONTCARE
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.trees import Tensors, flatten_params, unflatten_params
from graphdst_jax.weights.bundle import Model, Provenance
from graphdst_jax.weights.folder import load_model, load_model_without_graph
from graphdst_jax.weights.hub import Repository, get_display_name
from graphdst_jax.weights.model_files import describe_config, probe_graph_builder
from graphdst_jax.weights.pretrained import load_pretrained
from graphdst_jax.weights.pretrained_tokenizer import convert_tokenizer
from graphdst_jax.weights.transfer import transfer_params

log = logging.getLogger(__name__)

MAX_GENERATED_VOCABULARY = 40_000
_MAX_UNSCALED_MAGNITUDE = 0.1  # BERT's and MiniLM's word embeddings have a root mean square of about 0.05


def build_initial_model(config: Config, corpus: Corpus) -> Model:
    """The model at step 0: from `config.init_from`, else `config.encoder`, else from scratch."""
    graph = config.model.graph
    if graph.custom_layer:
        import_graph_layer(graph.custom_layer)
    elif graph.enabled and graph.layer_args and not graph.layer:
        raise UserError("model.graph.layer_args needs a model.graph.layer, since Eq. 8 takes no argument")
    provenance = describe_config(config, __version__)
    model = (_start_from_parent if config.init_from else _start_from_encoder)(config, corpus, provenance)
    layer_probe = probe_graph_layer(model.spec) if graph.custom_layer else None
    builder_probe = probe_graph_builder(model) if graph.custom_builder else None
    provenance = msgspec.structs.replace(model.provenance, layer_probe=layer_probe, builder_probe=builder_probe)
    return dataclasses.replace(model, provenance=provenance)


def restore_format_1_encoder(model: Model, encoder: str | None) -> Model:
    """Format 1 trained every word embedding, and read every tokenizer through transformers' BertTokenizer."""
    vocabulary = Vocabulary(convert_tokenizer(Repository(encoder), "BertTokenizer")) if encoder else model.vocabulary
    return dataclasses.replace(model, spec=msgspec.structs.replace(model.spec, output_ids=None), vocabulary=vocabulary)


def compute_word_rate_factor(config: Config, model: Model) -> float:
    """The `words` rate suits `train.embedding_scale`, so it is divided by that if a parent's table was never scaled."""
    is_unscaled = np.square(get_word_embedding(model.params)).mean() ** 0.5 < _MAX_UNSCALED_MAGNITUDE
    return 1 / config.train.embedding_scale if config.init_from and is_unscaled else 1.0


def _start_from_parent(config: Config, corpus: Corpus, provenance: Provenance) -> Model:
    path, graph = str(config.init_from), config.model.graph
    keeps_graph = graph.enabled and not config.train.reset_graph
    parent = load_model(path, graph.layer, graph.builder) if keeps_graph else load_model_without_graph(path)
    origin = parent.provenance
    names = origin.encoder, f"{origin.encoder}@{origin.encoder_revision}"
    if config.encoder and get_display_name(config.encoder) not in names:
        raise UserError(
            f"encoder is {config.encoder}, but the model in init_from supplies the encoder, and that is "
            f"{origin.encoder or 'not a recorded pretrained one'}; remove one of the two settings"
        )
    spec, labels = _build_spec(config, corpus, parent.spec.bert, parent.vocabulary)
    tensors = initialise_params(spec, config.seed, parent.vocabulary, flatten_params({"bert": parent.params["bert"]}))
    inherited = {key: getattr(origin, key) for key in ("encoder", "encoder_revision", "has_own_vocabulary")}
    provenance = msgspec.structs.replace(provenance, **inherited)
    return Model(
        spec, unflatten_params(transfer_params(tensors, spec, parent)), parent.vocabulary, labels, None, provenance
    )


def _start_from_encoder(config: Config, corpus: Corpus, provenance: Provenance) -> Model:
    if config.encoder:
        size, bert, vocabulary, revision = load_pretrained(config.encoder)
        name = config.encoder.partition("@")[0] if revision else provenance.encoder
        provenance = msgspec.structs.replace(provenance, encoder=name, encoder_revision=revision)
        if "pooler" not in bert:
            log.info("%s has no pooler, so that layer starts from random weights", config.encoder)
        pretrained = flatten_params({"bert": bert})
        pretrained[WORD_EMBEDDING] = _initialise_marker_rows(pretrained[WORD_EMBEDDING], vocabulary, config.seed)
    else:
        texts = [format_turn(turn.system, turn.user) for dialogue in corpus.split("train") for turn in dialogue.turns]
        names = [f"{slot.domain} {slot.name} - {DONTCARE}" for slot in corpus.get_training_schema().slots]
        values = collect_target_values(corpus.split("train"))
        vocabulary = Vocabulary.from_texts([*texts, *names, *values], config.scratch_encoder.vocab_size)
        size, pretrained = config.scratch_encoder, {}
    size = msgspec.structs.replace(size, vocab_size=len(pretrained[WORD_EMBEDDING]) if pretrained else vocabulary.size)
    spec, labels = _build_spec(config, corpus, size, vocabulary)
    tensors = _scale_embeddings(
        initialise_params(spec, config.seed, vocabulary, pretrained), config.train.embedding_scale
    )
    return Model(spec, unflatten_params(tensors), vocabulary, labels, None, provenance)


def select_output_ids(size: EncoderConfig, labels: Sequence[str], vocabulary: Vocabulary) -> tuple[int, ...] | None:
    """With a large vocabulary the decoder generates only the training values' tokens, and copies any other."""
    if size.vocab_size <= MAX_GENERATED_VOCABULARY:
        return None
    ids = {index for label in labels for index in vocabulary.tokenise_value(label).ids}
    return tuple(sorted(ids | {vocabulary.null, vocabulary.eos}))


def apply_operation_priors(model: Model, examples: Examples) -> Model:
    """Start the classifier at each operation's frequency, to skip learning that most slots carry over."""
    counts = np.bincount(examples.operations.ravel(), minlength=len(model.spec.operations)) + 1
    head = model.params["operation_head"] | {"bias": np.log(counts / counts.sum()).astype(np.float32)}
    return dataclasses.replace(model, params=model.params | {"operation_head": head})


def _build_spec(
    config: Config, corpus: Corpus, size: EncoderConfig, vocabulary: Vocabulary
) -> tuple[ModelSpec, tuple[str, ...]]:
    options, schema, dialogues = config.model, corpus.get_training_schema(), corpus.split("train")
    if not schema.slots:
        raise UserError("no training turn has a filled slot, so there is nothing to learn")
    if options.max_length > size.max_position_embeddings:
        raise UserError(
            f"model.max_length is {options.max_length}, but the encoder has {size.max_position_embeddings} positions"
        )
    if options.graph.blocks > size.num_hidden_layers:
        raise UserError(
            f"model.graph.blocks is {options.graph.blocks}, but the encoder has {size.num_hidden_layers} blocks"
        )
    labels = collect_target_values(dialogues)
    named = {turn.domain for dialogue in dialogues for turn in dialogue.turns}
    turn_domains = tuple(domain for domain in schema.domains if domain in named)
    spec = ModelSpec(
        schema,
        size,
        options,
        vocabulary.eos,
        compute_max_value_length(labels, vocabulary),
        turn_domains=turn_domains if len(turn_domains) > 1 and config.train.loss.domain else (),
        output_ids=select_output_ids(size, labels, vocabulary),
    )
    return spec, tuple(labels)


def _initialise_marker_rows(words: np.ndarray, vocabulary: Vocabulary, seed: int) -> np.ndarray:
    words = np.pad(words, [(0, max(0, vocabulary.size - len(words))), (0, 0)])
    words[[vocabulary.slot, vocabulary.null, vocabulary.eos]] = np.random.default_rng(seed).normal(
        0, INITIAL_STANDARD_DEVIATION, (3, words.shape[1])
    )
    return words


def _scale_embeddings(tensors: Tensors, scale: float) -> Tensors:
    """The encoder normalises the sum of these tables, so only the decoder, which reads the words raw, sees a change."""
    return {path: scale * array if is_input_embedding(path) else array for path, array in tensors.items()}


def initialise_params(spec: ModelSpec, seed: int, vocabulary: Vocabulary, pretrained: Tensors) -> Tensors:
    """Complete `pretrained` with random parameters, and with slot embeddings made from the slots' names."""
    shapes = flatten_params(get_parameter_shapes(spec))
    if spec.options.graph.custom_layer:  # only its own initialisers know how it should start
        init_custom_layer = jax.jit(
            lambda key: {
                path: array for path, array in flatten_params(init(spec, key)).items() if is_custom_layer(path)
            }
        )
        pretrained = pretrained | jax.device_get(init_custom_layer(jax.random.key(seed)))
    tensors = {
        path: pretrained[path] if path in pretrained else draw_parameter(path, expected.shape, seed)
        for path, expected in shapes.items()
    }
    if SLOT_EMBEDDING in tensors:
        names = [vocabulary.get_ids(f"{slot.domain} {slot.name}") or [vocabulary.unk] for slot in spec.schema.slots]
        pieces = np.stack([tensors[WORD_EMBEDDING][ids].sum(axis=0) / len(ids) ** 0.5 for ids in names])
        # The noise parts slots whose names the vocabulary cannot tell apart.
        tensors[SLOT_EMBEDDING] = pieces + 0.1 * tensors[SLOT_EMBEDDING]
    return tensors
