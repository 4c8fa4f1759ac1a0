import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from posteval.core.errors import InputError
from posteval.core.models import commands
from posteval.core.models.commands import arguments_of, check_command, started

PYTHON = [sys.executable, "-S", "-c"]
WITH_A_CHILD = (
    "import os, signal, subprocess, time; signal.signal(signal.SIGTERM, signal.{handler});"
    "print(os.getpid(), subprocess.Popen(['sleep', '60']).pid, flush=True); time.sleep(60)"
)


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_path_is_one_argument_whatever_it_holds():
    path = "my run/it's $(here); {port} \\1 *"
    command = f"""{sys.executable} -c 'import json, sys; print(json.dumps(sys.argv[1:]))' \\
        {{checkpoint}}/actor --port={{port}} '{{"a": 1}}'"""
    with started(arguments_of(command, checkpoint=path, port=81)) as echo:
        assert echo.process.wait(30) == 0
        assert json.loads(echo.log.read_text()) == [f"{path}/actor", "--port=81", '{"a": 1}']


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("merge {checkpoint}", "must contain {output}"),
        ("merge {checkpoint} {output} {outptu}", "{outptu} is not a known placeholder"),
        ("merge '{checkpoint} {output}", "no closing quotation"),
        ("merge {checkpoint} {output} && ls", "without a shell"),
        ("A=1 merge {checkpoint} {output}", "env A=1"),
    ],
)
def test_a_wrong_command_is_explained(command, problem):
    with pytest.raises(ValueError, match=problem):
        check_command(command, ["checkpoint", "output"])


def test_a_failure_tells_the_status_and_the_last_output():
    script = "[print('line', n, flush=True) for n in range(999)]; raise SystemExit('no' + ' luck')"
    with started([*PYTHON, script]) as command:
        failure = command.failure()
    assert "status 1" in failure and failure.endswith("line 998\nno luck") and "line 900" not in failure
    with pytest.raises(InputError, match=r"can't be started.*no-such-program"), started(["no-such-program"]):
        pass


def test_a_failure_tells_a_cause_that_is_far_above_the_last_output():
    script = (
        "print('(worker 7) Value' + 'Error: no room for the cache'); print('  a frame\\n' * 500); print('see above')"
    )
    with started([*PYTHON, script]) as command:
        failure = command.failure()
    assert "\nValueError: no room for the cache\n" in failure and failure.endswith("see above")


def test_leaving_ends_a_command_that_ignores_the_request_and_its_children(monkeypatch):
    monkeypatch.setattr(commands, "GRACE_SECONDS", 0.2)
    with pytest.raises(KeyError), started([*PYTHON, WITH_A_CHILD.format(handler="SIG_IGN")]) as command:
        pids = soon(lambda: command.log.read_text().split())
        raise KeyError
    assert len(pids) == 2 and soon(lambda: all(map(has_ended, pids)))


def test_a_command_ends_when_posteval_is_killed():
    script = f"""
import os, time
from posteval.core.models.commands import started
with started({[*PYTHON, WITH_A_CHILD.format(handler="SIG_DFL")]!r}) as command:
    while not command.log.read_text().endswith("\\n"):
        time.sleep(0.02)
    print(command.log, command.log.read_text(), flush=True)
    os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    log, *pids = done.stdout.split()
    assert len(pids) == 2 and soon(lambda: all(map(has_ended, pids)) and not Path(log).exists())
