"""A tiny training run, and real servers and processes on loopback that end with the tests."""

import json
import os
import random
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
from operations.support import shared_server

from helpers import write_config, write_jsonl
from posteval.core.engine.requests import Request
from posteval.core.engine.sweep import plan_sweep
from posteval.flows.server import using

DEADLINE = 300
PROMPTS, ROLLOUTS = 12, 4
CONFIG = """
name = "Toy run"
store = "{store}"
[checkpoints]
glob = "{glob}"
[[rewards]]
name = "correct"
use = "math.numeric"
{more}
[execution]
workers = 2
retry_seconds = 0.01
{execution}
"""
# It tells the test which process is in it, and holds that process for as long as the test wants.
GATED_REWARD = """
import os, pathlib, time

HERE = pathlib.Path({folder!r})

def gated(completions, **_):
    if any("hang" in text for text in completions):
        time.sleep(3600)
    if (HERE / "gate").exists() and any("wait" in text for text in completions):
        (HERE / f"entered-{{os.getppid()}}").touch()
        while (HERE / "gate").exists():
            time.sleep(0.05)
    return [len(text) % 3 for text in completions]
"""


def wait_until(condition, what="the condition"):
    deadline, pause = time.monotonic() + DEADLINE, 0.01
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if result := condition():
                return result
        time.sleep(pause)
        pause = min(2 * pause, 0.25)
    pytest.fail(f"Gave up waiting for {what}.")


class Run:
    """Checkpoints of two shards each, whose share of right answers is known."""

    COVARIANCE = '[covariance]\nendpoints = "endpoints.npy"\n'
    GATED = '[[rewards]]\nname = "gated"\nuse = "gated.py:gated"\ntimeout = 600\n'

    def __init__(self, folder):
        self.folder, self.store, self.right = folder, folder / "out", {}
        self.config = self.configure()
        (folder / "gated.py").write_text(GATED_REWARD.format(folder=str(folder)))

    def configure(self, more="", execution="", store="out", glob="run/checkpoint-*"):
        return str(write_config(self.folder, CONFIG.format(more=more, execution=execution, store=store, glob=glob)))

    def save(self, *steps, ranks=2, accuracy=0.5, says="", name="checkpoint-{}"):
        for step in steps:
            folder, rng = self.folder / "run" / name.format(step), random.Random(f"{self.folder.name}{step}")
            right = [rng.random() < accuracy for _ in range(PROMPTS * ROLLOUTS)]
            rows = [
                {"sample_id": f"q{row // ROLLOUTS:02}", "gt": "7"}
                | {"output_text": f"{says * (row == 0)}{'m' * rng.randrange(40)} it is {7 if ok else 8}"}
                for row, ok in enumerate(right)
            ]
            half = len(rows) // 2
            for rank in range(ranks):
                write_jsonl(folder / f"rank_{rank}.jsonl", rows[rank * half : (rank + 1) * half])
            np.save(folder / "endpoints.npy", np.random.default_rng(step).normal(size=(len(rows), 8)).astype("f4"))
            self.right[name.format(step)] = pytest.approx(sum(right) / len(right))
        return folder

    def close_gate(self):
        (self.folder / "gate").touch()

    def open_gate(self):
        (self.folder / "gate").unlink(missing_ok=True)

    def held_at_gate(self):
        """The id of a process whose reward waits there."""
        return int(wait_until(lambda: next(self.folder.glob("entered-*"), None), "the reward").name.split("-")[1])

    def sweep(self, config=None, **request):
        """The whole sweep in this thread, without Prefect. Returns the summary."""
        sweep = plan_sweep(config or self.config, Request(**request))
        sweep.publisher.remember()
        for job in sweep.backlog.jobs:
            sweep.backlog.plan.store.make(job)
        return sweep.publisher.publish(replan=True).summary

    def undisturbed(self, more=""):
        """The results of the run as it is now, from a store of its own."""
        config = self.folder / "undisturbed.toml"
        config.write_text(CONFIG.format(more=more, execution="", store="undisturbed", glob="run/checkpoint-*"))
        return self.results(self.sweep(str(config)))

    def published(self):
        return json.loads((self.store / "summary.json").read_text())

    def manifests(self, kind="*"):
        files = self.store.glob(f"artifacts/{kind}/*/manifest.json")
        return {str(file.parent.relative_to(self.store)): json.loads(file.read_text()) for file in files}

    def files(self):
        return {path: path.read_bytes() for path in self.store.rglob("*") if path.is_file()}

    @staticmethod
    def results(summary):
        """All of a summary but its paths."""
        entries = [{k: v for k, v in entry.items() if k != "artifacts"} for entry in summary["checkpoints"]]
        return entries, summary["findings"], summary["verdict"]

    @staticmethod
    def accuracy(summary):
        return {e["name"]: e["metrics"]["reward/correct"]["value"] for e in summary["checkpoints"] if e["metrics"]}

    @staticmethod
    def statuses(summary):
        return {entry["name"]: entry["status"] for entry in summary["checkpoints"]}


class Processes:
    """Each in a process group of its own, with its output in a file, and all ended with the test."""

    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, *arguments, env=None, **options):
        log = self.folder / f"process-{len(self.started)}.log"
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"} | (env or {})
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        with log.open("w") as output:
            process = subprocess.Popen(
                list(map(str, arguments)),
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )
        process.output = log.read_text
        self.started.append(process)
        return process

    def module(self, *arguments, **options):
        return self.start(sys.executable, "-m", *arguments, **options)

    def posteval(self, *arguments, **options):
        # A job that a shell started in the background hands down an ignored Ctrl-C.
        return self.module("posteval.cli.main", *arguments, preexec_fn=_heed_interrupts, **options)

    def stop(self):
        for process in reversed(self.started):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait(60)
            print(f"--- {' '.join(process.args[1:])}\n{process.output()[-4000:]}")

    @staticmethod
    def free_port():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return listener.getsockname()[1]


def _heed_interrupts():
    signal.signal(signal.SIGINT, signal.default_int_handler)


class Api:
    def __init__(self, url):
        self.url, self.env = url, {"PREFECT_API_URL": url}

    def get(self, path):
        return self._ask("GET", path)

    def post(self, path, **body):
        return self._ask("POST", path, json=body)

    def _ask(self, method, path, **options):
        no_certificates = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them takes longer than a request
        answer = httpx.request(method, f"{self.url}/{path}", timeout=DEADLINE, verify=no_certificates, **options)
        return answer.raise_for_status().json()

    def flow_runs(self, flow, config):
        """Those that have started, oldest first."""
        flows, started = {"name": {"any_": [f"posteval-{flow}"]}}, {"start_time": {"is_null_": False}}
        runs = self.post("flow_runs/filter", flows=flows, flow_runs=started, sort="START_TIME_ASC")
        return [run for run in runs if run["parameters"]["config"] == config]

    def task_runs(self, *flow_runs):
        return self.post("task_runs/filter", flow_runs={"id": {"any_": [run["id"] for run in flow_runs]}})

    def events(self, store):
        """Newest first: a page holds 50, and earlier tests have used the server too."""
        events = self.post("events/filter", filter={"event": {"prefix": ["posteval."]}, "order": "DESC"})["events"]
        return [event for event in events if event["payload"]["report"].startswith(str(store))]


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path)
    yield run
    run.open_gate()


@pytest.fixture
def other_run(tmp_path):
    return Run(tmp_path / "other")


@pytest.fixture
def processes(tmp_path_factory):
    processes = Processes(tmp_path_factory.mktemp("processes"))
    yield processes
    processes.stop()


@pytest.fixture(scope="module")
def module_processes(tmp_path_factory):
    processes = Processes(tmp_path_factory.mktemp("processes"))
    yield processes
    processes.stop()


@pytest.fixture(scope="session")
def until():
    return wait_until


@pytest.fixture(scope="session")
def api_at():
    return Api


@pytest.fixture
def api():
    """The server that the tests share. Flows that are called in the test run against it."""
    with using(shared_server()):
        yield Api(shared_server().url)
