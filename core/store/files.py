"""Local paths and fsspec URLs, behind the few operations that the store needs."""

import hashlib
import os
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from stat import S_ISDIR
from typing import Any

import fsspec

from posteval.core.errors import InputError
from posteval.core.store.owners import owned_name


def is_remote(url: str) -> bool:
    return "://" in url


def filesystem(url: str) -> fsspec.AbstractFileSystem:
    if not is_remote(url):
        return fsspec.filesystem("file")
    try:
        # Other writers change the store, and the trainer the run: a cached listing would hide both.
        return fsspec.filesystem(url.partition("://")[0], use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(f"{url}: {error}") from None


def unique_name() -> str:
    return uuid.uuid4().hex


def write_atomically(url: str, content: bytes) -> None:
    """A reader sees the old content or the new, never a part."""
    if is_remote(url):
        filesystem(url).pipe_file(url, content)
        return
    path = Path(url)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{owned_name()}.tmp")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_once(url: str, content: bytes) -> bool:
    """Write a file unless it exists, and say whether it was written. Of two writers, exactly one does."""
    try:
        if is_remote(url):
            filesystem(url).pipe_file(url, content, mode="create")
        else:
            Path(url).parent.mkdir(parents=True, exist_ok=True)
            with Path(url).open("xb") as file:
                file.write(content)
    except FileExistsError:
        return False
    return True


@dataclass(frozen=True)
class Entry:
    size: int
    changed: float
    """In seconds since the epoch."""


def files_below(url: str) -> dict[str, Entry]:
    """Every file in a folder, by its path there; or the one file, under "". Links to folders aren't followed."""
    if is_remote(url):
        remote = filesystem(url)
        root = remote._strip_protocol(url)
        return {
            path.removeprefix(root).lstrip("/"): Entry(info["size"], _changed(remote, info))
            for path, info in remote.find(url, detail=True).items()
            if info["type"] == "file" and not path.endswith("/")
        }
    paths = [f"{folder}/{name}" for folder, _, names in os.walk(url) for name in names] or [url]
    entries = {}
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            stat = os.stat(path)  # noqa: PTH116
            if not S_ISDIR(stat.st_mode):
                # Not the modification time, which `cp -p` and rsync set to the original's.
                entries[path.removeprefix(url).lstrip("/")] = Entry(stat.st_size, stat.st_ctime)
    return entries


def _changed(remote: fsspec.AbstractFileSystem, info: dict[str, Any]) -> float:
    return (info.get("LastModified") or remote.modified(info["name"])).timestamp()


def cache_folder() -> Path:
    """This machine's copies of remote files. Safe to delete while nothing runs."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "posteval"
    return Path(os.environ.get("POSTEVAL_CACHE", default))


def download(url: str, version: str = "") -> Path:
    """A local copy of a remote file, beside the copies of its neighbours, fetched once per version."""
    parent, name = url.rsplit("/", 1)
    folder = cache_folder() / "files" / hashlib.sha256(parent.encode()).hexdigest()[:32]
    copy, marker = folder / PurePosixPath(name).name, folder / f".{name}.version"
    if not (copy.exists() and marker.exists() and marker.read_text() == version):
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{unique_name()}.tmp"
        try:
            filesystem(url).get_file(url, str(partial))
            partial.replace(copy)
        finally:
            partial.unlink(missing_ok=True)
        write_atomically(str(marker), version.encode())
    return copy
