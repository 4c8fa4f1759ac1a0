"""Several names in one sentence."""

from collections.abc import Sequence


def listed(items: Sequence[str], most: int | None = None, joint: str = "and") -> str:
    """As in "a, b and c", or "a, b and 3 more" if there are over `most`."""
    named = list(items[:most])
    if len(items) > len(named):
        named.append(f"{len(items) - len(named):,} more")
    return f"{', '.join(named[:-1])} {joint} {named[-1]}" if named[1:] else "".join(named)


def first_few(items: Sequence[str], most: int) -> str:
    """For identifiers, among which an "and" could pass for a name: "a, b, c", or "a, b and 3 more"."""
    return listed(items, most) if len(items) > most else ", ".join(items)
