"""The inputs and the store at URLs that carry a host, on real SFTP and FTP servers."""

import shutil
import socket

import fsspec
import pyarrow.fs
import pytest
from operations.support import collect

import posteval
from posteval.core.engine.requests import Request
from posteval.core.engine.retries import is_transient
from posteval.core.engine.sweep import plan_sweep
from posteval.core.store.files import filesystem, forget_connections
from posteval.core.store.sources import find

pytestmark = pytest.mark.slow


SERVERS = {
    "sftp": """
import asyncio, sys, asyncssh

class Server(asyncssh.SSHServer):
    def password_auth_supported(self): return True
    def validate_password(self, name, password): return (name, password) == ("trainer", "testing")

async def serve():
    address = "127.0.0.1", int(sys.argv[1])
    keys, files = [asyncssh.generate_private_key("ssh-ed25519")], lambda c: asyncssh.SFTPServer(c, chroot=sys.argv[2])
    await asyncssh.listen(*address, server_factory=Server, server_host_keys=keys, sftp_factory=files)
    print("listening")
    await asyncio.Event().wait()

asyncio.run(serve())
""",
    "ftp": """
import sys
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import FTPServer

FTPHandler.authorizer, FTPHandler.auth_failed_timeout = DummyAuthorizer(), 0
FTPHandler.authorizer.add_user("trainer", "testing", sys.argv[2], perm="elradfmw")
server = FTPServer(("127.0.0.1", int(sys.argv[1])), FTPHandler)
print("listening")
server.serve_forever()
""",
}


@pytest.fixture(params=SERVERS)
def origin(request, run, processes, until, monkeypatch):
    """A server of the run's folder."""
    scheme, port = request.param, processes.free_port()
    for module in ("asyncssh", "paramiko") if scheme == "sftp" else ("pyftpdlib",):
        pytest.importorskip(module)
    server = processes.start("python", "-c", SERVERS[scheme], port, run.folder)
    until(lambda: "listening" in server.output(), "the server")
    no_keys = {"look_for_keys": False, "allow_agent": False} if scheme == "sftp" else {}
    monkeypatch.setitem(fsspec.config.conf, scheme, {"password": "testing"} | no_keys)
    yield f"{scheme}://trainer@127.0.0.1:{port}"
    forget_connections()


def test_a_run_on_a_file_server_equals_the_local_one(run, origin):
    run.save(0, 10)
    expected = run.undisturbed()
    places = {"store": f"{origin}/evals/out", "glob": f"{origin}/run/checkpoint-?*"}
    run.configure(execution="quiet_seconds = 1000", **places)
    assert list(plan_sweep(run.config, Request(scheduled=True)).planner.waiting) == list(run.right)

    evaluated = posteval.evaluate(run.config)
    assert run.results(evaluated.summary) == expected
    assert [results.checkpoint.url for results in evaluated.checkpoints] == [f"{origin}/run/{n}" for n in run.right]

    shutil.rmtree(run.folder / "run/checkpoint-0")
    run.configure('[advantage]\nestimator = "rloo"', **places)
    assert run.accuracy(posteval.evaluate(run.config).summary) == run.right
    assert set(collect(run.config).values()) == {"superseded"}
    assert len(list(run.folder.glob("evals/out/artifacts/scores/*/manifest.json"))) == 2
    assert len(posteval.open_run(places["store"]).rollouts("checkpoint-0")) == 48


def test_a_lost_connection_is_no_deleted_file_and_is_made_again(run, origin):
    run.save(0)
    run.configure(glob=f"{origin}/run/checkpoint-*")
    filesystem(origin).fs.ftp.sock.shutdown(socket.SHUT_RDWR)
    with pytest.raises(Exception) as raised:
        filesystem(origin).exists(f"{origin}/run")
    assert is_transient(raised.value)
    assert list(plan_sweep(run.config).backlog.plan.checkpoints) == ["checkpoint-0"]


def test_a_wrong_password_is_explained_and_not_shown(origin):
    with pytest.raises(posteval.InputError, match=r"^127\.0\.0\.1:\d+ refused the login"):
        find(f"{origin.replace('trainer', 'trainer:wrong')}/run/*")


def test_hdfs_is_asked_at_the_urls_host(run, monkeypatch):
    """A folder stands in for the cluster, which needs Java."""
    asked = set()

    def cluster(host, port, **_):
        asked.add((host, port))
        return pyarrow.fs.LocalFileSystem()

    monkeypatch.setattr(pyarrow.fs, "HadoopFileSystem", cluster)
    run.save(0)
    folder = f"hdfs://localhost:8020{run.folder}"
    run.configure(store=f"{folder}/out", glob=f"{folder}/run/checkpoint-*")
    summary = posteval.evaluate(run.config).summary
    assert (run.accuracy(summary), summary["report"]) == (run.right, f"{folder}/out/report.html")
    assert asked == {("localhost", 8020)}
