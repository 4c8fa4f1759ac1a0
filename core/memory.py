"""How much memory there is."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


@cache
def machine_bytes() -> int:
    """The machine's memory, or a container's share of it."""
    total: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # "max" where there is no limit
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
