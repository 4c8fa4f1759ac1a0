"""Worker processes for users' reward functions.

A process can be killed when its function hangs, prints without end or eats memory. It can crash without taking the
run along, and it gives the function a main thread, which SIGALRM needs. Workers are plain subprocesses:
multiprocessing would import the caller's script again, and is barred inside Dask's daemonic workers.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from posteval.core.errors import InputError
from posteval.core.rewards.calling import Call, Caller, FailedCall, Outcome
from posteval.core.rewards.conventions import Rows
from posteval.core.rewards.limits import Limits, ProcessTree, Watch
from posteval.core.user_code import ANY_KEYWORD, UserFunction

IMPORT_SECONDS = 600
WATCH_SECONDS = 0.05
KEPT_OUTPUT_BYTES = 2_000
MOST_IDLE = 16


class Worker:
    """One function in one process, which starts when it is first needed, and again after it was stopped."""

    def __init__(self, function: UserFunction, call: Call) -> None:
        self.function, self.call = function, call
        self.process: subprocess.Popen[bytes] | None = None
        self.parameters: list[str] = []
        """The function's, once it has started."""

    def start(self, limits: Limits) -> None:
        if self.process is not None and self.process.poll() is None:
            return
        self.stop()
        self.connection, theirs = Pipe()
        self.output, their_output = os.pipe()
        with theirs, os.fdopen(their_output, "wb") as printing:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=printing,
                stderr=printing,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.processes = ProcessTree(self.process.pid)
        reply = self._ask((self.function, self.call), Limits(IMPORT_SECONDS, limits.memory_gb))
        if isinstance(reply, FailedCall):
            reply = InputError(f"{self.function} can't be imported: {reply.error}")
        if isinstance(reply, InputError):
            self.stop()
            raise reply
        self.parameters = reply

    def score(self, rows: Rows, limits: Limits) -> list[Outcome] | FailedCall:
        self.start(limits)
        reply = self._ask(rows, limits)
        if isinstance(reply, InputError):
            raise InputError(f"{self.function} can't be called: {reply}")
        return reply

    def stop(self) -> None:
        if self.process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)  # its own group: what the function started goes too
            self.process.wait()
            self.connection.close()
            os.close(self.output)
            self.process = None

    def _ask(self, request: object, limits: Limits) -> Any:
        assert self.process is not None
        watch, printed, last_printed = Watch(self.processes, limits), 0, b""
        sources: list[Any] = [self.connection, self.output]
        try:
            self.connection.send(request)
            while not (reason := watch.exceeded(printed)):
                ready = wait(sources, WATCH_SECONDS)
                if self.output in ready:
                    if not (chunk := os.read(self.output, 1 << 20)):
                        sources.remove(self.output)
                    printed, last_printed = printed + len(chunk), (last_printed + chunk)[-KEPT_OUTPUT_BYTES:]
                if self.connection in ready:
                    return self.connection.recv()
                if not ready and self.process.poll() is not None:  # a child of its own holds the connection open
                    raise EOFError
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
            if wait([self.output], 0):
                last_printed = (last_printed + os.read(self.output, 1 << 20))[-KEPT_OUTPUT_BYTES:]
            reason = f"{last_printed.decode(errors='replace')}\n{_crash(self.process.returncode)}"
        self.stop()
        return FailedCall(reason.strip(), stopped=True)


def _crash(status: int | None) -> str:
    if status == -signal.SIGKILL:
        return "Crash: its process was killed, most likely because the machine ran out of memory"
    return f"Crash: its process ended with status {status}"


_idle: list[Worker] = []
_lock = threading.Lock()


@contextmanager
def worker_for(function: UserFunction, call: Call) -> Iterator[Worker]:
    """Workers are kept between checkpoints, since importing a reward often costs more than scoring one."""
    with _lock:
        alike = (w for w in _idle if (w.function, w.function.file, w.call) == (function, function.file, call))
        worker = next(alike, None) or Worker(function, call)
        if worker in _idle:
            _idle.remove(worker)
    try:
        yield worker
    except BaseException:
        worker.stop()
        raise
    with _lock:
        _idle.append(worker)
        if len(_idle) > MOST_IDLE:
            _idle.pop(0).stop()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.pop().stop()


def _serve(connection: Connection) -> None:
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
    with suppress(OSError):  # where memory runs out first, Linux then kills this process, and not the run or a trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    function, call = connection.recv()
    try:
        caller = Caller(function.load(), call)
    except InputError as error:
        connection.send(InputError(str(error)))
        return
    connection.send([ANY_KEYWORD if p.kind is p.VAR_KEYWORD else name for name, p in caller.parameters.items()])
    with suppress(EOFError):
        while True:
            try:
                connection.send(caller.score(connection.recv()))
            except InputError as error:
                connection.send(InputError(str(error)))


def _die_with(parent: int) -> None:
    """A hung function would otherwise outlive a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
