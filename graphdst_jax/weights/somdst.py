"""Turning an official SOM-DST checkpoint into a model."""

import re
from pathlib import Path
from typing import Any

import msgspec

from graphdst_jax import __version__
from graphdst_jax.config import EncoderConfig, GraphConfig, ModelConfig
from graphdst_jax.data import multiwoz_protocol
from graphdst_jax.data.files import read_json, read_text
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.features.vocabulary import Vocabulary
from graphdst_jax.model import get_parameter_shapes
from graphdst_jax.model.parameters import (
    WORD_EMBEDDING,
)
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.spec import ModelSpec
from graphdst_jax.state import OPERATION_SETS, Operation
from graphdst_jax.utils.trees import Tensors, flatten_params
from graphdst_jax.weights.bundle import Model, Provenance
from graphdst_jax.weights.encoder_families import parse_encoder_config, rename_legacy_tensors
from graphdst_jax.weights.torch_names import from_torch, require_all_parameters_used, to_torch_name, validate_params

TURN_DOMAINS = ("hotel", "train", "restaurant", "attraction", "taxi")
DECODER_STEPS = 9
MAX_LENGTH = 256

_PREFIXES = {
    "module.": "",  # added by DataParallel
    "encoder.bert.": "bert.",
    "encoder.action_cls.": "operation_head.",
    "encoder.domain_cls.": "domain_head.",
    "decoder.w_gen.": "decoder.gate.",
}
_WORDS = to_torch_name(WORD_EMBEDDING)
# A second name for the word embedding, and a buffer that some versions of BERT save.
_NOT_WEIGHTS = {"decoder.embed.weight", "bert.embeddings.position_ids"}


def rename_somdst_tensors(checkpoint: Tensors) -> Tensors:
    """SOM-DST's tensors under the names of our PyTorch layout."""
    for source_prefix, target_prefix in _PREFIXES.items():
        checkpoint = {
            re.sub(f"^{re.escape(source_prefix)}", target_prefix, name): array for name, array in checkpoint.items()
        }
    return {name: array for name, array in rename_legacy_tensors(checkpoint).items() if name not in _NOT_WEIGHTS}


def import_somdst(
    checkpoint: Tensors, vocab: Path, bert_config: Path, ontology: Path, op_code: str | None = None
) -> Model:
    """Build a model from SOM-DST's tensors and files. Raises UserError if they do not agree."""
    tensors = rename_somdst_tensors(checkpoint)
    if missing := [name for name in (_WORDS, "operation_head.weight") if name not in tensors]:
        raise UserError(f"the checkpoint is not SOM-DST's: it has nothing that serves as {missing[0]}")
    with prefix_errors(bert_config, msgspec.DecodeError):
        settings = msgspec.json.decode(read_text(bert_config), type=dict)
        size = parse_encoder_config(settings)
    spec = ModelSpec(
        schema=_load_schema(ontology),
        bert=size,
        options=ModelConfig(
            layout="spelled",
            max_length=min(MAX_LENGTH, size.max_position_embeddings),
            attention_dropout=0.1,
            graph=GraphConfig(enabled=False),
        ),
        eos_id=3,
        max_value_length=DECODER_STEPS,
        operations=_select_operations(len(tensors["operation_head.weight"]), op_code),
        turn_domains=TURN_DOMAINS if "domain_head.weight" in tensors else (),
        carry_decoder_state=True,
    )
    shapes = get_parameter_shapes(spec)
    with prefix_errors(f"the checkpoint does not fit the config {bert_config}"):
        require_all_parameters_used(set(tensors), set(map(to_torch_name, flatten_params(shapes))))
        params = validate_params(from_torch(tensors, shapes), shapes)
    vocabulary = _load_vocabulary(vocab, size)
    with prefix_errors(f"the checkpoint does not fit the ontology {ontology}"):
        Featuriser(spec, vocabulary)
    return Model(spec, params, vocabulary, provenance=Provenance(__version__))


def _select_operations(outputs: int, op_code: str | None) -> tuple[Operation, ...]:
    fitting = [code for code, operations in OPERATION_SETS.items() if len(operations) == outputs]
    if op_code in fitting or (op_code is None and len(fitting) == 1):
        return OPERATION_SETS[op_code or fitting[0]]
    advice = f"give --op-code {' or '.join(fitting)}, as it was trained" if fitting else "SOM-DST has no such set"
    raise UserError(f"the checkpoint has {outputs} operations; {advice}")


def _load_vocabulary(file: Path, size: EncoderConfig) -> Vocabulary:
    pieces = [line.strip() for line in read_text(file).rstrip().split("\n")]
    with prefix_errors(f"the checkpoint does not fit the vocabulary {file}"):
        if len(pieces) != size.vocab_size:
            raise UserError(f"it has {len(pieces)} tokens, but the checkpoint has {size.vocab_size}")
        vocabulary = Vocabulary.from_pieces(pieces)
        if (vocabulary.slot, vocabulary.null, vocabulary.eos) != (1, 2, 3):
            raise UserError("[SLOT], [NULL] and [EOS] must be ids 1, 2 and 3")
    return vocabulary


def _load_schema(ontology: Path) -> Schema:
    """The weights say nothing of the slots, so the ontology is held against the 30 that SOM-DST is written for."""
    slots = set()
    for key in read_json(ontology, dict[str, Any]):
        domain, _, name = key.partition("-")
        if domain.lower() in TURN_DOMAINS:
            slots.add(multiwoz_protocol.SCHEMA.find_slot(Slot(domain, name)) or Slot(domain, name))
    expected = set(multiwoz_protocol.SCHEMA.slots)
    faults = [f"lacks {slot}" for slot in sorted(expected - slots)] + [
        f"adds {slot}" for slot in sorted(slots - expected)
    ]
    if faults:
        raise UserError(f"the ontology {ontology} does not give MultiWOZ's 30 slots: it {', '.join(faults[:5])}")
    return multiwoz_protocol.SCHEMA
