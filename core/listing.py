"""Several names in one sentence."""

from collections.abc import Sequence


def listed(items: Sequence[str], most: int | None = None, joint: str = "and") -> str:
    """As in "a, b and c", or "a, b and 3 more" if there are over `most`."""
    named = list(items[:most])
    if len(items) > len(named):
        named.append(f"{len(items) - len(named):,} more")
    return f"{', '.join(named[:-1])} {joint} {named[-1]}" if named[1:] else "".join(named)


def first_few(items: Sequence[str], most: int) -> str:
    """Like `listed`, but a list that fits has commas only: "a, b, c". A longer one ends as in "a, b and 3 more"."""
    return listed(items, most) if len(items) > most else ", ".join(items)
