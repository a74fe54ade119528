"""What several commands do with their arguments."""

import logging
import sys
from argparse import Namespace
from pathlib import Path

import msgspec

from graphdst_jax.config import Config
from graphdst_jax.data import Corpus, load_corpus
from graphdst_jax.data.stats import log_exclusions
from graphdst_jax.errors import UserError
from graphdst_jax.schema import Protocol


def load_corpus_and_split(arguments: Namespace) -> tuple[Corpus, str]:
    """Load `--data` and select `--split`: by default test, or the only split of a single file."""
    corpus = load_corpus(arguments.data, protocol=arguments.protocol)
    path = Path(arguments.data).expanduser()
    is_one_file = path.is_file() and path.suffix.lower() != ".zip" and len(corpus.splits) == 1
    split = arguments.split or (next(iter(corpus.splits)) if is_one_file else "test")
    corpus.split(split)
    log_exclusions(corpus, [split])
    return corpus, split


def override_data(config: Config, data: str | None) -> Config:
    """`config`, with `data` as its corpus if that is not None."""
    return msgspec.structs.replace(config, data=data or config.data)


def load_training_corpus(config: Config, protocol: Protocol | None) -> Corpus:
    """Load `config.data`, and log what the protocol excludes from train and dev."""
    if config.data is None:
        raise UserError("the config names no data; give --data")
    corpus = load_corpus(config.data, protocol=protocol)
    log_exclusions(corpus, ["train", "dev"])
    return corpus


def silence_orbax_logs() -> None:
    """A failed checkpoint is reported once, by us. Orbax adds a traceback for each array that was under way."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    report = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if "Event loop is closed" in str(lost.exc_value) else report(lost)
