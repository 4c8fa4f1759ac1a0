"""Names that say which process made a file, so that one in use can be told from one that was abandoned."""

import hashlib
import os
import re
import socket
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

OWNED = re.compile(r"(?P<machine>[0-9a-f]{8})-(?P<pid>[0-9]{1,9})-[0-9a-f]{32}")
ABANDONED_AFTER_SECONDS = 24 * 3600


def own_prefix() -> str:
    return f"{_machine()}-{os.getpid()}-"


def owned_name() -> str:
    return own_prefix() + uuid.uuid4().hex


def is_abandoned(name: str, changed: float) -> bool:
    """Whether its process has ended. Of one on another machine, all that is known is when it last wrote."""
    owner = OWNED.match(name)
    if not owner or owner["machine"] != _machine():
        return time.time() - changed > ABANDONED_AFTER_SECONDS
    try:
        os.kill(int(owner["pid"]), 0)
    except ProcessLookupError:
        return True
    except PermissionError:  # another user's
        pass
    return False


@cache
def _machine() -> str:
    """Where a process id means one process: containers may share a host name, but not their process ids."""
    marks = [socket.gethostname()]
    with suppress(OSError):
        marks += [str(Path("/proc/self/ns/pid").readlink()), Path("/proc/sys/kernel/random/boot_id").read_text()]
    return hashlib.sha256("".join(marks).encode()).hexdigest()[:8]
