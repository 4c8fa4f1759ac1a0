"""PostevalCallback: inside TRL's real trainer, on two real ranks, and with saves that come too fast."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from track import readers
from track.runs import save
from trainers.trl_run import train

import posteval
from helpers import write_config

pytestmark = pytest.mark.slow


REWARD = 'checkpoints = { glob = "run/step-*" }\nrewards = [{ name = "correct", use = "math.numeric" }]\n'
GATE = 'checks = [{ metric = "reward/correct", min = 0.5, unsettled = "fail" }]\n'


@pytest.fixture(autouse=True)
def _needs_transformers():
    pytest.importorskip("transformers")


class Training:
    """The calls that a trainer makes."""

    def __init__(self, folder, callback):
        self.args = SimpleNamespace(output_dir=str(folder), world_size=1)
        self.callback, self.control = callback, SimpleNamespace(should_training_stop=False)
        self.call("on_train_begin")

    def call(self, event, step=0):
        state = SimpleNamespace(global_step=step, is_world_process_zero=True)
        getattr(self.callback, event)(self.args, state, self.control)


def evaluated(folder):
    lines = (folder / "posteval.log").read_text().splitlines()
    return [line.strip("= ") for line in lines if line.startswith("== ")]


def test_fast_saves_do_not_pile_up_and_in_the_end_all_are_evaluated_off_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("LOCAL_RANK", "0")
    (tmp_path / "sees.py").write_text(
        "import os\ndef alone(completions, **kwargs):\n"
        "    is_alone = os.environ['CUDA_VISIBLE_DEVICES'] == '' and 'LOCAL_RANK' not in os.environ\n"
        "    return [float(is_alone)] * len(completions)"
    )
    config = write_config(tmp_path, REWARD.replace("math.numeric", "sees.py:alone"))
    training = Training(tmp_path, posteval.PostevalCallback(config))
    deadline = time.monotonic() + 300
    for step in (0, 10, 20, 30):
        save(tmp_path, step)
        training.call("on_save", step)
        while not (tmp_path / "posteval.log").exists():
            assert time.monotonic() < deadline, "The first evaluation never began."
            time.sleep(0.01)
    training.call("on_train_end", 30)
    training.callback.wait()
    assert evaluated(tmp_path) == ["step 0", "every save"]
    scores = posteval.open_run(tmp_path).metrics().filter(metric="reward/correct")
    assert scores.select("step", "value").rows() == [(0, 1), (10, 1), (20, 1), (30, 1)]


def test_it_stops_on_a_failed_check_and_never_on_its_own_error(tmp_path, caplog):
    training = Training(tmp_path, posteval.PostevalCallback(tmp_path / "posteval.toml", stop_on_failed_check=True))

    def stops_after(step):
        training.call("on_save", step)
        training.callback.wait()
        training.call("on_step_end", step + 1)
        return training.control.should_training_stop

    save(tmp_path, 0)
    assert not stops_after(0) and "`posteval init FOLDER` writes a configuration" in caplog.text
    write_config(tmp_path, REWARD + GATE)
    (tmp_path / "run/step-20.jsonl").write_text('{"sample_id": 1, "output_text": "1"}\n')  # no ground truth
    assert not stops_after(20) and "step-20" in caplog.text
    save(tmp_path, 30)
    assert stops_after(30) and "stopping the training at step 31. At step-30, reward/correct is 0.200" in caplog.text


def test_inside_trls_trainer(tmp_path, monkeypatch):
    trl = pytest.importorskip("trl")
    pytest.importorskip("tensorboard")
    config = """
    checkpoints = { glob = "run/checkpoint-*" }
    training = { files = "run/completions/*.parquet" }
    rewards = [{ name = "correct", column = "correct" }]
    track = { tensorboard = "run/runs/posteval" }
    """
    callback, fit = posteval.PostevalCallback(write_config(tmp_path, config)), trl.GRPOTrainer.train
    monkeypatch.setattr(trl.GRPOTrainer, "train", lambda self: (self.add_callback(callback), fit(self)))
    run = train(tmp_path, steps=4, save_steps=2, eval_strategy="no")
    callback.wait()
    assert evaluated(run.output) == ["step 2", "step 4"]
    report = posteval.open_run(tmp_path)
    assert report.failures() == []
    assert {c["step"]: c["status"] for c in report.summary["checkpoints"]}.items() >= {(2, "complete"), (4, "complete")}
    logged = [(e["step"], pytest.approx(e["rewards/correct/mean"])) for e in run.log_history if "reward" in e]
    assert readers.tensorboard(run.output / "runs/posteval")["train_step/reward/correct"] == logged
    assert len(logged) == 4


def test_two_ranks_stop_at_the_same_step_and_only_the_first_evaluates(tmp_path):
    save(tmp_path, 0, right=4)
    write_config(tmp_path, REWARD + GATE)
    script = Path(__file__).with_name("two_ranks.py")
    launcher = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, script], cwd=tmp_path, env=os.environ | launcher | {"RANK": rank, "LOCAL_RANK": rank}
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in "01"] == [3, 3]
    assert evaluated(tmp_path / "out") == ["step 2"]
