"""Local paths and fsspec URLs, behind the few operations that the store needs."""

from __future__ import annotations

import errno
import json
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from stat import S_ISDIR
from typing import TYPE_CHECKING, Any

from posteval.core.errors import InputError
from posteval.core.store.owners import owned_name

if TYPE_CHECKING:
    import fsspec


def is_remote(url: str) -> bool:
    return "://" in url


def filesystem(url: str) -> fsspec.AbstractFileSystem:
    import fsspec  # slow to import, and a run of local files with nothing new never needs it

    if not is_remote(url):
        return fsspec.filesystem("file")
    from posteval.core.store.servers import FileServer

    scheme, _, rest = url.partition("://")
    try:
        if not fsspec.get_filesystem_class(scheme).async_impl:  # the clients of object stores are all asynchronous
            return FileServer(f"{scheme}://{rest.partition('/')[0]}")
        # Other writers change the store, and the trainer the run: a cached listing would hide both.
        return fsspec.filesystem(scheme, use_listings_cache=False)
    except InputError:
        raise
    except (ImportError, ValueError) as error:
        raise InputError(f"{url}: {error}") from None


def exists(url: str) -> bool:
    return filesystem(url).exists(url) if is_remote(url) else os.path.exists(url)  # noqa: PTH110


def isfile(url: str) -> bool:
    return filesystem(url).isfile(url) if is_remote(url) else os.path.isfile(url)  # noqa: PTH113


def isdir(url: str) -> bool:
    return filesystem(url).isdir(url) if is_remote(url) else os.path.isdir(url)  # noqa: PTH112


def names_below(url: str) -> list[str]:
    """The names of what a folder holds, in order. Empty if it isn't there."""
    try:
        paths = filesystem(url).ls(url, detail=False) if is_remote(url) else os.listdir(url)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)


def forget_connections() -> None:
    """After an I/O error. The client of a file server doesn't connect again by itself."""
    from posteval.core.store.servers import FileServer

    FileServer.clear_instance_cache()


def url_of(path: str, beside: str) -> str:
    """The URL of a path from a listing, which an object store gives without its scheme."""
    return path if is_remote(path) else f"{beside.partition('://')[0]}://{path}"


def unique_name() -> str:
    return uuid.uuid4().hex


def read(url: str) -> bytes:
    if is_remote(url):
        return filesystem(url).cat_file(url)
    with open(url, "rb", buffering=0) as file:  # noqa: PTH123 (making a Path takes longer than reading a manifest)
        return file.read()


def write_atomically(url: str, content: bytes, *, durable: bool = False) -> None:
    """A reader sees the old content or the new, never a part. If it is `durable`, also after a power cut."""
    if is_remote(url):
        filesystem(url).pipe_file(url, content)
        return
    path = Path(url)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{owned_name()}.tmp")
    try:
        partial.write_bytes(content)
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def write_once(url: str, content: bytes) -> bool:
    """Write a file unless it exists, and say whether it was written. Of two writers, exactly one does."""
    try:
        if is_remote(url):
            filesystem(url).pipe_file(url, content, mode="create")
        else:
            Path(url).parent.mkdir(parents=True, exist_ok=True)
            with Path(url).open("xb") as file:
                file.write(content)
            sync(Path(url), Path(url).parent)
    except FileExistsError:
        return False
    except OSError:
        # Each S3 server words a lost conditional write in its own way, and s3fs knows only one of them.
        if is_remote(url) and exists(url):
            return False
        raise
    return True


def sync(*paths: Path) -> None:
    """Wait until these files, or the names in these folders, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some network mounts can't
                raise
        finally:
            os.close(descriptor)


def details(url: str) -> dict[str, Any]:
    """A file's "type" and "size", and what tells its versions apart."""
    if is_remote(url):
        return filesystem(url).info(url)
    stat = os.stat(url)  # noqa: PTH116
    # The change time catches an edit whose modification time was put back, as `cp -p` and rsync do.
    changed = f"{stat.st_mtime_ns}/{stat.st_ctime_ns}"
    kind = "directory" if S_ISDIR(stat.st_mode) else "file"
    return {"type": kind, "size": stat.st_size, "mtime": changed, "ctime": stat.st_ctime}


def stamp_of(info: Mapping[str, Any]) -> str:
    version = next((info[key] for key in ("ETag", "etag", "mtime", "modify", "created") if key in info), "")
    return f"{info['size']}/{version}"


def modified(url: str) -> float:
    """When a file was last written, by the clock of the machine that keeps it."""
    return _changed(url, details(url)) if is_remote(url) else Path(url).stat().st_mtime


@dataclass(frozen=True)
class Entry:
    size: int
    changed: float
    """In seconds since the epoch."""


def files_below(url: str) -> dict[str, Entry]:
    """Every file in a folder, by its path there; or the one file, under "". Links to folders aren't followed."""
    if is_remote(url):
        found = {url_of(path, url): info for path, info in filesystem(url).find(url, detail=True).items()}
        if found == {url: {}}:  # fsspec lists a lone file on a file server without its details
            found[url] = details(url)
        return {
            file.removeprefix(url).lstrip("/"): Entry(info["size"], _changed(file, info))
            for file, info in found.items()
            if info.get("type") == "file" and not file.endswith("/")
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


def _changed(url: str, info: dict[str, Any]) -> float:
    if "modify" in info:  # FTP's
        return datetime.strptime(info["modify"][:14], "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp()
    when = info.get("LastModified") or info.get("mtime")
    return (when if isinstance(when, datetime) else filesystem(url).modified(url)).timestamp()


def cache_folder() -> Path:
    """This machine's copies of remote files. Safe to delete while nothing runs."""
    # Path.expanduser raises for a user with no home, as in some containers.
    default = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "~/.cache")), "posteval")  # noqa: PTH111
    return Path(os.environ.get("POSTEVAL_CACHE", default))


def remembered(name: str, work_out: Callable[[], list[Any]]) -> list[Any]:
    """Call `work_out` once, and keep its result as JSON in this machine's cache, under `name`.

    A saved result is never refreshed, so `name` must hold a hash of everything that the result depends on.
    """
    memo = cache_folder() / f"{name}.json"
    with suppress(OSError, ValueError):
        return json.loads(memo.read_bytes())
    answer = work_out()
    with suppress(OSError):
        write_atomically(str(memo), json.dumps(answer).encode())
    return answer
