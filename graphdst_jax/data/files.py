"""Turning a corpus file, on disk or inside a zip, into typed values."""

import gzip
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from graphdst_jax.errors import UserError, prefix_errors

File = Path | zipfile.Path

MAX_FILE_BYTES = 2**30

_CHUNK_BYTES = 2**24
_OTHER_FILE_TYPES = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"PK\x03\x04": "a zip or a spreadsheet, without the extension .zip",
    b"\x1f\x8b": "compressed with gzip, without the extension .gz",
    b"\x80": "a pickle",
    b"<": "HTML or XML",
}
_LFS_POINTER = b"version https://git-lfs"
_SEPARATOR = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep each one's byte-order mark
# RuntimeError is how zipfile reports a password or an unknown compression, and json too deep a nest.
READ_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error, msgspec.ValidationError)


def list_entries(directory: File) -> list[File]:
    """What a directory holds, without the hidden files that editors and macOS add."""
    visible = (entry for entry in directory.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    return sorted(visible, key=str)


def find_files(directory: File, pattern: str) -> list[File]:
    """The files in `directory` whose whole name matches `pattern`, ignoring case."""
    return [
        entry
        for entry in list_entries(directory)
        if re.fullmatch(pattern, entry.name, re.IGNORECASE) and entry.is_file()
    ]


def open_archive(file: Path) -> zipfile.Path:
    """The root directory of the zip `file`."""
    _require_no_lfs_pointer(file, read_head(file))
    with prefix_errors(file, *READ_ERRORS):
        return zipfile.Path(file)


def iterate_chunks(file: File, chunk_bytes: int = _CHUNK_BYTES) -> Iterator[bytes]:
    """The file's unpacked bytes. Sizes that archives declare can be wrong, so the limit counts what is read."""
    with prefix_errors(file, *READ_ERRORS), file.open("rb") as packed:
        stream = gzip.open(packed) if file.name.lower().endswith(".gz") else packed  # noqa: SIM115
        size = 0
        while chunk := stream.read(chunk_bytes):
            size += len(chunk)
            if size > MAX_FILE_BYTES:
                raise UserError(f"it unpacks to more than the limit of {MAX_FILE_BYTES // 2**20} MiB a file")
            yield chunk


def read_head(file: File) -> bytes:
    """The first MiB of the file's unpacked bytes."""
    return next(iterate_chunks(file, 2**20), b"")


def read_text(file: File) -> str:
    """Read a UTF-8 file, without its byte-order mark."""
    content = b"".join(iterate_chunks(file))
    _require_no_lfs_pointer(file, content)
    with prefix_errors(f"{file} is not UTF-8 text", UnicodeDecodeError):
        return content.decode("utf-8-sig")


def _require_no_lfs_pointer(file: File, head: bytes) -> None:
    if head.startswith(_LFS_POINTER):
        raise UserError(f"{file} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")


def describe_other_file_type(file: File) -> str | None:
    """What `file` is, such as "a Parquet file", if it clearly is not JSON."""
    head = read_head(file)
    _require_no_lfs_pointer(file, head)
    if file_type := next((name for magic, name in _OTHER_FILE_TYPES.items() if head.startswith(magic)), None):
        return file_type
    text = head.decode("utf-8-sig", "ignore").lstrip()
    if not text or text[0] in "[{\ufeff" or "\0" in text:  # `read_text` reports UTF-16
        return None
    return "CSV or another text table" if re.match(r"\"?\w[^\n]*[,;\t]", text) else "text that does not start as JSON"


def iterate_json_values(file: File) -> Iterator[tuple[int, Any]]:
    """The line number and value of each top-level JSON value: one for a JSON file, several for JSON Lines.

    Numbers keep their spelling, so that a value typed as 12.30 is not read as 12.3.
    """
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=str, parse_constant=_parse_constant_as_null, object_pairs_hook=_build_unique_mapping
    )
    text, line_number, start, end = read_text(file), 1, 0, 0
    while (separator := _SEPARATOR.match(text, end)) and separator.end() < len(text):
        line_number += text.count("\n", start, separator.end())
        start = separator.end()
        with prefix_errors(f"{file}, line {line_number}", *READ_ERRORS):
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                raise UserError(f"broken JSON at line {error.lineno}, column {error.colno}: {error.msg}") from error
        yield line_number, value


def read_json[T](file: File, kind: type[T]) -> T:
    """Read a JSON file, and validate it as `kind`."""
    values = [value for _, value in iterate_json_values(file)]
    with prefix_errors(file, *READ_ERRORS):
        if len(values) != 1:
            raise UserError(f"broken JSON: expected one top-level value, found {len(values)}")
        return msgspec.convert(values[0], kind)


def _parse_constant_as_null(_constant: str) -> None:
    """pandas writes an empty cell as NaN."""


def _build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UserError(f"the key or id {key!r} is repeated")
    return mapping
