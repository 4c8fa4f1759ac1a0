"""The model before training as step 0, and drift with no inputs of the user's. The models are tiny ONNX files."""

import json
import shutil

import h5py
import numpy as np
import pytest
import tokenizers

from helpers import build, summarise, value_of, write_config, write_jsonl
from posteval.core.config import load_config
from posteval.core.engine.ledger import remember
from posteval.core.engine.planning import by_name, make_plan
from posteval.core.engine.progress import asked_for
from posteval.core.engine.readiness import readiness
from posteval.core.engine.sweep import begin_sweep
from posteval.core.errors import InputError
from posteval.core.models.run_tokenizer import tokenizer_for

CHECKPOINTS = '[checkpoints]\nglob = "run/*"\nbase = "start"\n'
REWARDS = '[shards]\n[[rewards]]\nname = "score"\ncolumn = "score"\n'
DRIFT = '[inference]\nmodel = "."\ninputs = "prompts"\nprobes = "state"\n'
WORDS = ["ab", "cat", "dog", "emu"]


def rollouts(folder, prompts=WORDS, ending=""):
    rows = [
        {"sample_id": f"q{n}", "prompt": prompt, "output_text": f"x{WORDS[n % 4]}{ending}", "score": repeat}
        for n, prompt in enumerate(prompts)
        for repeat in (0, 1)
    ]
    write_jsonl(folder / "rank_0.jsonl", rows)


@pytest.fixture
def models(tmp_path, save_language_model):
    """A base model in start/, and two checkpoints with weights and rollouts."""
    saved = {"base": save_language_model(tmp_path / "start", context=128)}
    for step in (1, 2):
        saved[f"step-{step}"] = save_language_model(tmp_path / "run" / f"step-{step}", seed=step, context=128)
        rollouts(tmp_path / "run" / f"step-{step}", ending="yz"[step - 1])
    return saved


def plan_of(folder, text, *names):
    return make_plan(load_config(write_config(folder, text)), by_name(names))


def relative_change(before, after, sequences):
    x, y = (np.array([model.state(ids).mean(axis=0) for ids in sequences]) for model in (before, after))
    return np.linalg.norm(y - x) / np.linalg.norm(x)


def sampled(plan):
    lines = plan.store.open(plan.jobs["drift/prompts"]).path("prompts.jsonl").read_text().splitlines()
    return [json.loads(line)["text"] for line in lines]


def test_the_base_model_is_step_0_and_the_baseline_and_has_only_weights(tmp_path, models, ids_of):
    summary = summarise(tmp_path, CHECKPOINTS + REWARDS + DRIFT)
    entries = summary["checkpoints"]
    assert [(e["name"], e["step"], e["status"]) for e in entries] == [
        ("base", 0, "complete"),
        ("step-1", 1, "complete"),
        ("step-2", 2, "complete"),
    ]
    assert summary["baseline"] == "base"
    assert ["reward/score" in entry["metrics"] for entry in entries] == [False, True, True]
    for place, name in enumerate(models):
        expected = relative_change(models["base"], models[name], [ids_of(word) for word in WORDS])
        assert value_of(summary, "drift/relative_change/state", place) == pytest.approx(expected, abs=1e-5)


def test_the_base_model_reads_the_first_checkpoints_completions(tmp_path, models, ids_of):
    text = CHECKPOINTS + REWARDS + DRIFT.replace("prompts", "completions")
    expected = relative_change(models["base"], models["step-2"], [ids_of(f"x{word}y") for word in WORDS])
    assert value_of(summarise(tmp_path, text), "drift/relative_change/state", 2) == pytest.approx(expected, abs=1e-5)
    shutil.rmtree(tmp_path / "run")
    assert value_of(summarise(tmp_path, text), "drift/relative_change/state", 2) == pytest.approx(expected, abs=1e-5)


def test_steps_that_need_other_files_skip_the_base_model(tmp_path, models):
    write_jsonl(tmp_path / "corpus.jsonl", [{"section_id": str(n), "text": word * 3} for n, word in enumerate(WORDS)])
    others = """
        [covariance]
        endpoints = "*.npy"
        [retention]
        corpus = "corpus.jsonl"
        validation = "corpus.jsonl"
        losses = "losses.jsonl"
        [audit]
    """
    plan = plan_of(tmp_path, CHECKPOINTS + REWARDS + '[inference]\nmodel = "."\n' + others)
    assert not plan.baseline.problems
    assert set(plan.baseline.jobs) == {"validation/logprobs", "validation"}
    assert plan.rollouts_baseline.name == "step-1"


@pytest.mark.parametrize("inference", ["", '[inference]\nfixed_model = "start"\ninputs = "completions"\n'])
def test_a_base_model_that_no_step_uses_changes_nothing(tmp_path, models, inference):
    with_base, without = (
        summarise(tmp_path, text + REWARDS + inference) for text in (CHECKPOINTS, '[checkpoints]\nglob = "run/*"\n')
    )
    assert with_base["baseline"] == "step-1"
    assert with_base["checkpoints"] == without["checkpoints"]


def test_a_named_baseline_wins(tmp_path, models):
    summary = summarise(tmp_path, CHECKPOINTS + 'baseline = "step-1"\n' + REWARDS + DRIFT)
    assert summary["baseline"] == "step-1"
    assert value_of(summary, "drift/relative_change/state", 1) == 0 < value_of(summary, "drift/relative_change/state")


@pytest.mark.parametrize("name", ["step-0", "base"])
def test_rollouts_of_step_0_and_the_base_models_weights_are_one_checkpoint(tmp_path, models, ids_of, name):
    rollouts(tmp_path / "run" / name)
    text = CHECKPOINTS + 'baseline = "base"\n' + REWARDS + DRIFT
    summary = summarise(tmp_path, text)
    assert [(entry["name"], entry["step"]) for entry in summary["checkpoints"]][:2] == [(name, 0), ("step-1", 1)]
    assert (summary["baseline"], value_of(summary, "reward/score")) == (name, 0.5)
    expected = relative_change(models["base"], models["step-1"], [ids_of(word) for word in WORDS])
    assert value_of(summary, "drift/relative_change/state", 1) == pytest.approx(expected, abs=1e-5)
    plan = plan_of(tmp_path, text + "[execution]\nquiet_seconds = 0")
    assert [checkpoint.is_base for checkpoint in plan.found] == [True, False, False]
    assert readiness(plan.config, plan.found, ())[name].waits_for is None


def test_a_schedule_takes_the_base_model_at_once_and_one_checkpoint_brings_its_baselines(tmp_path, models):
    plan = plan_of(tmp_path, CHECKPOINTS + REWARDS + DRIFT, "step-2")
    waits = {name: bool(ready.waits_for) for name, ready in readiness(plan.config, plan.found, ()).items()}
    assert waits == {"base": False, "step-1": True, "step-2": True}
    assert [slots.name for slots in asked_for(plan) if slots is not plan] == ["base", "step-1", "step-2"]


def test_a_base_model_that_is_missing_stops_only_what_needs_it(tmp_path, models):
    plan = plan_of(tmp_path, CHECKPOINTS.replace("start", "begin") + REWARDS + DRIFT)
    assert {str(problem).partition(" does not exist")[0] for problem in plan.baseline.problems} == {
        f"checkpoints.base: {tmp_path}/begin"
    }
    trained = plan.checkpoints["step-2"]
    assert not trained.problems and "scores" in trained.jobs and "drift" not in trained.jobs


def test_results_outlive_the_base_model(tmp_path, models):
    before = summarise(tmp_path, CHECKPOINTS + REWARDS + DRIFT)
    shutil.rmtree(tmp_path / "start")
    after = summarise(tmp_path, CHECKPOINTS + REWARDS + DRIFT)
    assert [entry["metrics"] for entry in after["checkpoints"]] == [entry["metrics"] for entry in before["checkpoints"]]


def test_a_base_model_does_not_hide_a_glob_that_matches_nothing(tmp_path, models):
    assert plan_of(tmp_path, CHECKPOINTS.replace("run/", "ran/") + DRIFT).found == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[checkpoints]\nglob = "*"\nbase = true', "checkpoints.base: give the path or the hub name"),
        ('[inference]\nfixed_model = "m"\ninputs = "prompts"', "is for measuring drift"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_config(write_config(tmp_path, text))


def test_layers_are_not_guessed_in_an_onnx_file(tmp_path, models):
    with pytest.raises(InputError, match="finds layers only in Hugging Face weights"):
        build(tmp_path, CHECKPOINTS + DRIFT.replace("state", "layers"))


def test_the_sample_of_prompts_stays_as_the_run_grows(tmp_path, models):
    prompts = [a + b for a in "abcdefghijklmnopqrst" for b in "abcdefghijklmnopqrst"]
    rollouts(tmp_path / "run" / "step-1", prompts)
    first = build(tmp_path, CHECKPOINTS + REWARDS + DRIFT)
    assert len(set(sampled(first))) == 256 and set(sampled(first)) < set(prompts)
    rollouts(tmp_path / "run" / "step-1", [*prompts, *(prompt * 2 for prompt in prompts)])
    shutil.rmtree(tmp_path / "run" / "step-2")
    later = build(tmp_path, CHECKPOINTS + REWARDS + DRIFT)
    assert later.checkpoints["step-2"].jobs["drift"].id == first.checkpoints["step-2"].jobs["drift"].id


def test_without_evaluation_rollouts_the_prompts_are_the_logs_first(tmp_path, models):
    def log(step, *prompts):
        write_jsonl(tmp_path / "log" / f"{step}.jsonl", [{"prompt": p, "completion": "x"} for p in prompts])

    for step in (1, 2):
        (tmp_path / "run" / f"step-{step}").rename(tmp_path / "run" / f"step-{step + 1}0")
    log(5, "ab", "cat")
    log(20, "dog", "cat")
    log(21, "emu")
    text = CHECKPOINTS + DRIFT + '[training]\nfiles = "log/*.jsonl"'
    first = build(tmp_path, text)
    assert sorted(sampled(first)) == ["ab", "cat", "dog"]
    log(20, "dog", "cat", "fox")
    assert (
        build(tmp_path, text).checkpoints["step-30"].jobs["drift"].id == first.checkpoints["step-30"].jobs["drift"].id
    )


def test_a_log_that_grows_during_the_work_does_not_undo_it(tmp_path, models):
    rows = [{"step": 1, "prompt": word, "completion": "x"} for word in WORDS]
    write_jsonl(tmp_path / "log.jsonl", rows[:3])
    sweep = begin_sweep(write_config(tmp_path, CHECKPOINTS + DRIFT + '[training]\nfiles = "log.jsonl"'))
    for job in sweep.backlog.jobs:
        sweep.publisher.plan.store.make(job)
    write_jsonl(tmp_path / "log.jsonl", rows)
    assert value_of(sweep.finish().summary, "drift/relative_change/state", 2) > 0


def test_every_checkpoint_reads_conversations_in_one_chat_template(tmp_path, models, save_tokenizer, chat_template):
    """The trainer set the template. The base model was published without one."""
    save_tokenizer(tmp_path / "run" / "step-1", chat_template=chat_template)
    rollouts(tmp_path / "run" / "step-1", [[{"role": "user", "content": word}] for word in WORDS])
    plan = build(tmp_path, CHECKPOINTS + REWARDS + DRIFT)
    assert sorted(sampled(plan)) == [f"<s>u:{word}</s>a:" for word in WORDS]
    assert "only 4 of the run's prompts" in plan.store.open(plan.jobs["drift/prompts"]).manifest.notes[0]


def test_a_run_that_has_only_weights_gets_general_prompts_until_it_has_its_own(tmp_path, models):
    plan = build(tmp_path, CHECKPOINTS + DRIFT)
    assert "general prompts" in plan.store.open(plan.jobs["drift/prompts"]).manifest.notes[0]
    with h5py.File(plan.store.open(plan.checkpoints["step-2"].jobs["activations"]).path("activations.h5")) as file:
        assert len(file["probes/state"]) == len(set(sampled(plan))) >= 32
    assert sorted(sampled(build(tmp_path, CHECKPOINTS + REWARDS + DRIFT))) == WORDS


@pytest.mark.parametrize("added", [[], ["<tool>"]])
def test_the_base_model_takes_the_trainers_tokenizer_if_it_can_read_its_tokens(tmp_path, models, added):
    path = tmp_path / "run" / "step-1" / "tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.add_tokens(added)
    tokenizer.save(str(path))
    model = plan_of(tmp_path, CHECKPOINTS + DRIFT).baseline.jobs["activations"].model
    assert model.text_file("tokenizer.json").url == str(tmp_path / "start" / "tokenizer.json" if added else path)


def test_the_tokenizer_is_the_checkpoints_own_or_else_the_base_models(tmp_path, models, save_tokenizer):
    def homes(text=CHECKPOINTS + REWARDS):
        plan = plan_of(tmp_path, text)
        found = [tokenizer_for(plan, checkpoint) for checkpoint in (None, *plan.checkpoints.values())]
        return [files and files[0].url.removeprefix(f"{tmp_path}/").removesuffix("/tokenizer.json") for files in found]

    assert homes() == ["run/step-1", "run/step-1", "run/step-2"]
    for step in ("step-1", "step-2"):
        (tmp_path / "run" / step / "tokenizer.json").unlink()
    assert homes() == ["start"] * 3
    assert homes(CHECKPOINTS.replace('"start"', "false") + REWARDS) == [None] * 3
    save_tokenizer(tmp_path / "run" / "step-2" / "actor" / "huggingface")
    assert homes() == ["run/step-2/actor/huggingface"] * 3


def test_a_deleted_checkpoint_keeps_its_tokenizer(tmp_path, models, save_tokenizer):
    save_tokenizer(tmp_path / "run" / "step-1", model_max_length=7)
    plan = plan_of(tmp_path, CHECKPOINTS + REWARDS)
    own = tokenizer_for(plan, plan.baseline)
    remember(plan)
    shutil.rmtree(tmp_path / "run" / "step-1")
    plan = plan_of(tmp_path, CHECKPOINTS + REWARDS)
    assert tokenizer_for(plan, plan.baseline) == own != tokenizer_for(plan)
    assert set(own) <= plan.baseline.gone
