"""`posteval serve`, with the Prefect server that it starts."""

import signal
import socket

import httpx
import pytest

from posteval.core.errors import InputError
from posteval.flows.server import LocalServer

pytestmark = pytest.mark.slow


def test_it_evaluates_a_checkpoint_that_appears_and_stops_cleanly(run, processes, until, api_at, tmp_path):
    run.configure(execution='ready_file = "DONE"')
    port = processes.free_port()
    env = {"PREFECT_HOME": str(tmp_path / "prefect"), "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    serving = processes.posteval("serve", run.config, "--cron", "* * * * * */5", "--port", port, env=env)
    api = api_at(f"http://127.0.0.1:{port}/api")
    (run.save(0) / "DONE").touch()
    done = until(lambda: [r for r in api.flow_runs("sweep", run.config) if r["state_name"] == "Completed"], "a sweep")
    assert done[0]["name"] == "Toy run: sweep"
    assert run.accuracy(run.published()) == run.right

    serving.send_signal(signal.SIGINT)
    assert serving.wait(timeout=300) == 0
    with pytest.raises(httpx.ConnectError):
        api.get("health")


def test_a_wrong_schedule_or_a_taken_port_is_explained(run):
    from posteval.flows.deploy import deployments

    with pytest.raises(InputError, match="--cron 'hourly' is not a cron expression"):
        deployments(run.config, "toy", "hourly", None)
    with pytest.raises(InputError, match="not a time zone"):
        deployments(run.config, "toy", "0 * * * *", "Mars/Olympus")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="Choose another with --port"):
        LocalServer(taken.getsockname()[1])
