"""Detects a file's format from its first record, and reads its dialogues."""

from collections.abc import Iterable, Iterator
from itertools import chain
from types import ModuleType
from typing import Any

from graphdst_jax.data.files import READ_ERRORS, File
from graphdst_jax.data.formats import chat, convlab, dials, multiwoz, native, sgd
from graphdst_jax.data.raw import RawDialogue
from graphdst_jax.data.records import Record, iterate_records
from graphdst_jax.errors import UserError, prefix_errors

FORMATS = (multiwoz, dials, sgd, convlab, native, chat)
SUPPORTED_FORMATS = (
    f"The supported formats are {'; '.join(corpus_format.NAME for corpus_format in reversed(FORMATS))}: "
    "each as JSON Lines, a JSON array or a mapping by id. See docs/data.md"
)


def find_format(record: Any) -> ModuleType | None:
    """The format module that reads `record`, if there is one."""
    return next((module for module in FORMATS if isinstance(record, dict) and module.matches_record(record)), None)


def read_dialogues(file: File) -> tuple[ModuleType | None, list[RawDialogue]]:
    """The format and the dialogues of `file`. The format is None if the file is empty."""
    records = iterate_records(file, find_format, SUPPORTED_FORMATS)
    if (first := next(records, None)) is None:
        return None, []
    if (corpus_format := find_format(first.value)) is None:
        raise UserError(f"{file} is valid JSON, but not dialogues in a known layout. {SUPPORTED_FORMATS}")
    return corpus_format, list(convert_records(file, corpus_format, chain([first], records)))


def convert_records(file: File, corpus_format: ModuleType, records: Iterable[Record]) -> Iterator[RawDialogue]:
    """Convert the `records` of `file`, which are in `corpus_format`."""
    for number, record in enumerate(records, start=1):
        dialogue_id = record.find_id(corpus_format.ID_KEY)
        if dialogue_id is None:
            if corpus_format is not chat:  # chat logs seldom have ids
                raise UserError(
                    f"{record.location}: expected a dialogue with a string or number `{corpus_format.ID_KEY}`"
                )
            dialogue_id = f"{file.name.partition('.')[0]}-{number}"
        location = f"{record.location}, dialogue {dialogue_id}"
        with prefix_errors(location, *READ_ERRORS):
            dialogue = corpus_format.convert_dialogue(record.value, dialogue_id)
        dialogue.location = location
        yield dialogue
