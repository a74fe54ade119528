"""Loads DATA, in whichever format it is."""

import hashlib
import re
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import get_args

import msgspec

from graphdst_jax.data.assembly import assemble_multiwoz_corpus, assemble_plain_corpus
from graphdst_jax.data.corpus import Corpus, collect_used_slots
from graphdst_jax.data.demo import generate_demo_corpus
from graphdst_jax.data.discovery import CorpusFiles, find_corpus_files, list_unread_files
from graphdst_jax.data.download import RELEASES, download_release
from graphdst_jax.data.files import File, iterate_chunks
from graphdst_jax.data.formats import chat, dials, multiwoz, native, sgd
from graphdst_jax.data.formats.detection import read_dialogues
from graphdst_jax.data.multiwoz_protocol import UNTRACKED_LABELS, detect_protocol
from graphdst_jax.data.raw import RawDialogue
from graphdst_jax.data.schema_file import read_schema_files
from graphdst_jax.data.split_assignment import MISSING_IDS, assign_listed_splits, assign_named_splits, needs_id_lists
from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.schema import Protocol
from graphdst_jax.utils.cache import load_or_build_entry
from graphdst_jax.utils.garbage_collection import disable_garbage_collection
from graphdst_jax.utils.storage import compute_digest

_RELEASE_IN_PATH = re.compile(r"(?:woz|mwz)[-_ ]?v?2[-_.]?([0-9])(?![0-9])", re.IGNORECASE)


class _CacheEntry(msgspec.Struct):
    corpus: Corpus
    read_indices: list[int]  # into `CorpusFiles.list_files()`


def load_corpus(data: str | Path, labelled: bool = True, protocol: Protocol | None = None) -> Corpus:
    """Read a corpus in any supported format. The parsed result is cached by content.

    Args:
        data: `demo`, a MultiWOZ release by name, or a directory, zip or file.
        labelled: If False, turns may lack their state.
        protocol: Whether MultiWOZ's filters and corrections apply. None detects it.

    Raises:
        UserError: The data is missing, malformed, ambiguous or past a limit.
    """
    if protocol not in (None, *get_args(Protocol)):
        raise UserError(f"protocol is {protocol!r}; expected one of {', '.join(get_args(Protocol))}")
    if data == "demo":
        _require_no_protocol(protocol, data)
        return generate_demo_corpus()
    path = download_release(str(data)) if data in RELEASES else Path(data).expanduser()
    if not path.exists():
        raise UserError(
            f"{path} does not exist; DATA is a directory, a zip, a file, demo, or one of {', '.join(RELEASES)}"
        )
    corpus_files = find_corpus_files(path)
    files = corpus_files.list_files()
    if data in RELEASES:
        protocol = protocol or _infer_release_protocol(path)
    contents = [(Path(str(file)).absolute().parts[-2:], _compute_content_digest(file)) for file in files]
    splits = [split for _, split in corpus_files.data]
    key = compute_digest(labelled, protocol, _infer_release_protocol(files[0]), splits, ascii(contents))
    with disable_garbage_collection():
        packed = load_or_build_entry("corpora", key, lambda: _build_cache_entry(data, corpus_files, labelled, protocol))
        entry = msgspec.msgpack.decode(packed, type=_CacheEntry)
    unread_files = list_unread_files(path, [files[index] for index in entry.read_indices])
    return msgspec.structs.replace(entry.corpus, unread_files=tuple(unread_files))


def _compute_content_digest(file: File) -> str:
    """Also the first pass over each file, which refuses one past the size limit without holding it in memory."""
    hasher = hashlib.sha256()
    for chunk in iterate_chunks(file):
        hasher.update(chunk)
    return hasher.hexdigest()


def _infer_release_protocol(file: File) -> Protocol:
    """2.4 has the ids and layout of 2.1, so only the last release named in its path tells them apart."""
    versions = _RELEASE_IN_PATH.findall(str(Path(str(file)).absolute()))
    return "multiwoz-2.4" if versions[-1:] == ["4"] else "multiwoz"


def _require_no_protocol(protocol: Protocol | None, data: str | Path) -> None:
    if protocol not in (None, "none"):
        raise UserError(f"--protocol {protocol} applies only to MultiWOZ's data.json and TRADE's files, not to {data}")


def _build_cache_entry(data: str | Path, files: CorpusFiles, labelled: bool, protocol: Protocol | None) -> bytes:
    corpus_format, dialogues, read_files = _read_data_files(data, files)
    missing_counts: Counter[str] = Counter()
    if needs_id_lists(files, corpus_format, dialogues):
        missing_counts = assign_listed_splits(read_files[0], dialogues, files.id_lists)
        read_files += files.id_lists
    if corpus_format not in (multiwoz, dials):
        _require_no_protocol(protocol, data)
    elif protocol is None:
        with prefix_errors(data):
            if detect_protocol(dialogues, is_multiwoz_layout=corpus_format is multiwoz):
                protocol = _infer_release_protocol(read_files[0])
    if protocol in (None, "none"):
        schemas = files.schemas if corpus_format in (native, chat, sgd) else []
        corpus = assemble_plain_corpus(dialogues, read_schema_files(schemas), labelled, corpus_format is sgd)
        read_files += schemas
    else:
        corpus = assemble_multiwoz_corpus(dialogues, protocol, labelled, is_preprocessed=corpus_format is dials)
    for split, count in missing_counts.items():
        corpus.left_out.setdefault(split, {})[MISSING_IDS] = count
    _require_content(data, corpus)
    read_names = set(map(str, read_files))
    indices = [index for index, file in enumerate(files.list_files()) if str(file) in read_names]
    with prefix_errors(f"{data} is not valid Unicode", UnicodeEncodeError):  # in what was left out
        return msgspec.msgpack.encode(_CacheEntry(corpus, indices))


def _read_data_files(data: str | Path, files: CorpusFiles) -> tuple[ModuleType, list[RawDialogue], list[File]]:
    """The format, the dialogues, and the files that are not empty."""
    file_by_format: dict[ModuleType, File] = {}
    dialogues, read_files = [], []
    for data_file in files.data:
        corpus_format, file_dialogues = read_dialogues(data_file.file)
        if corpus_format:
            assign_named_splits(data_file, corpus_format, file_dialogues)
            file_by_format.setdefault(native if corpus_format is chat else corpus_format, data_file.file)
            dialogues += file_dialogues
            read_files.append(data_file.file)
    if not dialogues:
        raise UserError(f"{data} holds no dialogues")
    if len(file_by_format) > 1:
        names = ", ".join(map(str, file_by_format.values()))
        raise UserError(f"{data} holds several corpora, in different formats; name one: {names}")
    return next(iter(file_by_format)), dialogues, read_files


def _require_content(data: str | Path, corpus: Corpus) -> None:
    if not corpus.splits:
        advice = "; --protocol none keeps them" if corpus.protocol != "none" else ""
        raise UserError(f"{data} holds no dialogues; left out: {corpus.left_out}{advice}")
    for split, dialogues in corpus.splits.items():
        untracked = [reason for reason in corpus.skipped.get(split, {}) if reason.startswith(UNTRACKED_LABELS)]
        if untracked and not collect_used_slots(dialogues):
            raise UserError(
                f"{data}: the MultiWOZ protocol leaves no label in {split}, which has {untracked[0]}; "
                "--protocol none keeps them"
            )
