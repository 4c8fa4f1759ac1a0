"""Worker processes for users' reward functions.

A process can be killed when a function hangs, survives as ours does not if it crashes, and gives it a main
thread, which SIGALRM needs. Workers are plain subprocesses: multiprocessing would import the caller's script
again, and is barred inside Dask's daemonic workers.
"""

import atexit
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from posteval.core.errors import InputError
from posteval.core.rewards.calling import Call, Caller, Outcome, Rows, part
from posteval.core.user_code import UserFunction

IMPORT_SECONDS = 600
MOST_IDLE = 16


class Stopped(Exception):
    """The worker hung or died, and is gone."""


class Worker:
    """One function in one process, which starts when it is first needed, and again after it was stopped."""

    def __init__(self, function: UserFunction, call: Call) -> None:
        self.function, self.call = function, call
        self.process: subprocess.Popen[bytes] | None = None
        self.takes_one_row = False

    def score(self, rows: Rows, timeout: float) -> Iterator[Outcome]:
        count = len(rows["completion"])
        if self.process is None or self.process.poll() is not None:
            self._start()
        try:
            yield from self._ask(rows, timeout)
        except Stopped as stopped:
            if count == 1:
                yield Outcome(error=str(stopped), stopped=True)
                return
            for index in range(count):  # find the row to blame
                yield from self.score(part(rows, [index]), timeout)

    def stop(self) -> None:
        if self.process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)  # its own group: what the function started goes too
            self.process.wait()
            self.connection.close()
            self.errors.close()
            self.process = None

    def _start(self) -> None:
        self.stop()
        self.connection, theirs = Pipe()
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self.errors,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            reply = self._ask((self.function, self.call), IMPORT_SECONDS)
        except Stopped as stopped:
            reply = f"{self.function} can't be imported: {stopped}"
        if isinstance(reply, str):
            self.stop()
            raise InputError(reply)
        self.takes_one_row = reply

    def _ask(self, request: object, timeout: float) -> Any:
        assert self.process is not None
        try:
            self.connection.send(request)
            if self.connection.poll(timeout):
                return self.connection.recv()
            reason = f"Timeout: no result within {timeout:g} s"
        except (EOFError, OSError):
            status = self.process.wait()
            self.errors.seek(max(0, self.errors.seek(0, os.SEEK_END) - 2_000))
            reason = f"{self.errors.read().decode(errors='replace')}\nCrash: its process ended with status {status}"
        self.stop()
        raise Stopped(reason.strip())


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
    function, call = connection.recv()
    try:
        caller = Caller(function.load(), call)
    except InputError as error:
        connection.send(str(error))
        return
    connection.send(caller.takes_one_row)
    with suppress(EOFError):
        while True:
            connection.send(caller.score(connection.recv()))


def _die_with(parent: int) -> None:
    """A hung function would otherwise outlive a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
