"""The per-user cache of downloads, parsed corpora, features and compiled programs."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from graphdst_jax.utils.storage import compute_digest, write_file


def get_cache_directory(name: str) -> Path:
    """The cache's subdirectory `name`, created if necessary."""
    root = Path(os.environ.get("GRAPHDST_CACHE") or platformdirs.user_cache_dir("graphdst-jax"))
    directory = root / name
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # private: it holds copies of the user's dialogues
    return directory


def load_or_build_entry(name: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes that `build` gave for this key and this code, rebuilt if the entry is missing or damaged."""
    entry = get_cache_directory(name) / compute_digest(key, _compute_code_digest())
    stored = entry.read_bytes() if entry.exists() else b""
    checksum, content = stored[:32], stored[32:]
    if checksum != hashlib.sha256(content).digest():
        content = build()
        write_file(entry, hashlib.sha256(content).digest() + content)
    return content


@functools.cache
def _compute_code_digest() -> str:
    package = Path(__file__).parent.parent
    sources = package.rglob("*.py")
    return compute_digest(*(source.read_bytes() for source in sorted(sources)))
