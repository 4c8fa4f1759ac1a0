"""Which sections are held out. It depends on their ids and the seed alone, so a trainer can apply it too."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any, TypeVar

from posteval.core.errors import InputError

T = TypeVar("T")


def section_rank(section_id: str, seed: int = 0) -> str:
    """The hash that orders sections: the lowest are held out."""
    return sha256(f"{seed}\0{section_id}".encode()).hexdigest()


def content_id(text: str) -> str:
    """The id of a section that has none."""
    return sha256(text.strip().encode()).hexdigest()[:16]


def require_fraction(frac: float) -> float:
    if not 0 < frac < 1:
        raise InputError(f"frac must be above 0 and below 1, not {frac}. For 5% of the corpus, write 0.05.")
    return frac


def slice_size(sections: int, frac: float) -> int:
    return max(1, int(sections * frac + 0.999))


def build_retention_slice(
    sections: Iterable[T], frac: float = 0.05, seed: int = 0, *, threshold: str | None = None
) -> list[T]:
    """The held-out sections, in rank order. A section is an id, or a mapping or object with a `section_id`.

    A first slice is the lowest-ranked `frac` of the distinct ids. A larger corpus would push some of those
    out, so freeze it: pass its last member's `section_rank` as the `threshold` from then on.
    """
    require_fraction(frac)
    ranked = [(section_rank(_id_of(section, row), seed), section) for row, section in enumerate(sections, 1)]
    if not ranked:
        raise InputError("The corpus is empty, so there is nothing to hold out.")
    ranked.sort(key=lambda entry: entry[0])
    if threshold is None:
        ranks = list(dict.fromkeys(rank for rank, _ in ranked))
        threshold = ranks[slice_size(len(ranks), frac) - 1]
    return [section for rank, section in ranked if rank <= threshold]


def retention_delta(*, current_retention_loss: float | None, previous_retention_loss: float | None) -> float | None:
    """Above 0 where the loss rose. None if either loss is missing, as None or NaN."""
    if current_retention_loss is None or previous_retention_loss is None:
        return None
    delta = current_retention_loss - previous_retention_loss
    return delta if delta == delta else None


def _id_of(section: Any, row: int) -> str:
    found = section.get("section_id") if isinstance(section, Mapping) else getattr(section, "section_id", section)
    if isinstance(found, bool) or not (isinstance(found, str) or hasattr(found, "__index__")):
        raise InputError(f"Section {row} has no id. Give a string, or a record with a `section_id`.")
    return str(found)
