"""Finding a Hub model's files in the cache, and downloading those that it lacks."""

import json
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub

from vramp._base.errors import NotFoundError, about

_DOWNLOAD_OPTIONS = ("cache_dir", "token", "revision", "force_download", "local_files_only")


def _is_absent(error: BaseException) -> bool:
    """The Hub says that a file is missing, and a mirror may just answer 404."""
    answer = getattr(error.__cause__, "response", None)
    errors = huggingface_hub.errors
    return isinstance(error, errors.RemoteEntryNotFoundError) or (
        isinstance(error, errors.LocalEntryNotFoundError)
        and getattr(answer, "status_code", None) == HTTPStatus.NOT_FOUND
    )


class Repository:
    """A folder, or a Hub id. What the cache has never touches the network."""

    def __init__(self, path: str, options: dict[str, Any], subfolder: str = "") -> None:
        self.path, self._subfolder = path, subfolder
        self._options = {key: options[key] for key in _DOWNLOAD_OPTIONS if options.get(key)}
        self.is_local, self.local_folder = os.path.isdir(path), Path(path, subfolder)

    def first_of(self, *names: str) -> Path | None:
        """The first that is in the cache, or else the first that the Hub has."""
        found = next(filter(None, map(self._cached, names)), None)
        return found or next(filter(None, map(self._downloaded, names)), None)

    def fetch_shards(self, index: Path) -> None:
        if not self.is_local:
            for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
                self.first_of(shard)

    def has_moved_on(self, config: Path) -> bool:
        """Whether the Hub has a newer commit than that cached file's. The cache then follows it."""
        newest = self._downloaded(config.name)
        return newest is not None and newest != config

    def has_cached(self, *names: str) -> bool:
        return any(map(self._cached, names))

    def fetch_code(self) -> None:
        if not self.is_local:
            pattern = os.path.join(self._subfolder, "*.py")
            huggingface_hub.snapshot_download(self.path, allow_patterns=pattern, **self._options)

    def _cached(self, name: str) -> Path | None:
        file: object = os.path.join(self.path, self._subfolder, name)
        if not self.is_local:
            if self._options.get("force_download"):
                return None
            try:
                # transformers' cached_file can reach the network even with local_files_only.
                file = huggingface_hub.try_to_load_from_cache(
                    self.path,
                    os.path.join(self._subfolder, name),
                    self._options.get("cache_dir"),
                    self._options.get("revision"),
                )
            except (OSError, ValueError):
                return None
        return Path(file) if isinstance(file, str) and os.path.exists(file) else None

    def _downloaded(self, name: str) -> Path | None:
        if self.is_local:
            return None
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self.path, name, subfolder=self._subfolder or None, **self._options
                )
            )
        except (OSError, ValueError) as error:
            if _is_absent(error):
                return None
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            missing = NotFoundError(
                f"{self.path!r} is neither a folder nor in the Hugging Face cache, and its {name} "
                f"cannot be downloaded: {cause}.\nA resident model too goes by its folder or id. "
                "`hf download` fetches one by itself."
            )
            raise about(self.path, missing) from error
