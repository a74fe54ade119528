"""Fetching the MultiWOZ releases by name."""

import hashlib
import http.client
import shutil
import urllib.request
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.utils.cache import get_cache_directory
from graphdst_jax.utils.storage import replace_atomically


class Release(NamedTuple):
    """Where a release is, and the hash that it must have."""

    url: str
    git_blob_sha1: str


_ORIGINAL = "https://raw.githubusercontent.com/budzianowski/multiwoz/fe0c8e65cfcd8462bd33c86e35f21addc84ca82b/data"
_REFINED = "https://raw.githubusercontent.com/smartyfh/MultiWOZ2.4/6807c1d85f547fcaae10494d26991d2d37c90a63/data"
RELEASES = {
    "multiwoz-2.0": Release(f"{_ORIGINAL}/MultiWOZ_2.0.zip", "4457555aff779b1e8140dca79e59bfed0832877c"),
    "multiwoz-2.1": Release(f"{_ORIGINAL}/MultiWOZ_2.1.zip", "c30d869f77e86fe2bf19245120e771f28cb32bfa"),
    "multiwoz-2.4": Release(f"{_REFINED}/MULTIWOZ2.4.zip", "e031162b461bddebc9c00ae83234387edde6d449"),
}


def download_release(name: str) -> Path:
    """The cached zip of the release `name`, downloaded and verified if necessary."""
    release = RELEASES[name]
    target = get_cache_directory("downloads") / f"{name}.zip"
    if target.exists() and compute_git_blob_sha1(target.read_bytes()) == release.git_blob_sha1:
        return target
    failure = f"could not download {release.url} (you can fetch it yourself and pass the zip instead)"
    with prefix_errors(failure, OSError, http.client.HTTPException), replace_atomically(target) as partial:
        with (
            urllib.request.urlopen(release.url, timeout=60) as response,
            partial.open("wb") as file,
            tqdm.wrapattr(response, "read", total=response.length, desc=name, disable=None) as counted,
        ):
            shutil.copyfileobj(counted, file)
        if (found := compute_git_blob_sha1(partial.read_bytes())) != release.git_blob_sha1:
            raise UserError(f"the file is cut short or altered: its hash is {found}, not {release.git_blob_sha1}")
    return target


def compute_git_blob_sha1(content: bytes) -> str:
    """The hash that git gives a file with this content."""
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
