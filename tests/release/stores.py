"""Packing the release's runs with their stores, and unpacking them as if they had been made in another folder."""

import hashlib
import io
import json
import tarfile
from pathlib import Path
from urllib.parse import quote

ARCHIVE = Path(__file__).with_name("stores.tar.xz")
STORE = "posteval-out"
PLACEHOLDER = b"@FOLDER@"


def pack(folder):
    """Every run in the folder, without the page (it is 5 MB), and with a placeholder for the folder."""
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(folder.rglob("*")):
            if path.is_dir() or path.name == "report.html" or "__pycache__" in path.parts:
                continue
            content = path.read_bytes()
            if path.name == "manifest.json":
                content = json.dumps(json.loads(content) | {"host": "host", "pid": 1}).encode()
            if path.suffix in (".json", ".md"):
                content = content.replace(bytes(folder), PLACEHOLDER)
            member = tarfile.TarInfo(str(path.relative_to(folder)))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def unpack(name, folder):
    """One run with its checkpoints, configuration and store. Returns the run's folder."""
    folder = folder.resolve()
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            if member.name.startswith(f"{name}/"):
                path = folder / member.name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read().replace(PLACEHOLDER, bytes(folder)))

    # The release names these files by a hash of the location that they describe.
    store = folder / name / STORE
    for path in list(store.glob("checkpoints/*.json")):
        checkpoint = json.loads(path.read_bytes())["checkpoint"]
        path.rename(path.with_name(f"{quote(checkpoint['name'], safe='')}-{_hash(checkpoint['url'])[:8]}.json"))
    for path in list(store.glob("configurations/*.json")):
        path.rename(path.with_name(f"{_hash(json.loads(path.read_bytes())['configuration'])[:32]}.json"))
    return folder / name


def _hash(location):
    return hashlib.sha256(json.dumps(location).encode()).hexdigest()
