"""Replacing several files of a directory together."""

import uuid
from collections.abc import Mapping
from pathlib import Path

from graphdst_jax.utils.storage import PARTIAL_SUFFIX, remove_path, write_file


def replace_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Write `contents` by file name. After an error all files are the old ones; other files are left alone.

    All old files are moved out before a new one is moved in, so not even a killed process leaves a mixture.
    """
    staging = directory / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    moves = [(directory / name, staging / f"{name}.old") for name in contents if (directory / name).is_file()]
    moves += [(staging / name, directory / name) for name in contents]
    completed = []
    try:
        for name, content in contents.items():
            write_file(staging / name, content)
        for source, target in moves:
            source.replace(target)
            completed.append((source, target))
    except BaseException as error:
        for source, target in reversed(completed):
            target.replace(source)
        remove_path(staging)  # not in `finally`: if the rollback fails, `staging` has the only copy of old files
        if isinstance(error, OSError) and error.filename:
            error.filename = str(error.filename).replace(f"/{staging.name}", "")
        raise
    remove_path(staging)
