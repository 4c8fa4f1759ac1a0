"""What can be checked of the GPU paths without a GPU. A script stands in for nvidia-smi, and "meta" for the device."""

import os

import numpy as np
import onnxruntime
import pytest
import torch
from inference.hf_models import planned
from typer.testing import CliRunner

import posteval
from helpers import write_config
from posteval.cli import gpu as command
from posteval.cli.main import app
from posteval.core import gpus
from posteval.core.models.graph import LOGPROBS, TARGETS
from posteval.core.models.session import OnnxSession, OutOfMemory
from posteval.core.models.settings import Running
from posteval.core.models.windows import token_budget

pytorch = pytest.importorskip("posteval.core.models.pytorch")
from posteval.core.models.pytorch_session import TorchSession, outline_of  # noqa: E402

cpu_builds = pytest.mark.skipif(
    bool(torch.version.cuda) or "CUDAExecutionProvider" in onnxruntime.get_available_providers(),
    reason="needs the builds for CPUs",
)
SEQUENCES = [[3 + (row + place) % 30 for place in range(10)] for row in range(24)]


@pytest.fixture
def idle_gpu(tmp_path, monkeypatch):
    (script := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, 81559'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus.present.cache_clear()
    yield
    gpus.present.cache_clear()


@cpu_builds
@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ('model = "onnx"', "is the build for CPUs. Run `posteval gpu --install`."),
        ('model = "hf", engine = "pytorch"', "was built without CUDA. Run `posteval gpu --install`."),
        ('model = "onnx", device = "cpu"', 'the configuration has device = "cpu".'),
    ],
)
def test_an_idle_gpu_is_explained(tmp_path, step, save_language_model, save_llama, idle_gpu, settings, why):
    save_language_model(step / "onnx")
    save_llama(step / "hf")
    (tmp_path / "texts.txt").write_text("abc")
    config = write_config(tmp_path, f'checkpoints.glob = "run/*"\ninference = {{ inputs = "texts.txt", {settings} }}')
    [note] = (
        note for note in posteval.evaluate(config).summary["notes"] if "(NVIDIA H100 80GB HBM3)" in note["message"]
    )
    assert note["message"].endswith(why)
    assert "although the machine has a GPU" in (tmp_path / "posteval-out/report.html").read_text()
    assert "although the machine has a GPU" in CliRunner().invoke(app, ["run", str(config), "--in-process"]).stdout


@cpu_builds
def test_the_gpu_command_says_what_is_wrong_with_each_library(idle_gpu):
    done = CliRunner().invoke(app, ["gpu"])
    assert done.exit_code == 2 and "built without CUDA" in done.stdout and "the build for CPUs" in done.stdout
    assert gpus.present() == (gpus.Gpu("NVIDIA H100 80GB HBM3", 81559 * 2**20),)


@pytest.mark.parametrize(
    ("cuda", "installed", "wanted"),
    [
        (None, "2.13.0+cpu", ("torch===2.13.0", "onnxruntime-gpu[cuda,cudnn]>=1.27,<2")),
        ("12.8", "2.11.0+cu128", ("torch===2.11.0+cu128", "onnxruntime-gpu[cuda,cudnn]>=1.22,<1.27")),
    ],
)
def test_the_install_gives_both_libraries_one_cuda(monkeypatch, cuda, installed, wanted):
    calls = []
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(command.metadata, "version", {"torch": installed, "onnxruntime-gpu": "1.9"}.get)
    monkeypatch.setattr(command, "_pip", lambda *arguments: calls.append(arguments))
    command._install()
    assert calls[:2] == [("install", *wanted), ("uninstall", "onnxruntime")]
    assert "--force-reinstall" in calls[2]


def test_a_batch_is_bounded_by_tokens_times_vocabulary():
    gemma, smol = 262_144, 49_152
    assert (token_budget(None, "cuda", gemma), token_budget(None, "cuda", smol)) == (2048, 8192)
    assert token_budget(100_000, "cuda", gemma) * gemma < 2**31


@pytest.mark.parametrize("engine", ["auto", "pytorch"])
def test_a_batch_is_halved_when_memory_runs_out(step, save_language_model, save_llama, open_model, engine):
    (save_llama if engine == "pytorch" else save_language_model)(step)
    model, tried, room = open_model(step, engine=engine, threads=1, batch_size=12), [], 3
    expected = model.logprobs(SEQUENCES)

    def allocate(rows, error):
        tried.append(rows)
        if rows > room:
            raise error

    if isinstance(model.session, OnnxSession):
        run, error = model.session._session.run, Exception("BFCArena: Failed to allocate memory for requested buffer")
        model.session._session.run = lambda *args: allocate(len(args[1]["input_ids"]), error) or run(*args)
    else:
        error = torch.OutOfMemoryError("CUDA out of memory.")
        model.session._graph.net.lm_head.register_forward_pre_hook(lambda _, args: allocate(len(args[0]), error))
    np.testing.assert_allclose(model.logprobs(SEQUENCES), expected, atol=1e-5)
    assert tried == [12, 6] + [3] * 8  # and the second batch starts small
    room = 0
    with pytest.raises(OutOfMemory, match="Lower `context`"):
        model.logprobs(SEQUENCES)


def test_weights_and_inputs_go_to_the_chosen_device(step, save_llama, open_model, monkeypatch):
    save_llama(step)
    with pytorch.loaded_model(open_model.store, planned(step)) as net:
        graph = outline_of(net, "model", "")
    graph.reduce_logits()
    graph.keep([LOGPROBS, "model.layers.0"])
    monkeypatch.setattr(pytorch, "choose_device", lambda name: torch.device("meta"))
    with pytorch.loaded_model(open_model.store, planned(step)) as graph.net:
        assert {tensor.device.type for tensor in (*graph.net.parameters(), *graph.net.buffers())} == {"meta"}
    graph.net.set_attn_implementation("eager")  # the default reads the mask's values, and "meta" has none
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # transformers 5.0 asks this of "meta"
    seen = []  # an embedding on "meta" would take ids from any device
    graph.net.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["input_ids"]), with_kwargs=True)
    ids = torch.tensor(SEQUENCES)
    results = TorchSession(graph, Running()).compute(
        {"input_ids": ids, "attention_mask": ids > 0, TARGETS: ids[..., None]}
    )
    assert all(tensor.is_meta for tensor in (*seen, *results.values())) and results[LOGPROBS].shape == (24, 10, 1)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
@pytest.mark.parametrize("engine", ["auto", "pytorch"])
def test_a_gpu_gives_the_cpus_numbers(step, save_llama, open_model, engine):
    save_llama(step)
    on_cpu, on_gpu = (open_model(step, engine=engine, device=device).logprobs(SEQUENCES) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-4)
