"""Production as the manual sets it up: a Prefect server on PostgreSQL, and a worker for each of two pools."""

import glob
import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from operations.support import posteval_here

from helpers import posteval

pytestmark = pytest.mark.slow


CHECK = '[[checks]]\nmetric = "reward/correct"\nmax_drop = 0.1\n'
NEVER = "0 0 29 2 *"
OFTEN = "* * * * * */5"  # the sixth field is the second
PROMPTLY = {
    "PREFECT_WORKER_QUERY_SECONDS": "1",
    "PREFECT_WORKER_PREFETCH_SECONDS": "0",
    "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.5",
}


@pytest.fixture
def postgres(processes, until):
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)  # noqa: PTH207
    if not found:
        pytest.skip("PostgreSQL is not installed: there is no initdb")
    programs, port = Path(found).resolve().parent, processes.free_port()
    user = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root
    with tempfile.TemporaryDirectory(prefix="posteval-postgres-", ignore_cleanup_errors=True) as data:
        if user:
            shutil.chown(data, **user)
        create = [programs / "initdb", "-D", data, "-U", "prefect", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(create, check=True, capture_output=True, cwd=data, timeout=120, **user)
        server = processes.start(
            programs / "postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", "", "-F", **user
        )
        ready = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port), "-U", "prefect", "-d", "postgres"]
        until(lambda: subprocess.run(ready, timeout=60).returncode == 0, "PostgreSQL")
        yield f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"
        server.send_signal(signal.SIGQUIT)  # an immediate shutdown, which takes its children with it
        server.wait(60)


@pytest.fixture
def production(postgres, processes, until, api_at, tmp_path):
    port = processes.free_port()
    api = api_at(f"http://127.0.0.1:{port}/api")
    api.env |= PROMPTLY | {"PREFECT_HOME": str(tmp_path / "prefect")}
    database = {"PREFECT_SERVER_DATABASE_CONNECTION_URL": postgres}
    processes.module(
        "prefect", "server", "start", "--host", "127.0.0.1", "--port", port, "--no-ui", env=api.env | database
    )
    until(lambda: api.get("health"), "the Prefect server")
    return api


@pytest.fixture
def alerts(production):
    """What the shipped automation sends, through a webhook on loopback."""
    from prefect.blocks.notifications import CustomWebhookNotificationBlock
    from prefect.settings import PREFECT_API_URL, temporary_settings

    received = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as hook, temporary_settings({PREFECT_API_URL: production.url}):
        threading.Thread(target=hook.serve_forever, daemon=True).start()
        content = {"subject": "{{subject}}", "body": "{{body}}"}
        block = CustomWebhookNotificationBlock(name="a", url=f"http://127.0.0.1:{hook.server_port}", json_data=content)
        automation = yaml.safe_load(files("posteval.deployments").joinpath("automation.yaml").read_text())
        automation["actions"][0]["block_document_id"] = str(block.save("alerts"))
        production.post("automations/", **automation)
        yield received
        hook.shutdown()


def start(api, flow, **parameters):
    deployment = api.get(f"deployments/name/posteval-{flow}/toy-run")
    return api.post(f"deployments/{deployment['id']}/create_flow_run", parameters=parameters)["id"]


def test_two_workers_run_the_deployments(run, production, alerts, processes, until):
    api = production

    def ended(run_id):
        def state():
            found = api.get(f"flow_runs/{run_id}")["state"]
            return found["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and found

        return until(state, "the flow run to end")

    def sweeps():
        return [sweep for sweep in api.flow_runs("sweep", run.config) if sweep["state_name"] == "Completed"]

    def worker(pool, *options):
        return processes.module("prefect", "worker", "start", "--pool", pool, *options, env=api.env)

    run.configure(CHECK + run.COVARIANCE, "quiet_seconds = 0\nworker_wait_seconds = 0")
    run.save(0, accuracy=0.9)
    deployed = posteval("deploy", run.config, "--cron", NEVER, env=api.env)
    assert deployed.returncode == 0, deployed.stderr

    # With no worker in the GPU pool, the ad-hoc run says so.
    worker("posteval-cpu")
    state = ended(start(api, "evaluate"))
    assert state["name"] == "Failed"
    assert "The work pool 'posteval-gpu' has had no worker online" in state["message"]

    # The GPU step's failure reaches its parent, and stops no other checkpoint.
    run.configure(CHECK + run.COVARIANCE, 'ready_file = "DONE"\nworker_wait_seconds = 300')
    worker("posteval-gpu", "--limit", 1)
    broken = run.save(10, accuracy=0.9) / "endpoints.npy"
    broken.write_bytes(b"not an array")
    state = ended(start(api, "backfill", every=10))
    assert state["name"] == "Failed"
    assert f"checkpoint-10: {broken}" in state["message"]
    assert api.flow_runs("gpu-step", run.config)[-1]["state_name"] == "Failed"
    assert run.statuses(run.published()) == {"checkpoint-0": "complete", "checkpoint-10": "failed"}

    # The schedule waits for a checkpoint that is being written, and then takes it exactly once.
    shutil.rmtree(broken.parent)
    (run.folder / "run/checkpoint-0/DONE").touch()
    late = run.save(20, ranks=1, accuracy=0.2)
    assert posteval("deploy", run.config, "--cron", OFTEN, env=api.env).returncode == 0
    assert len(api.post("deployments/filter")) == 5
    until(sweeps, "a sweep")
    assert run.statuses(run.published())["checkpoint-20"] == "pending"
    run.save(20, accuracy=0.2)
    (late / "DONE").touch()
    until(lambda: run.statuses(run.published())["checkpoint-20"] == "complete", "the new checkpoint")
    made, so_far = run.manifests(), len(sweeps())
    until(lambda: len(sweeps()) >= so_far + 2, "a further sweep")

    tasks = [task["name"] for task in api.task_runs(*api.flow_runs("sweep", run.config))]
    assert tasks.count("load eval shards: checkpoint-20 (rollouts)") == 1
    assert tasks.count("GPU step: checkpoint-20 (covariance)") == 1
    assert run.manifests() == made
    assert run.accuracy(run.published()) == run.right
    assert {step["work_pool_name"] for step in api.flow_runs("gpu-step", run.config)} == {"posteval-gpu"}
    (alert,) = until(lambda: [a for a in alerts if a["subject"] == "Toy run: check_failed"], "the alert")
    assert "At checkpoint-20, reward/correct changed by" in alert["body"]


def test_deploy_needs_a_server(run):
    refused = posteval_here("deploy", run.config)
    assert refused.returncode == 2
    assert "Set PREFECT_API_URL" in refused.stderr
