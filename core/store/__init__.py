"""The content-keyed store. An artifact exists once its manifest does, and never changes after that."""

import errno
import json
import os
import shutil
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from posteval.core.errors import StoreError
from posteval.core.store.artifacts import FORMAT_VERSION, MANIFEST, Artifact, Draft, Finding, Manifest
from posteval.core.store.files import cache_folder, filesystem, is_remote, write_atomically, write_once
from posteval.core.store.jobs import Job, Note, Stored, fingerprint
from posteval.core.store.owners import own_prefix, owned_name
from posteval.core.store.sources import Source
from posteval.core.version import __version__

__all__ = ["MARKER", "Artifact", "Draft", "Finding", "Job", "Note", "Source", "Store", "Stored", "fingerprint"]

MARKER = "store.json"
LIBRARIES = ("numpy", "pyarrow", "polars", "scipy", "torch", "onnxruntime", "h5py", "transformers")
# Waiting mends none of these.
LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR}


class Store:
    def __init__(self, url: str) -> None:
        self.url = url
        self._finished: dict[str, Artifact] = {}
        self._listed: dict[str, set[str]] | None = None

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        return Store, (self.url,)

    def check(self) -> None:
        """Refuse a store that a later release wrote, before anything touches it."""
        with self._explained():
            version = (self.read_json(MARKER) or {}).get("format_version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise StoreError(
                f"{self.url} has store format {version}, and this posteval knows formats up to "
                f"{FORMAT_VERSION}. Upgrade posteval, or set `store` to another place."
            )

    def create(self) -> None:
        self.check()
        try:
            if self.read_json(MARKER) is None:
                self.write_json(MARKER, {"format_version": FORMAT_VERSION})
        except FileNotFoundError as error:  # a bucket
            raise StoreError(f"Can't make the store at {self.url}: {error}. Create it, or change `store`.") from None

    def find(self, job: Job) -> Artifact | None:
        """The job's artifact, if it is finished and whole."""
        if job.id not in self._finished:
            if self._is_unlisted(f"artifacts/{job.id}"):
                return None
            root = f"{self.url}/artifacts/{job.id}"
            try:
                artifact = Artifact(root, Manifest.model_validate_json(_read(f"{root}/{MANIFEST}")))
                sizes = {} if is_remote(root) else artifact.manifest.files
                if any(artifact.path(name).stat().st_size != size for name, size in sizes.items()):
                    return None
            except (FileNotFoundError, NotADirectoryError, ValidationError):
                return None
            self._finished[job.id] = artifact
        return self._finished[job.id]

    def learn(self, finished: Mapping[str, Artifact]) -> None:
        """Take note of artifacts, by id, that another worker has just made. It saves reading their manifests."""
        self._finished.update(finished)

    def open(self, job: Job) -> Artifact:
        if artifact := self.find(job):
            return artifact
        raise StoreError(f"{self.url} no longer holds the artifact {job.id}. Run again to make it anew.")

    def make(self, job: Job) -> Artifact:
        """The job's artifact: found, or else built and published, after whatever it needs."""
        if artifact := self.find(job):
            return artifact
        if isinstance(job, Stored):
            return self.open(job)
        for need in job.needs:
            self.make(need)
        started = time.perf_counter()
        with self._explained(), self._draft(job) as draft:
            try:
                job.build(self, draft)
            finally:  # a file that went or changed midway is the cause of whatever else was raised
                for source in job.sources:
                    source.require_unchanged()
            self._publish(job, draft, _manifest(job, draft, time.perf_counter() - started))
            shutil.rmtree(draft.parts, ignore_errors=True)
        return self.open(job)

    def read_json(self, name: str) -> Any:
        """One of the store's own small records, or None."""
        if self._is_unlisted(name):
            return None
        try:
            return json.loads(_read(f"{self.url}/{name}"))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise StoreError(f"{self.url}/{name} is damaged ({error}). Restore it, or delete it.") from None

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, indent=1, allow_nan=False).encode())

    def write(self, name: str, content: bytes) -> None:
        with self._explained():
            write_atomically(f"{self.url}/{name}", content)

    def write_once(self, name: str, content: bytes) -> bool:
        """Whether this call was the one that wrote it."""
        with self._explained():
            return write_once(f"{self.url}/{name}", content)

    def names(self, folder: str) -> list[str]:
        """What one of the store's folders holds."""
        url = f"{self.url}/{folder}"
        try:
            paths = filesystem(url).ls(url, detail=False) if is_remote(url) else os.listdir(url)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []
        names = (path.rstrip("/").rpartition("/")[2] for path in paths)
        return sorted(name for name in names if not name.startswith("."))

    @contextmanager
    def listed(self) -> Iterator[None]:
        """Within it, one listing of a folder says what is missing there, where else each would cost a request.
        For looking at much unfinished work, while none is being done here."""
        self._listed = {}
        try:
            yield
        finally:
            self._listed = None

    def _is_unlisted(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if self._listed is None or not folder:
            return False
        if folder not in self._listed:
            self._listed[folder] = set(self.names(folder))
        return name not in self._listed[folder]

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            filesystem(self.url).rm_file(f"{self.url}/{name}")

    @property
    def scratch(self) -> Path:
        """Where drafts are written: inside a local store, so that a rename publishes them."""
        return cache_folder() / "tmp" if is_remote(self.url) else Path(self.url, "tmp")

    def discard_drafts(self) -> None:
        """Those of this process, when it is about to exit without waiting for its jobs."""
        for folder in self.scratch.glob(f"{own_prefix()}*"):
            with suppress(OSError):  # renamed first, so that a job which is still running can't publish half of it
                shutil.rmtree(folder.rename(self.scratch / owned_name()))

    @contextmanager
    def _draft(self, job: Job) -> Iterator[Draft]:
        folder = self.scratch / owned_name()
        folder.mkdir(parents=True)
        try:
            yield Draft(folder, parts=self.scratch / f"parts-{job.kind}-{job.key}")
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _publish(self, job: Job, draft: Draft, manifest: Manifest) -> None:
        root = f"{self.url}/artifacts/{job.id}"
        if is_remote(root):
            manifest.folder = draft.folder.name
            for name in manifest.files:
                filesystem(root).put_file(str(draft.path(name)), f"{root}/{manifest.folder}/{name}")
            content = manifest.model_dump_json(indent=1).encode()
            if not write_once(f"{root}/{MANIFEST}", content) and not self.find(job):
                write_atomically(f"{root}/{MANIFEST}", content)  # what was there is damaged
            return
        draft.path(MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
        Path(root).parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.folder.rename(root)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            # Either another writer came first, and its result is as good, or what is there is damaged.
            if not self.find(job):
                shutil.rmtree(root, ignore_errors=True)
                draft.folder.rename(root)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in LASTING and not isinstance(error, PermissionError | FileExistsError):
                raise
            raise StoreError(
                f"Can't write to the store at {self.url}: {error}. What it holds is intact. "
                "Free space or fix its permissions, or set `store` to another place, and run again."
            ) from None


def _read(url: str) -> bytes:
    return filesystem(url).cat_file(url) if is_remote(url) else Path(url).read_bytes()


def _manifest(job: Job, draft: Draft, seconds: float) -> Manifest:
    import pyarrow.parquet as pq

    files = sorted(draft.folder.iterdir())
    return Manifest(
        kind=job.kind,
        key=job.key,
        inputs=job.inputs,
        files={file.name: file.stat().st_size for file in files},
        rows={
            file.name: draft.rows.get(file.name) or pq.read_metadata(file).num_rows
            for file in files
            if file.suffix == ".parquet"
        },
        facts=draft.facts,
        metrics=draft.metrics,
        findings=draft.findings,
        notes=draft.notes,
        libraries={"posteval": __version__} | {n: _version(n) for n in LIBRARIES if n in sys.modules},
        device=draft.device,
        host=socket.gethostname(),
        pid=os.getpid(),
        seconds=round(seconds, 4),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
    )


@cache
def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # onnxruntime-gpu installs `onnxruntime`
        return str(getattr(sys.modules[library], "__version__", "unknown"))
