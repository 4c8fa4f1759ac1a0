"""Cheap ways to run the command, for tests that are not about its process or its embedded server."""

import atexit
import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from unittest import mock

from posteval.cli.main import main
from posteval.core.config import load_config
from posteval.core.engine.gc import find_garbage, remove
from posteval.core.engine.planning import make_plan
from posteval.flows.server import LocalServer


def posteval_here(*arguments):
    """The command, in this process. What it logs goes to `caplog`. Give it `--in-process` where it has work to do."""
    command, code = ["posteval", *map(str, arguments)], 0
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    with mock.patch.object(sys, "argv", command), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as ended:
            code = ended.code
    return subprocess.CompletedProcess(command, code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


@cache
def shared_server():
    """One Prefect server for all the tests in this process. Embedded servers reuse its migrated database."""
    with mock.patch.dict("os.environ", PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL="0.2"):
        server = LocalServer()
    atexit.register(server.process.kill)
    return server


def on_shared_server():
    """The environment for a command whose flow is to run there."""
    shared_server().wait()
    return {"PREFECT_API_URL": shared_server().url}


def collect(config):
    """Collect the store's garbage. Returns why each item was removed, by its path in the store."""
    plan = make_plan(load_config(config))
    return {item.url.removeprefix(f"{plan.store.url}/"): item.why for item in remove(plan.store, find_garbage(plan))}
