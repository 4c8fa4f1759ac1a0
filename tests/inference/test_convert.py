"""`checkpoints.convert`. Most tests cut a safetensors file in two, which needs no torch to join."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from inference.hf_models import export_ahead

import posteval
from helpers import write_config, write_jsonl
from posteval.core.config import load_config
from posteval.core.engine.gc import find_garbage
from posteval.core.engine.planning import make_plan
from posteval.core.errors import InputError

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parent / "sharding"
PYTHON = shlex.quote(sys.executable)
TEXT = "the cat sat on the mat"
JOIN = """
import os, sys
from pathlib import Path
shards, output = map(Path, sys.argv[1:3])
with open("conversions.log", "a") as log:
    print(shards.parent.name, file=log)
if (shards / "broken").exists():
    sys.exit("rank 1 is " + "damaged")
(output / "model.safetensors").write_bytes(b"".join(part.read_bytes() for part in sorted(shards.glob("model_*.pt"))))
if "--kill" in sys.argv:
    os.kill(os.getppid(), 9)
"""
JOINING = f"{PYTHON} join.py {{checkpoint}}/actor {{output}}"


def configure(folder, convert=JOINING, glob="my run; $HOME/*", engine="pytorch", more=""):
    write_jsonl(folder / "corpus.jsonl", [{"section_id": "s", "text": TEXT}])
    write_jsonl(folder / "pairs.jsonl", [{"prompt": "say: ", "chosen": "yes", "rejected": "no"}])
    (folder / "texts.txt").write_text(f"{TEXT}\nanother")
    (folder / "join.py").write_text(JOIN)
    text = f"""
        checkpoints = {{ glob = "{glob}", convert = {json.dumps(convert)} {more} }}
        retention = {{ corpus = "corpus.jsonl", frac = 0.999 }}
        preference.pairs = "pairs.jsonl"
        inference = {{ model = ".", inputs = "texts.txt", probes = "layers", engine = "{engine}" }}
    """
    return write_config(folder, text)


def loss_of(model, ids_of):
    ids = torch.tensor([ids_of(TEXT)])
    return pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)


@pytest.fixture
def shard(tmp_path, save_llama, ids_of):
    """Save a step in verl's layout. Gives its folder, and its loss."""

    def save(step):
        actor = tmp_path / f"my run; $HOME/global_step_{step}/actor"
        model = save_llama(actor / "huggingface", seed=step)
        weights = (actor / "huggingface/model.safetensors").read_bytes()
        (actor / "huggingface/model.safetensors").unlink()
        for rank, part in enumerate((weights[:999], weights[999:])):
            (actor / f"model_world_size_2_rank_{rank}.pt").write_bytes(part)
            (actor / f"optim_world_size_2_rank_{rank}.pt").write_text("state")
        (actor.parent / "data.pt").write_text("the data loader's state")
        return actor, loss_of(model, ids_of)

    return save


def conversions(folder):
    return sorted((folder / "conversions.log").read_text().split()) if (folder / "conversions.log").exists() else []


def losses(run):
    return [results.value("retention/loss") for results in run.checkpoints]


def key_of(config):
    return make_plan(load_config(config)).baseline.jobs["retention/logprobs"].key


@pytest.mark.parametrize("engine", ["pytorch", "auto"])
def test_each_checkpoint_is_converted_once_and_its_results_outlive_it(tmp_path, shard, save_llama, engine):
    if engine == "auto":
        save_llama(tmp_path / "alike")
        export_ahead(tmp_path / "alike", tmp_path / "posteval-out")
    (first, one), (second, two) = shard(1), shard(2)
    config = configure(tmp_path, engine=engine)
    make_plan(load_config(config))
    assert not conversions(tmp_path)
    run = posteval.evaluate(config)
    assert losses(run) == [one, two] and run.checkpoints[1].value("drift/relative_change/model.layers.0") > 0
    assert list(run.summary["engines"]) == [engine.replace("auto", "onnx")]
    assert not list((tmp_path / "posteval-out/tmp").iterdir())

    shutil.rmtree(first)  # as max_actor_ckpt_to_keep does
    (second / "model_world_size_2_rank_1.pt").unlink()
    _, three = shard(3)
    run = posteval.evaluate(config)
    assert losses(run) == [one, two, three] and not run.failures()
    assert conversions(tmp_path) == ["global_step_1", "global_step_2", "global_step_3"]


def test_the_key_is_the_shards_and_the_command(tmp_path, shard):
    actor, _ = shard(1)
    key = key_of(config := configure(tmp_path))
    (actor / "optim_world_size_2_rank_0.pt").unlink()
    write_jsonl(actor / "rollouts.jsonl", [{}])
    (actor.parent / "critic").mkdir()
    (actor.parent / "critic/model.pt").write_text("not read")
    actor = actor.parent.rename(actor.parent.with_name("global_step_7")) / "actor"
    assert key_of(config) == key
    (actor / "model_world_size_2_rank_1.pt").write_text("other weights")
    assert len({key, key_of(config), key_of(configure(tmp_path, f"{JOINING} --other"))}) == 3


def test_a_command_that_reads_less_than_the_last_is_not_taken_for_a_deletion(tmp_path, shard):
    actor, one = shard(1)
    (actor.parent / "critic.pt").write_text("other weights")
    posteval.evaluate(configure(tmp_path, f"{JOINING} {{checkpoint}}"))
    assert losses(posteval.evaluate(configure(tmp_path))) == [one] and len(conversions(tmp_path)) == 2


def test_a_checkpoint_that_fails_gives_its_last_output_and_stops_no_other(tmp_path, shard):
    (_, one), (second, _), (third, _), (fourth, _) = map(shard, (1, 2, 3, 4))
    (second / "broken").touch()
    (third / "model_world_size_2_rank_0.pt").unlink()
    (fourth / "model_world_size_2_rank_1.pt").write_text("cut short")
    run = posteval.evaluate(configure(tmp_path))
    errors = dict(run.failures())
    assert "exited with status 1. Its last output:\nrank 1 is damaged" in errors["global_step_2"]
    assert "lacks actor/model_world_size_2_rank_0.pt" in errors["global_step_3"]
    assert "global_step_4 (converted)/model.safetensors is not a whole" in errors["global_step_4"]
    assert losses(run) == [one, None, None, None] and conversions(tmp_path).count("global_step_2") == 1
    assert not list((tmp_path / "posteval-out/tmp").iterdir())


def test_a_command_must_take_both_paths_and_write_a_model(tmp_path, shard):
    shard(1)
    with pytest.raises(InputError, match=r"checkpoints\.convert: the command must contain \{output\}"):
        load_config(configure(tmp_path, "merge {checkpoint}"))
    plan = make_plan(load_config(configure(tmp_path, "echo {checkpoint} {output}")))
    with pytest.raises(InputError, match=r"must write a whole model to \{output\}.*It is empty"):
        plan.store.make(plan.baseline.jobs["activations"])


def test_whole_weights_are_not_converted(tmp_path, shard, save_llama, ids_of):
    base, (_, one) = save_llama(tmp_path / "base", seed=8), shard(1)
    merged = save_llama(tmp_path / "my run; $HOME/global_step_2", seed=9)
    run = posteval.evaluate(configure(tmp_path, more=', base = "base"'))
    assert losses(run) == [loss_of(base, ids_of), one, loss_of(merged, ids_of)]
    assert conversions(tmp_path) == ["global_step_1"]


def test_shards_may_be_on_an_object_store(tmp_path, shard):
    actor, one = shard(1)
    fsspec.filesystem("memory").put(str(actor.parent), f"memory://{tmp_path}/run/global_step_1", recursive=True)
    assert losses(posteval.evaluate(configure(tmp_path, glob=f"memory://{tmp_path}/run/*"))) == [one]


def test_what_a_killed_run_left_is_garbage_and_the_next_run_deletes_it(tmp_path, shard):
    _, one = shard(1)
    command = [sys.executable, "-c", "import posteval, sys; posteval.evaluate(sys.argv[1])"]
    assert subprocess.run([*command, configure(tmp_path, f"{JOINING} --kill")], timeout=120).returncode == -9
    [left] = (tmp_path / "posteval-out/tmp").glob("*/converted")
    config = configure(tmp_path)
    assert str(left.parent) in [garbage.url for garbage in find_garbage(make_plan(load_config(config)))]
    assert losses(posteval.evaluate(config)) == [one] and not left.parent.exists()


def test_checkpoints_that_torch_sharded(tmp_path, save_llama, save_tokenizer, ids_of):
    """accelerate's merger is the real one. It writes no config.json, so the base model's is taken."""
    trained, base = save_llama(tmp_path / "trained", seed=1), save_llama(tmp_path / "base")
    command = [sys.executable, SCRIPTS / "save_shards.py", tmp_path / "trained", tmp_path]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=240)
    shutil.rmtree(tmp_path / "trained")
    save_tokenizer(tmp_path / "verl/global_step_5/actor/huggingface")
    mergers = {
        "verl/*": f"{PYTHON} {shlex.quote(str(SCRIPTS / 'merge_shards.py'))} {{checkpoint}}/actor {{output}}",
        "trl/*": f"{PYTHON} -m accelerate.commands.merge {{checkpoint}}/pytorch_model_fsdp_0 {{output}}",
    }
    for glob, merger in mergers.items():
        run = posteval.evaluate(configure(tmp_path, merger, glob, more=', base = "base"'))
        assert losses(run) == [loss_of(base, ids_of), loss_of(trained, ids_of)]
