"""Finding a checkpoint's directory, and completing its snapshot in the Hub's cache.

The cache is read directly, since the Hub's client takes 15 MB to import. A repository's directory
has the files of a commit in `snapshots/COMMIT`, markers for files that the commit lacks in
`.no_exist/COMMIT`, and, after a `snapshot_download`, its file listing in `trees/COMMIT.json`.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from tilery.base import TileryError
from tilery.llm.config import read_config
from tilery.llm.files import CheckpointError, import_dependency, read_json
from tilery.llm.tokenizer_files import CONFIG_FILE, TEMPLATE_FILE, iterate_tokenizer_files
from tilery.llm.weights import INDEX_FILE, WEIGHTS_FILE, list_weight_files

_CONNECTION_TIMEOUT = 10


def locate_checkpoint(source: str | os.PathLike[str]) -> Path:
    """Return a local directory, or a Hub model's snapshot. A complete one needs no network."""
    if Path(source).expanduser().is_dir():
        return Path(source).expanduser()
    if not isinstance(source, str) or os.path.exists(source) or source.startswith(("/", ".", "~")):
        raise CheckpointError(f"{os.fspath(source)} is not a directory.")
    hub = import_dependency("huggingface_hub")
    try:
        return _find_complete_snapshot(source) or _download_snapshot(hub, source)
    except TileryError:
        raise
    except Exception as error:  # The client's errors have no other common base.
        cause = str(error).strip().partition("\n")[0]
        message = f"{source!r} is not a directory, and downloading it from the Hub failed: {cause}"
        raise CheckpointError(message) from None


def is_template_unverified(snapshot: Path) -> bool:
    """Return whether `snapshot` lacks a file that may exist on the Hub and hold a chat template."""
    return not {CONFIG_FILE, TEMPLATE_FILE}.isdisjoint(_iterate_missing_files(snapshot))


def _find_complete_snapshot(repository: str) -> Path | None:
    cache = Path(import_dependency("huggingface_hub.constants").HF_HUB_CACHE)
    root = cache / f"models--{repository.replace('/', '--')}"
    if not (root / "refs" / "main").is_file():
        return None
    snapshot = root / "snapshots" / (root / "refs" / "main").read_text().strip()
    return None if any(_iterate_missing_files(snapshot)) else snapshot


def _read_listing(snapshot: Path) -> list[str] | None:
    """Return the paths of all files in the commit of `snapshot`, if the cache has them."""
    with contextlib.suppress(CheckpointError):
        tree = read_json(snapshot.parent.parent / "trees" / f"{snapshot.name}.json")
        if tree.get("format_version") == 1 and isinstance(tree.get("files"), dict):
            return list(tree["files"])
    return None


def _get_absence_marker(snapshot: Path, name: str) -> Path:
    return snapshot.parent.parent / ".no_exist" / snapshot.name / name


def _iterate_missing_files(snapshot: Path) -> Iterator[str]:
    """Yield the needed files that are neither in `snapshot` nor known to be absent from the Hub.

    Each name is chosen when it is requested, from the files that exist by then.
    """
    listing = _read_listing(snapshot)

    def is_missing(name: str) -> bool:
        is_absent = name not in listing if listing else _get_absence_marker(snapshot, name).exists()
        return not is_absent and not (snapshot / name).exists()

    yield from filter(is_missing, ("config.json", "generation_config.json"))
    yield from filter(is_missing, iterate_tokenizer_files(snapshot, listing or ()))
    if not (snapshot / WEIGHTS_FILE).exists() and is_missing(INDEX_FILE):
        yield INDEX_FILE
    yield from (name for name in list_weight_files(snapshot) if not (snapshot / name).exists())


def _is_reachable(hub: ModuleType, repository: str) -> bool:
    """Send one request. Without network access, a download would retry for about 20 s per file."""
    try:
        hub.repo_info(repository, timeout=_CONNECTION_TIMEOUT)
    except Exception as error:
        return isinstance(error, import_dependency("huggingface_hub.errors").HfHubHTTPError)
    return True


def _download_snapshot(hub: ModuleType, repository: str) -> Path:
    errors = import_dependency("huggingface_hub.errors")
    snapshot = Path(hub.hf_hub_download(repository, "config.json")).parent
    read_config(snapshot)  # Reject an unsupported model before its weights are downloaded.
    options = {"revision": snapshot.name, "local_files_only": not _is_reachable(hub, repository)}
    with contextlib.suppress(OSError):  # This stores the listing, which a mirror may not serve.
        hub.snapshot_download(repository, allow_patterns="config.json", **options)
    for name in _iterate_missing_files(snapshot):
        try:
            hub.hf_hub_download(repository, name, **options)
        except errors.EntryNotFoundError as error:
            if name in list_weight_files(snapshot) or name in (_read_listing(snapshot) or ()):
                cause = str(error).strip().partition("\n")[0]
                raise CheckpointError(f"Cannot download {name} of {repository}: {cause}") from None
            # The local variant reports a failed request, which says nothing about the file.
            if not isinstance(error, errors.LocalEntryNotFoundError):
                marker = _get_absence_marker(snapshot, name)
                with contextlib.suppress(OSError):
                    marker.parent.mkdir(parents=True, exist_ok=True)
                    marker.touch()
    return snapshot
