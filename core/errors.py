"""The errors that posteval explains to its user, without a traceback. Each says where, what, and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches

from posteval.core.listing import first_few


class PostevalError(Exception):
    """Work that can't finish, for a reason that the message states. Never retried."""


class InputError(PostevalError, ValueError):
    """A file or a setting is wrong."""


class IncompleteError(InputError):
    """A checkpoint is only partly there: still being written, cut short, or being deleted."""


class BadRowError(InputError):
    """One of the rows given to a function is wrong. Its caller knows which file and line that row is."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem

    def __str__(self) -> str:
        return f"row {self.row}: {self.problem}"


class StoreError(PostevalError):
    """The store can't be read or written."""


def suggest(name: str, known: Iterable[str], *, most: int = 3) -> str:
    """A sentence for a name that isn't among `known`: the nearest ones, or else what there is."""
    names = list(known)
    folded = {candidate.lower(): candidate for candidate in names}
    if close := get_close_matches(name.lower(), folded, n=most):
        return f"Did you mean {' or '.join(repr(folded[match]) for match in close)}?"
    if not names:
        return "There are none."
    return f"Choose from {first_few(list(map(repr, names)), 12)}."
