"""Against `transformers serve` on loopback."""

import shlex
import sys

import pytest
from generate.runs import judged, make_run, texts

import posteval
from helpers import hub_model
from posteval.core.generate.serving import await_server, free_port
from posteval.core.models.commands import arguments_of, started
from posteval.core.models.openai_server import Server
from posteval.core.models.reply_settings import Serving

pytestmark = pytest.mark.slow
for package in ("openai", "fastapi", "uvicorn"):
    pytest.importorskip(package)

SERVE = (
    f"{shlex.quote(sys.executable)} -m transformers.cli.transformers "
    "serve {checkpoint} --host 127.0.0.1 --port {port} --device cpu --dtype float32"
)


def test_each_adapter_gets_a_server_and_gives_the_text_that_it_does_here(tmp_path):
    config = make_run(tmp_path, adapters=True, temperature=0, rollouts=1)
    config["checkpoints"]["base"] = False
    local = posteval.evaluate(config | {"store": "local"})
    config["generate"]["command"] = SERVE
    run = posteval.evaluate(config)
    assert run.failures() == []
    columns = ("completion", "completion_tokens", "prompt_tokens")
    for name in ("checkpoint-1", "checkpoint-2"):
        assert run.rollouts(name).select(columns).rows() == local.rollouts(name).select(columns).rows()
    assert texts(run, "checkpoint-1") != texts(run, "checkpoint-2")


def test_a_running_server_judges_and_samples_but_only_for_the_model_that_it_lists(tmp_path):
    folder, port = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), free_port()
    url = f"http://127.0.0.1:{port}/v1"
    config = make_run(tmp_path, server=url, prompts=1, rollouts=3, max_tokens=6)
    config["checkpoints"] = {"paths": [folder, "run/checkpoint-1"]}
    with started(arguments_of(SERVE, checkpoint=folder, port=port)) as command, Server(url, Serving()) as server:
        await_server(server, command, 600)
        run = posteval.evaluate(config)
        judgement = judged(tmp_path / "judged", ["Shut up, you fool."], server=url, model=str(folder), max_tokens=6)
    [(name, message)] = run.failures()
    assert name == "checkpoint-1" and "doesn't list" in message
    assert len(set(texts(run, folder.name))) > 1  # the model's own settings are greedy
    assert judgement.failures() == []
    [reply] = judgement.named("step-1").artifacts["reward/rude"].table("replies.parquet")["text"].to_pylist()
    assert judgement.rollouts("step-1")["rude"].to_list() == [reply.lower().startswith("yes")]
