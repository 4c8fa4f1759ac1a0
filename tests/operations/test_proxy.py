"""With a proxy set, nothing that is meant for this machine goes to it."""

import json
import os
import select
import socket
from urllib.request import proxy_bypass_environment

import pytest

from helpers import posteval
from posteval.core.network import bypass_proxy_for_loopback

# A reward runs in a child process, and asks a server on loopback, as one that calls a judge does.
ASKING_REWARD = """
import http.server, threading, httpx

def asks(completions, **_):
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    threading.Thread(target=server.handle_request, daemon=True).start()
    return [httpx.get(f"http://localhost:{server.server_port}", timeout=20).status_code] * len(completions)
"""


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    clean = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    monkeypatch.setattr(os, "environ", clean)
    return clean


@pytest.fixture
def proxy():
    """It never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.mark.slow
def test_a_run_reaches_its_embedded_server_and_a_reward_its_own(run, proxy):
    run.save(0)
    (run.folder / "asking.py").write_text(ASKING_REWARD)
    run.configure('[[rewards]]\nname = "asks"\nuse = "asking.py:asks"\n')
    address = f"127.0.0.1:{proxy.getsockname()[1]}"
    env = {"HTTP_PROXY": f"http://{address}", "ALL_PROXY": f"socks5://{address}", "NO_PROXY": ".example"}
    done = posteval("run", run.config, "--json", env=env)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["checkpoints"][0]["metrics"]["reward/asks"]["value"] == 501  # not implemented
    assert select.select([proxy], [], [], 0)[0] == []


@pytest.mark.parametrize("name", ["NO_PROXY", "no_proxy"])
def test_the_users_exceptions_stay_and_other_hosts_keep_the_proxy(environment, name):
    environment.update({"http_proxy": "http://proxy.example:3128", name: "head.example, .cluster.example"})
    for url in ("http://127.0.0.2:8000/v1", "http://0.0.0.0:8000", "https://judge.example/v1"):
        bypass_proxy_for_loopback(url)
    direct = ["head.example", "gpu.cluster.example", "localhost:4200", "127.0.0.1", "127.0.0.2:8000", "0.0.0.0"]
    assert [host for host in [*direct, "judge.example"] if proxy_bypass_environment(host)] == direct
    assert environment["NO_PROXY"] == environment["no_proxy"]


@pytest.mark.parametrize("given", [{}, {"HTTP_PROXY": ""}, {"HTTP_PROXY": "http://proxy.example", "NO_PROXY": "*"}])
def test_where_no_proxy_would_be_used_nothing_changes(environment, given):
    environment.update(given)
    before = dict(environment)
    bypass_proxy_for_loopback()
    assert environment == before
