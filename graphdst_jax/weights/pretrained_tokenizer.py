"""A pretrained encoder's tokenizer, as its authors saved it."""

import json
import os
from importlib import import_module
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from graphdst_jax.data.files import read_text
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.weights.hub import Repository

# Each supported class of transformers, and the files that it needs where there is no tokenizer.json.
_CLASS_FILES = {
    "BertTokenizer": ("vocab.txt",),
    "DistilBertTokenizer": ("vocab.txt",),
    "RobertaTokenizer": ("vocab.json", "merges.txt"),
    "XLMRobertaTokenizer": ("sentencepiece.bpe.model",),
    "PreTrainedTokenizer": ("tokenizer.json",),
    "TokenizersBackend": ("tokenizer.json",),
}


def load_tokenizer(repository: Repository, default_class: str) -> Tokenizer:
    """Read tokenizer.json, or else build the tokenizer from its older files. Raises UserError for an unknown class."""
    settings_file = repository.find_file("tokenizer_config.json")
    settings = json.loads(read_text(settings_file)) if settings_file else {}
    name = (settings.get("tokenizer_class") or default_class).removesuffix("Fast")
    if name not in _CLASS_FILES:
        raise UserError(f"its tokenizer is a {name}, but only {', '.join(_CLASS_FILES)} are supported")
    file = repository.find_file("tokenizer.json")
    if file is None and not all(map(repository.find_file, _CLASS_FILES[name])):
        raise UserError(f"it has neither tokenizer.json nor {' and '.join(_CLASS_FILES[name])}")
    with prefix_errors("its tokenizer", Exception):  # tokenizers raises nothing narrower
        tokenizer = Tokenizer.from_file(str(file)) if file else convert_tokenizer(repository, name)
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer) and "do_lower_case" in settings:
        tokenizer.normalizer.lowercase = bool(settings["do_lower_case"])  # as in transformers, the setting wins
    _align_token_boundaries(tokenizer)
    return tokenizer


def convert_tokenizer(repository: Repository, class_name: str) -> Any:
    """The tokenizer that a class of transformers builds from the repository's files."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would tell JAX users to install PyTorch
    return getattr(import_module("transformers"), class_name).from_pretrained(repository.directory).backend_tokenizer


def _align_token_boundaries(tokenizer: Tokenizer) -> None:
    """The decoder copies whole tokens, so a value's tokens should not depend on where it stands."""
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        tokenizer.pre_tokenizer.add_prefix_space = True
        # Trimming would take that space for the text's first character, and cut it off a value.
        processor = tokenizer.post_processor
        parts: Any = processor if isinstance(processor, processors.Sequence) else [processor]
        for part in parts:
            if isinstance(part, processors.RobertaProcessing | processors.ByteLevel):
                part.trim_offsets = False
    elif isinstance(tokenizer.model, models.Unigram):
        # As in BERT. A piece such as the one for "in Beijing" would otherwise straddle the start of a value.
        split = pre_tokenizers.Split(Regex(r"[\p{Han}\p{Hiragana}\p{Katakana}]"), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [tokenizer.pre_tokenizer]), split])
