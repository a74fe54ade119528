"""Which files of a directory or zip make up the corpus, and which are left unread."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

from graphdst_jax.data.file_names import DATA_EXTENSION, infer_split, parse_name
from graphdst_jax.data.files import READ_ERRORS, File, find_files, list_entries, open_archive, read_head
from graphdst_jax.data.formats.detection import SUPPORTED_FORMATS
from graphdst_jax.data.schema_file import SCHEMA_FILE
from graphdst_jax.errors import UserError, prefix_errors

_MAX_DIRECTORY_DEPTH = 3
_DATA_FILE = rf".*{DATA_EXTENSION}"
_ID_LIST = r"(val|valid|dev|test)[-_]?List[-_]?File(\.(json|txt))?"
_DIALOGUE_KEY = re.compile(rb'"(turns|dialogue|log|messages)"')
_RESULT_WORD = re.compile("pred(s|icted|ictions?)?|outputs?|results?|tallies|metrics")
_DEFAULT_FAMILIES = ((), ("woz", "en"))  # WOZ 2.0 comes in three languages, in one directory


class DataFile(NamedTuple):
    """A file of dialogues, and the split that its name gives, if any."""

    file: File
    split: str | None


class CorpusFiles(NamedTuple):
    """The files of one corpus."""

    data: list[DataFile]
    schemas: list[File]
    id_lists: list[File]  # MultiWOZ's valListFile and testListFile

    def list_files(self) -> list[File]:
        """All the files, data first."""
        return [*(file for file, _ in self.data), *self.schemas, *self.id_lists]


def find_corpus_files(path: Path) -> CorpusFiles:
    """The files of the one corpus in the directory or zip `path`, or the file `path` and those that go with it."""
    if path.is_file() and not _is_archive(path):
        return _add_auxiliary_files([DataFile(path, infer_split(path.name))], path.parent)
    root = _open_directory(path)
    with prefix_errors(path, *READ_ERRORS):
        # A lone shop_test.json is the corpus only if there is no other.
        found = _search_directory(root, _MAX_DIRECTORY_DEPTH, 2) or _search_directory(root, _MAX_DIRECTORY_DEPTH, 1)
        if not found:
            names = [entry.name for entry in list_entries(root)]
            raise UserError(
                f"found no corpus among {', '.join(names[:10]) or 'its 0 files'}{', ...' if names[10:] else ''}. "
                "Expected JSON files named for their splits, such as train.jsonl, or data.json or dialogues.json. "
                f"{SUPPORTED_FORMATS}"
            )
        if len(found) > 1:
            raise UserError(f"it holds several corpora; name one: {', '.join(str(f.data[0].file) for f in found)}")
    if _is_archive(path) and (split := infer_split(path.name)):
        return found[0]._replace(data=[DataFile(file, own_split or split) for file, own_split in found[0].data])
    return found[0]


def list_unread_files(path: Path, read_files: list[File]) -> list[str]:
    """The files and directories under the directory or zip `path` that hold none of `read_files`."""
    read = {Path(str(file)) for file in read_files}
    parents = {parent for file in read for parent in file.parents}

    def iterate_unread(directory: File) -> Iterator[str]:
        for entry in list_entries(directory):
            if (entry_path := Path(str(entry))) in parents:
                yield from iterate_unread(_open_directory(entry))
            elif entry_path not in read:
                yield entry_path.relative_to(path).as_posix() + ("/" if entry.is_dir() else "")

    return list(iterate_unread(_open_directory(path))) if path.is_dir() or _is_archive(path) else []


def _is_archive(entry: File) -> bool:
    return isinstance(entry, Path) and entry.suffix.lower() == ".zip" and entry.is_file()


def _open_directory(entry: File) -> File:
    return open_archive(entry) if isinstance(entry, Path) and _is_archive(entry) else entry


def _list_subdirectories(directory: File) -> list[File]:
    return [entry for entry in list_entries(directory) if entry.is_dir() or _is_archive(entry)]


def _search_directory(directory: File, depth: int, min_family_splits: int) -> list[CorpusFiles]:
    families = _group_split_files(directory)
    found = [_add_auxiliary_files(files, directory) for files in _select_families(families, min_family_splits)]
    if files := _find_unsplit_files(directory):
        unsplit = _add_auxiliary_files([DataFile(file, None) for file in files], directory)
        if () not in families or unsplit.id_lists:  # else it is what the split files were made from
            found.append(unsplit)
    if found or not depth:
        return found
    inner = map(_open_directory, _list_subdirectories(directory))
    return [corpus for each in inner for corpus in _search_directory(each, depth - 1, min_family_splits)]


def _iterate_named_files(directory: File, prefix: str, depth: int) -> Iterator[tuple[str, File]]:
    """Each data file with its name, prefixed by those of the split directories and zips that hold it."""
    for file in find_files(directory, _DATA_FILE):
        yield f"{prefix} {file.name}", file
    for entry in _list_subdirectories(directory) if depth else ():
        parsed = parse_name(entry.name)
        if not parsed.family and (parsed.splits or prefix):
            name = re.sub(rf"({DATA_EXTENSION})?\.zip$", "", entry.name.lower())
            yield from _iterate_named_files(_open_directory(entry), f"{prefix} {name}", depth - 1)


def _group_split_files(directory: File) -> dict[tuple[str, ...], list[DataFile]]:
    families = defaultdict(list)
    for name, file in _iterate_named_files(directory, "", 2):
        splits, family = parse_name(name)
        if len(splits) != 1 or any(map(_RESULT_WORD.fullmatch, family)):
            continue
        if not family or _DIALOGUE_KEY.search(read_head(file)):
            families[family].append(DataFile(file, splits[0]))
    return families


def _select_families(families: dict[tuple[str, ...], list[DataFile]], min_splits: int) -> list[list[DataFile]]:
    """`train` wins over `train_old` and `shop_train`, and `shop_train` over `shop_train_old`."""
    for family in _DEFAULT_FAMILIES:
        if family in families:
            return [families[family]]
    shortest = [files for family, files in families.items() if not any({*other} < {*family} for other in families)]
    return [files for files in shortest if len({split for _, split in files}) >= min_splits]


def _find_unsplit_files(directory: File) -> list[File]:
    for pattern in (r"data\.json(\.gz)?", r"dialogues\.json(\.gz)?", r"dialogues_[0-9]+\.json(\.gz)?"):
        if files := find_files(directory, pattern):
            return files
    # A ConvLab directory has the corpus in data.zip and only its first dialogues in dummy_data.json.
    if find_files(directory, r"data\.zip"):
        return []
    return find_files(directory, r"dummy_data\.json") or [
        file
        for file in find_files(directory, _DATA_FILE)
        if not any(parse_name(file.name)) and _DIALOGUE_KEY.search(read_head(file))
    ]


def _add_auxiliary_files(data: list[DataFile], directory: File) -> CorpusFiles:
    directories = {str(directory): directory} | {str(file.parent): cast(File, file.parent) for file, _ in data}
    schemas = [file for each in directories.values() for file in find_files(each, re.escape(SCHEMA_FILE))]
    return CorpusFiles(data, schemas, find_files(directory, _ID_LIST))
