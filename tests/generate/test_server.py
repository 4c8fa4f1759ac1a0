"""Generating through a mock server: which weights answer, and all that can go wrong."""

import json
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest
from generate import mock_server
from generate.mock_server import MockServer
from generate.runs import generated, make_run, texts
from safetensors.numpy import load_file, save_file

import posteval
from helpers import write_config

pytestmark = pytest.mark.slow
pytest.importorskip("openai")

KEY = "sk-not-a-real-key-1234"
EACH_ITS_OWN = [{"base-model"}, {"checkpoint-1"}, {"checkpoint-2"}]


def answered_by(run):
    """The mock's completions start with the folder of the weights that it used."""
    return [{text.split()[0] for text in texts(run, name)} for name in ("base", "checkpoint-1", "checkpoint-2")]


def served(config, server, **settings):
    return posteval.evaluate(config | {"generate": config["generate"] | {"server": server.url} | settings})


def all_folders(tmp_path):
    return tmp_path / "base-model", tmp_path / "run/checkpoint-1", tmp_path / "run/checkpoint-2"


def test_a_checkpoint_that_the_server_does_not_list_is_refused(tmp_path):
    config = make_run(tmp_path, top_p=0.9)
    with MockServer(tmp_path / "base-model", "run/checkpoint-1", "/another/run/checkpoint-2") as server:
        server.models[2]["id"] = "checkpoint-2"
        run = served(config, server)
        [(name, message)] = run.failures()
        assert name == "checkpoint-2" and "doesn't list" in message and "/another/run" in message
        assert {body["model"] for body in server.requests} == {str(tmp_path / "base-model"), "run/checkpoint-1"}
        ours = {"temperature": 1, "top_p": 0.9, "top_k": -1, "repetition_penalty": 1, "stop_token_ids": [1]}
        assert ours.items() <= server.requests[-1].items()

        run = served(config, server, served_name="checkpoint-{step}")
    assert answered_by(run) == EACH_ITS_OWN
    assert len(set(texts(run, "base"))) == 8  # each rollout has its own seed


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_adapters_are_loaded_over_their_own_base_and_unloaded(tmp_path, kind):
    config = make_run(tmp_path, adapters=True)
    with MockServer("Some/other-model", kind=kind) as server:
        assert "is an adapter of" in dict(served(config, server).failures())["checkpoint-1"]
        assert not server.requests
    with MockServer(tmp_path / "base-model", kind=kind) as server:
        assert answered_by(served(config, server)) == EACH_ITS_OWN
        assert len(server.models) == 1


def test_a_folders_name_alone_could_be_any_runs(tmp_path):
    config = make_run(tmp_path)
    with MockServer(tmp_path / "base-model", "checkpoint-1", "run/checkpoint-2") as server:
        [(name, message)] = served(config, server).failures()
    assert name == "checkpoint-1" and "served_name" in message


def test_an_adapter_that_the_server_ignores_is_refused_unless_it_is_untrained(tmp_path):
    config, file = make_run(tmp_path, adapters=True), tmp_path / "run/checkpoint-1/adapter_model.safetensors"
    save_file({name: abs(w) * 0 if "lora_B" in name else w for name, w in load_file(file).items()}, file)
    with MockServer(tmp_path / "base-model") as server:
        server.ignores_adapters = True
        [(name, message)] = served(config, server).failures()
        assert name == "checkpoint-2" and "doesn't apply it" in message and len(server.models) == 1


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("vllm", "alpha_pattern", {"q_proj": 64}),
        ("vllm", "init_lora_weights", "pissa"),
        ("vllm", "lora_alpha", 0),
        ("sglang", "use_rslora", True),
    ],
)
def test_an_adapter_that_the_server_would_apply_wrongly_is_refused(tmp_path, kind, name, value):
    config, file = make_run(tmp_path, adapters=True), tmp_path / "run/checkpoint-1/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {name: value}))
    with MockServer(tmp_path / "base-model", kind=kind) as server:
        [(checkpoint, message)] = served(config, server).failures()
    assert checkpoint == "checkpoint-1" and name in message


def test_the_servers_own_settings_never_stand_in_for_ours(tmp_path):
    config = make_run(tmp_path, max_tokens=100) | {"checkpoints": {"paths": ["base-model"]}}
    with MockServer(tmp_path / "base-model") as server:
        server.most_tokens = 20
        assert "--generation-config vllm" in served(config, server).failures()[0][1]
        server.most_tokens, server.intercept = 100, lambda body: 400 if "stop_token_ids" in body else None
        assert "answered 400" in served(config, server).failures()[0][1]
        server.intercept = lambda body: None
        assert served(config, server).rollouts("base-model")["completion_tokens"].to_list() == [100] * 8


def test_a_server_with_another_tokenizer_is_refused(tmp_path):
    config = make_run(tmp_path)
    with MockServer(*all_folders(tmp_path)) as server:
        server.extra_tokens = 1
        assert "another tokenizer" in served(config, server).failures()[0][1]


def test_a_failed_request_is_retried_then_missing_and_later_made_again(tmp_path):
    config = make_run(tmp_path, prompts=8, retries=2)
    attempts = {}

    def fail(body):
        seen = attempts[body["model"], body["seed"]] = attempts.get((body["model"], body["seed"]), 0) + 1
        always = body["model"].endswith("checkpoint-2") and len(body["prompt"]) >= 17
        return 500 if always or (seen == 1 and body["max_tokens"] > 1) else None

    with MockServer(*all_folders(tmp_path)) as server:
        server.intercept = fail
        run = served(config, server)
        assert run.rollouts("checkpoint-1")["correct"].null_count() == 0
        rollouts = run.rollouts("checkpoint-2")
        assert rollouts["correct"].is_null().to_list() == rollouts["error"].is_not_null().to_list()
        assert run.named("checkpoint-2").value("missing/correct") == 0.5

        server.intercept, server.requests = lambda body: None, []
        run = served(config, server)
        assert run.rollouts("checkpoint-2")["correct"].null_count() == 0
        assert sum(body["max_tokens"] > 1 for body in server.requests) == 8
        server.requests = []
        served(config, server)
        assert not server.requests


def test_missing_rollouts_cannot_pass_a_gate(tmp_path):
    config = make_run(tmp_path, prompts=40, retries=0) | {"checks": [{"metric": "reward/right", "max_drop": 0.2}]}
    config["rewards"] = [{"name": "right", "use": "text.regex", "options": {"pattern": "right"}}]
    with MockServer(*all_folders(tmp_path)) as server:
        server.intercept = lambda body: 400 if body["model"].endswith("-2") and len(body["prompt"]) >= 17 else "right"
        run = served(config, server)
    assert run.named("checkpoint-2").value("reward/right") == 1
    [check] = run.summary["checks"]
    assert check["result"] == "unsettled" and "50% of the rollouts" in check["message"]


def test_a_server_that_goes_down_midway_leaves_its_replies_for_the_next_run(tmp_path):
    config = make_run(tmp_path, concurrency=1) | {"checkpoints": {"paths": ["base-model"]}}
    with MockServer(tmp_path / "base-model") as server:
        server.intercept = lambda body: setattr(server, "is_down", len(server.requests) == 1 + 5)
        assert "stopped answering midway" in served(config, server).failures()[0][1]
        server.is_down, server.intercept, server.requests = False, lambda body: None, []
        assert served(config, server).rollouts("base-model")["error"].null_count() == 8
        assert len(server.requests) == 1 + 3


def test_a_killed_run_asks_only_for_what_it_had_not_saved(tmp_path):
    make_run(tmp_path)
    with MockServer(tmp_path / "base-model") as server:
        generate = f'[generate]\nprompts = "eval.jsonl"\nserver = "{server.url}"\nconcurrency = 1'
        file = write_config(tmp_path, f'[checkpoints]\npaths = ["base-model"]\n{generate}')

        def kill_once_twenty_are_saved(body):
            deadline = time.monotonic() + 60
            while len(server.requests) > 1 + 20 and process.poll() is None and time.monotonic() < deadline:
                if sum(len(json.loads(part.read_text())) for part in tmp_path.glob("**/parts-*/*.json")) == 20:
                    process.kill()
                time.sleep(0.05)

        server.intercept = kill_once_twenty_are_saved
        process = subprocess.Popen([sys.executable, "-m", "posteval.cli.main", "run", file, "--in-process"])
        try:
            assert process.wait(180) == -signal.SIGKILL
        finally:
            process.kill()
        server.intercept, server.requests = lambda body: None, []
        assert len(set(texts(posteval.evaluate(file), "base-model"))) == 32
        assert len(server.requests) == 1 + 12


def test_the_servers_context_limits_prompts_and_replies(tmp_path):
    config = make_run(tmp_path) | {"checkpoints": {"paths": ["base-model"]}}
    with MockServer(tmp_path / "base-model", context=18) as server:
        run = served(config, server)
    errors = run.rollouts("base-model")["error"].drop_nulls()
    assert "less room than `max_tokens`" in str(run.summary["notes"])
    assert len(errors) == 2 and "context of 18" in errors[0]
    assert max(len(body["prompt"]) + body["max_tokens"] for body in server.requests) == 18


def test_the_api_key_is_sent_and_stored_nowhere(tmp_path, monkeypatch, caplog):
    config = make_run(tmp_path, api_key_env="MY_KEY", retries=0)
    monkeypatch.setenv("MY_KEY", KEY)
    with MockServer(*all_folders(tmp_path), key="another") as server:
        assert "the variable MY_KEY" in served(config | {"store": "refused"}, server).failures()[0][1]
        server.key, server.intercept = KEY, lambda body: 500 if len(body["prompt"]) == 18 else None
        errors = served(config, server).rollouts("base")["error"].drop_nulls()
    assert errors[0].endswith('"It went wrong for Bearer [the API key]"}.')
    monkeypatch.setenv("MY_KEY", f"{KEY}\nthe file's second line")
    assert "a line break" in served(config | {"store": "two lines"}, server).failures()[0][1]
    assert KEY not in caplog.text
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def mock_command(folder, weights="{checkpoint}"):
    program = shlex.join([sys.executable, mock_server.__file__])
    return f"{program} {weights} {{port}} {shlex.quote(str(folder / 'pids'))}"


def still_running(folder):
    """Those of the mock's processes that don't end within a few seconds."""

    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids, deadline = list(map(int, (folder / "pids").read_text().split())), time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(is_running, pids))


def test_a_command_is_started_for_each_checkpoint_and_one_that_fails_stops_no_other(tmp_path, monkeypatch):
    folder = tmp_path / "my run; $HOME"
    config = make_run(folder, command=mock_command(folder))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    (folder / "run/checkpoint-1/broken").touch()
    run = posteval.evaluate(config)
    [(name, message)] = run.failures()
    assert name == "checkpoint-1" and "never came up" in message and "CUDA out of memory" in message
    assert KEY not in message and texts(run, "checkpoint-2")[0].startswith("checkpoint-2")

    (folder / "run/checkpoint-1/broken").rename(folder / "run/checkpoint-1/hangs")
    config["generate"]["startup_seconds"] = 1
    assert "raise generate.startup_seconds" in posteval.evaluate(config).failures()[0][1]
    assert generated(folder) == 2 and not still_running(folder)


def test_a_command_on_the_base_model_gets_each_adapter_loaded(tmp_path):
    run = posteval.evaluate(make_run(tmp_path, adapters=True, command=mock_command(tmp_path, "{base}")))
    assert answered_by(run) == EACH_ITS_OWN


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_server_ends_with_posteval(tmp_path, number):
    make_run(tmp_path)
    (tmp_path / "base-model/hangs").touch()
    generate = f'[generate]\nprompts = "eval.jsonl"\ncommand = "{mock_command(tmp_path)}"'
    file = write_config(tmp_path, f'[checkpoints]\npaths = ["base-model"]\n{generate}')
    arguments = [sys.executable, "-m", "posteval.cli.main", "run", file, "--in-process"]
    with subprocess.Popen(arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        try:
            deadline, pids = time.monotonic() + 120, tmp_path / "pids"
            while not (pids.exists() and pids.read_text()) and time.monotonic() < deadline:
                time.sleep(0.05)
            process.send_signal(number)
            process.wait(60)
        finally:
            process.kill()
    assert not still_running(tmp_path)


def test_damaged_completions_are_not_sampled_again_beside_their_old_scores(tmp_path):
    config = make_run(tmp_path)
    with MockServer(*all_folders(tmp_path)) as server:
        completions = served(config, server).named("checkpoint-2").artifacts["completions"]
        completions.path(next(iter(completions.manifest.files))).write_bytes(b"")
        server.requests.clear()
        [(name, message)] = served(config, server).failures()
        assert name == "checkpoint-2" and f"Restore {completions.root} " in message and "generate.seed" in message
        assert not server.requests
