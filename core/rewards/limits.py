"""How much time, output and memory one call of a reward function may take."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from posteval.core.memory import machine_bytes

GB = 1 << 30
MOST_PRINTED_BYTES = 64 << 20
MEMORY_CHECK_SECONDS = 0.05
LIST_CHILDREN_SECONDS = 0.5
"""Finding a process's children means reading every process on the machine, so it is done less often."""
NEARLY_FULL = 0.95
"""The share of the machine's memory in use at which a function that is still growing is stopped."""
GROWING_BYTES = 256 << 20


@dataclass(frozen=True)
class Limits:
    timeout: float
    memory_gb: float | None = None
    """For the worker and the processes that it starts. None: half of the machine's."""


class ProcessTree:
    """A worker and the processes that it has started. They may outlast a call, as a pool's do."""

    def __init__(self, pid: int) -> None:
        self.pid, self.listed = pid, -math.inf
        self.children: list[psutil.Process] = []

    def resident_bytes(self) -> int:
        used, now = 0, time.monotonic()
        with suppress(psutil.Error):
            worker = psutil.Process(self.pid)
            used = worker.memory_info().rss
            if now - self.listed >= LIST_CHILDREN_SECONDS:
                self.children, self.listed = worker.children(recursive=True), now
        for child in self.children:
            with suppress(psutil.Error):  # it may have ended since
                # Not RSS: the processes of a forked pool share most of theirs with the worker.
                used += child.memory_full_info().uss
        return used


class Watch:
    """One call, from when it was sent. Memory is looked at only once a call has taken a while, as most are quick."""

    def __init__(self, processes: ProcessTree, limits: Limits) -> None:
        self.processes, self.limits = processes, limits
        self.started = self.checked = time.monotonic()
        self.first_memory: int | None = None

    def exceeded(self, printed: int) -> str | None:
        """Why the call must be stopped, if it must."""
        now = time.monotonic()
        if printed > MOST_PRINTED_BYTES:
            return f"Too much output: it printed more than {MOST_PRINTED_BYTES >> 20} MiB in one call"
        if now - self.started > self.limits.timeout:
            return f"Timeout: no result within {self.limits.timeout:g} s"
        if now - self.checked < MEMORY_CHECK_SECONDS:
            return None
        self.checked = now
        return self._memory_exceeded()

    def _memory_exceeded(self) -> str | None:
        used = self.processes.resident_bytes()
        self.first_memory = self.first_memory or used
        most = self.limits.memory_gb * GB if self.limits.memory_gb else machine_bytes() / 2
        if used > most:
            return f"Too much memory: it took more than {most / GB:.3g} GB. If it needs that, raise `memory_gb`"
        if used - self.first_memory > GROWING_BYTES and psutil.virtual_memory().percent > 100 * NEARLY_FULL:
            return f"Too much memory: it had taken {used / GB:.3g} GB when the machine was about to run out"
        return None
