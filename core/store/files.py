"""Local paths and fsspec URLs, behind the few operations that the store needs."""

import hashlib
import os
import uuid
from pathlib import Path, PurePosixPath

import fsspec

from posteval.core.errors import InputError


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
    partial = path.with_name(f".{unique_name()}.tmp")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
