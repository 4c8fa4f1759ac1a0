"""The demo's folder. It deletes nothing, and writes only in a folder that it found empty or made itself."""

from itertools import count
from pathlib import Path

from posteval.core.errors import InputError

MARKER = ".posteval-demo"


def claim(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / MARKER).exists() and any(folder.iterdir()):
            raise InputError(f"{folder} holds files that aren't the demo's. Name a new or empty folder.")
        (folder / MARKER).write_text("`posteval demo` made this folder, and may write here again.\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"The demo can't write to {folder}: {error.strerror}. Name another folder.") from None


def write_keeping(path: Path, text: str) -> Path | None:
    """Write a file that users are invited to edit. Where a different one is there, returns what it is renamed to."""
    kept = None
    if path.exists() and path.read_bytes() != text.encode():
        kept = next(name for n in count(1) if not (name := path.with_suffix(f".{n}{path.suffix}")).exists())
        path.rename(kept)
    path.write_bytes(text.encode())
    return kept
