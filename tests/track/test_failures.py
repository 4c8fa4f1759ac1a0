"""A tracker that is down, absent or misconfigured fails nothing else."""

import shutil
import socket
import subprocess
import sys

import pytest
from operations.support import posteval_here
from track import readers
from track.runs import config, save

import posteval
from helpers import write_config, write_jsonl
from posteval.core.track import delivery

pytestmark = pytest.mark.slow


TOML = """
checkpoints = { glob = "run/*" }
rewards = [{ name = "correct", use = "math.numeric" }]
track = { tensorboard = "board" }
"""


@pytest.fixture
def folder(tmp_path):
    save(tmp_path, 0)
    return tmp_path


def test_the_command_says_so_exits_0_and_sends_the_next_time(folder):
    pytest.importorskip("tensorboard")
    write_config(folder, TOML)
    (folder / "board").write_text("a file in the way")
    done = posteval_here("run", folder, "--in-process")
    assert done.returncode == 0 and "TensorBoard was not updated" in done.stderr
    (folder / "board").unlink()
    assert posteval.evaluate(folder).deliveries[0].ok
    assert readers.tensorboard(folder / "board")["eval/reward/total"] == [(0, 0.75)]

    idle = (
        "import subprocess, sys, posteval; subprocess.Popen.__init__ = None;"
        "assert not posteval.evaluate(sys.argv[1]).deliveries;"
        "assert not {'tensorboard', 'mlflow', 'wandb', 'numpy'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", idle, folder], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr

    shutil.rmtree(folder / "board")
    assert "the tracker no longer had them" in posteval_here("report", folder).stderr
    assert readers.tensorboard(folder / "board")["eval/reward/total"] == [(0, 0.75)]


def test_a_server_that_never_answers_is_given_up_and_no_secret_is_kept(folder, monkeypatch, caplog):
    pytest.importorskip("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{server.getsockname()[1]}")
        run = posteval.evaluate(config(folder, mlflow=True, timeout_seconds=1))
    assert (run.failures(), run.summary["verdict"]) == ([], "pass")
    assert "MLflow was not updated: it did not answer within 1 s" in caplog.text
    (refused,) = posteval.evaluate(config(folder, mlflow=True)).deliveries
    assert not refused.ok and "127.0.0.1" in refused.message and "hunter2" not in caplog.text
    assert not any(b"hunter2" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_sendings_that_keep_breaking_off_are_paused_and_then_nothing_is_doubled(folder):
    pytest.importorskip("tensorboard")
    write_config(folder, TOML)
    in_the_way = write_jsonl(folder / "board/findings", [])  # the numbers arrive, and then it fails
    causes = [posteval.evaluate(folder).deliveries[0].message for _ in range(4)]
    assert ["uploads are paused" in cause for cause in causes] == [False, False, False, True]
    in_the_way.unlink()
    assert "again, because the last upload was interrupted" in posteval_here("report", folder).stderr
    assert readers.tensorboard(folder / "board")["eval/reward/total"] == [(0, 0.75)]


def test_a_library_that_is_not_installed(folder, monkeypatch):
    monkeypatch.setattr(delivery, "find_spec", lambda name: None)
    (missing,) = posteval.evaluate(config(folder, wandb="project")).deliveries
    assert not missing.ok and "pip install 'posteval[wandb]'" in missing.message


def test_the_trainers_own_events_are_left_alone(folder):
    pytest.importorskip("tensorboard")
    theirs = write_jsonl(folder / "board" / "events.out.tfevents.1.host", [])
    (refused,) = posteval.evaluate(config(folder, tensorboard="board")).deliveries
    assert "holds another run's events" in refused.message and list(theirs.parent.iterdir()) == [theirs]


def test_comparing_sends_nothing(folder):
    save(folder, 10)
    done = posteval_here("compare", write_config(folder, TOML), "step-0", "step-10", "--in-process")
    assert done.returncode == 0 and not (folder / "posteval-out/trackers").exists()


@pytest.mark.parametrize(
    ("track", "words"),
    [
        ({"mlflow": "https://me:hunter2@127.0.0.1"}, "MLFLOW_TRACKING_URI"),
        ({"mlflow": "postgresql://127.0.0.1/db?password=hunter2"}, "MLFLOW_TRACKING_URI"),
        ({"mlflow": "localhost:5000"}, "http://localhost:5000"),
        ({"tensorboard": True}, "name a folder"),
        ({"wandb": "a/b/c"}, "entity/project"),
    ],
)
def test_a_mistake_is_explained(folder, track, words):
    with pytest.raises(posteval.InputError, match=words) as raised:
        posteval.evaluate(config(folder, **track))
    assert "hunter2" not in str(raised.value)
