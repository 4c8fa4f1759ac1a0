"""What `init` tells its user."""

from dataclasses import dataclass, field


@dataclass
class Remarks:
    """Whole sentences."""

    found: list[str] = field(default_factory=list)
    guessed: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """What it couldn't tell, each with what to do about it."""
    off: list[str] = field(default_factory=list)
    """The steps that aren't on, each with what it needs."""
