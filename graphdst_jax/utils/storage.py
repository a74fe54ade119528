"""Writing files so that a crash leaves the old one or the new one, and telling what they hold."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from graphdst_jax.errors import UserError, prefix_errors

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replace_atomically(target: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or directory; it becomes `target` only once it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        for file in partial.iterdir() if partial.is_dir() else [partial]:
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno and not error.filename:  # a failed write names no file
            error.filename = str(target)
        raise
    finally:
        remove_path(partial)


@contextmanager
def create_directory_atomically(target: Path) -> Iterator[Path]:
    """Yield a directory to fill; its files become those of `target`, which must be absent or empty."""
    require_empty_directory(target)
    # An existing directory is kept, since it may be a mount point or someone's working directory.
    staging = target / uuid.uuid4().hex if target.exists() else target
    with replace_atomically(staging) as partial:
        partial.mkdir()
        yield partial
    if staging != target:
        for file in staging.iterdir():
            file.rename(target / file.name)
        staging.rmdir()


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_file(target: Path, content: bytes) -> None:
    """Replace `target` atomically with `content`."""
    with replace_atomically(target) as partial:
        partial.write_bytes(content)


def encode_json(value: Any) -> bytes:
    """Indented JSON, with a final newline."""
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def require_empty_directory(directory: Path) -> None:
    """Raise UserError unless `directory` is absent or empty."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} already exists, and is not an empty directory; choose another")


class _Versioned(msgspec.Struct):
    format_version: int


def read_versioned[T](file: Path, kind: type[T], newest: int) -> T:
    """Read a JSON record, refusing one that a later release wrote before looking at its other keys."""
    with prefix_errors(file, msgspec.DecodeError):
        content = file.read_bytes()
        validate_format_version(msgspec.json.decode(content, type=_Versioned).format_version, newest)
        return msgspec.json.decode(content, type=kind)


def validate_format_version(version: int | str, newest: int) -> None:
    """Raise UserError unless `version` is an integer from 1 to `newest`."""
    if str(version) not in map(str, range(1, newest + 1)):
        raise UserError(
            f"format version {version} is newer than this release reads ({newest}), or invalid; upgrade graphdst-jax"
        )


def compute_digest(*parts: Any) -> str:
    """The SHA-256 of `parts` as MessagePack. It covers the serialised field names of structs."""
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()


def parse_output_path(path: str | Path) -> Path:
    """`path`, with `~` expanded. Raises UserError for a URL, which would be taken for a relative path."""
    if url := re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/", str(path)):
        raise UserError(
            f"{path} is a URL ({url[1]}://), but output goes only to a file system; mount the bucket "
            "(with gcsfuse or s3fs, for example) and give a directory under its mount point"
        )
    return Path(path).expanduser()
