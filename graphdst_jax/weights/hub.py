"""Files of a model or an encoder, from a directory or the Hugging Face hub. Only data is fetched, never code."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from graphdst_jax.errors import UserError

HUB_PREFIX = "hf://"
_REPOSITORY = re.compile(r"(?P<name>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>.+))?")


def is_hub_url(location: str | Path) -> bool:
    """Whether `location` is `hf://...`, even after `Path` has merged its slashes."""
    return str(location).startswith(HUB_PREFIX[:-1])


def get_display_name(location: str | Path) -> str:
    """A hub name as it is, and the last name of a local path."""
    path = Path(location).expanduser()
    return (
        path.resolve().name
        if path.exists() or not (is_hub_url(location) or _REPOSITORY.fullmatch(str(location)))
        else str(location)
    )


class Repository:
    """A directory, or `[hf://]NAME[@REVISION]` on the hub. Every file comes from the commit of its config.json.

    Raises UserError if it does not exist, or cannot be reached and is not cached.
    """

    def __init__(self, location: str | Path) -> None:
        self.commit: str | None = None
        self._name: str | None = None
        self.directory = Path(location).expanduser()
        if not is_hub_url(location) and self.directory.is_dir():
            return
        parsed = _REPOSITORY.fullmatch(re.sub("^hf:/+", "", str(location)).rstrip("/"))
        if parsed is None:
            raise UserError("there is no such directory, and a name on the hub is OWNER/NAME[@REVISION]")
        self._name, self.commit = parsed["name"], parsed["revision"]
        with self._translate_errors():
            self.directory = self._download_file("config.json").parent
        self.commit = self.directory.name

    def find_file(self, *names: str) -> Path | None:
        """The first of `names` that exists, downloaded if necessary."""
        cached = (self.directory / name for name in names if (self.directory / name).is_file())
        if (file := next(cached, None)) or self._name is None:
            return file
        from huggingface_hub.errors import RemoteEntryNotFoundError

        for name in names:
            with self._translate_errors(), contextlib.suppress(RemoteEntryNotFoundError):
                if not self._is_known_absent(name):
                    return self._download_file(name)
        return None

    def _is_known_absent(self, name: str) -> bool:
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        return try_to_load_from_cache(str(self._name), name, revision=self.commit) is _CACHED_NO_EXIST

    def _download_file(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download  # slow to import, and a directory does not need it

        return Path(hf_hub_download(str(self._name), name, revision=self.commit))

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.RevisionNotFoundError as error:
            raise UserError(f"{self._name} has no revision {self.commit}") from error
        except errors.RemoteEntryNotFoundError as error:
            raise UserError(f"{self._name} has no config.json, so it is not a model") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise UserError(
                f"there is no directory {self._name}, and the hub has no such model, or it is private (set HF_TOKEN)"
            ) from error
        except errors.LocalEntryNotFoundError as error:
            if isinstance(cause := error.__cause__, errors.HfHubHTTPError):
                raise UserError(f"the hub refused {self._name} with status {cause.response.status_code}") from error
            raise UserError(
                f"the hub cannot be reached, and {self._name} is neither a directory nor in the cache; "
                "check the network and HF_HUB_OFFLINE"
            ) from error
        except errors.HfHubHTTPError as error:
            raise UserError(f"the hub refused {self._name} with status {error.response.status_code}") from error
