"""Finding checkpoints, and `posteval init` on each trainer's layout."""

import tomllib
from itertools import product

import pytest

from helpers import finding_codes, summarise, value_of, write_jsonl
from posteval.cli.main import main
from posteval.core.checkpoints import Checkpoints, discover
from posteval.core.errors import InputError
from posteval.core.starter.proposal import propose
from posteval.core.starter.survey import survey
from posteval.core.starter.template import configuration

ROW = {"sample_id": 1, "output_text": "2", "gt": "2"}


@pytest.mark.parametrize(
    ("pattern", "paths", "expected"),
    [
        ("global_step_*/actor", ["global_step_5/actor"], [("global_step_5", 5)]),
        ("checkpoint-*", ["checkpoint-10", "checkpoint-9"], [("checkpoint-9", 9), ("checkpoint-10", 10)]),
        (
            "global_step*_hf",
            ["global_step20_hf", "global_step3_hf", "global_step3"],
            [("global_step3_hf", 3), ("global_step20_hf", 20)],
        ),
        ("*/actor", ["global_step_10/actor", "global_step_5/actor"], [("global_step_5", 5), ("global_step_10", 10)]),
        (
            "*",
            ["final", "qwen2.5-7b-step100", "sft", "step20-lr3"],
            [("sft", None), ("step20-lr3", 20), ("qwen2.5-7b-step100", 100), ("final", None)],
        ),
    ],
)
def test_checkpoints_are_ordered_by_step(tmp_path, pattern, paths, expected):
    for path in paths:
        (tmp_path / path).mkdir(parents=True)
    assert [(c.name, c.step) for c in discover(Checkpoints(glob=f"{tmp_path}/{pattern}"))] == expected


def test_two_checkpoints_of_one_name_are_refused(tmp_path):
    for name in ("1.jsonl", "1.csv", "2.csv"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="Two checkpoints are named '1'"):
        discover(Checkpoints(glob=f"{tmp_path}/*"))


def test_a_hugging_face_run_gets_a_glob_that_finds_later_checkpoints(tmp_path):
    run = tmp_path / "run [a]"
    for step in (100, 200):
        write_jsonl(run / f"checkpoint-{step}/eval/rank_0.jsonl", [ROW])
        (run / f"checkpoint-{step}/trainer_state.json").write_text('{"loss": NaN}')
    text = configuration(propose(run, {}), "run", tmp_path)
    for rank in (0, 1):
        write_jsonl(run / f"checkpoint-1050/eval/rank_{rank}.jsonl", [ROW])
    summary = summarise(tmp_path, text)
    assert [(c["step"], c["rows"]) for c in summary["checkpoints"]] == [(100, 1), (200, 1), (1050, 2)]
    assert value_of(summary, "reward/correct") == 1


def verl_dump(step, score, prompts="pq"):
    return [{"input": prompt, "output": "a", "score": score, "step": step} for prompt in prompts]


def initialised(folder, files):
    for name, rows in files.items():
        write_jsonl(folder / "run" / name, rows)
    return summarise(folder, configuration(propose(folder / "run", {}), "run", folder))


def settings_for(folder, **options):
    return tomllib.loads(configuration(propose(folder / "run", **options), "run", folder))


@pytest.mark.parametrize(("training", "validation"), [("rollouts", "validation"), ("a", "b")])
def test_of_verls_two_folders_one_is_the_log_and_one_the_evaluation(tmp_path, training, validation):
    files = {f"{training}/{step}.jsonl": verl_dump(step, 0, [f"p{step}", f"q{step}"]) for step in range(1, 5)}
    summary = initialised(tmp_path, files | {f"{validation}/{step}.jsonl": verl_dump(step, 1) for step in (0, 2, 4)})
    assert [value_of(summary, "reward/score", index) for index in range(3)] == [1, 1, 1]
    assert {window["metrics"]["reward/score"]["value"] for window in summary["training"]["windows"]} == {0}


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        (["val/0.jsonl", "val/7.jsonl", "val/10.jsonl"], "val/{step}.jsonl"),
        (["val/v2-step007.jsonl"], "val/v2-step{step}.jsonl"),
        (["out/step_5/eval.jsonl", "out/step_7/eval.jsonl"], "out/step_{step}/eval.jsonl"),
    ],
)
def test_weights_and_rollouts_that_lie_apart_are_joined(tmp_path, files, pattern):
    for step in (5, 10, 15):
        write_jsonl(tmp_path / f"run/ckpt/global_step_{step}/actor/huggingface/model.safetensors", [])
    (tmp_path / "run/out/step_6").mkdir(parents=True)  # a step that was not evaluated
    for file in files:
        write_jsonl(tmp_path / "run" / file, verl_dump(None, 1))
    settings = settings_for(tmp_path)
    found = (settings["checkpoints"]["glob"], settings["shards"]["files"], settings["inference"]["model"])
    assert found == ("run/ckpt/global_step_*", f"run/{pattern}", "actor/huggingface")
    assert "Left out" not in " ".join(propose(tmp_path / "run").remarks.unknown)


def test_rollouts_with_no_step_to_join_by_are_named(tmp_path):
    write_jsonl(tmp_path / "run/checkpoint-5/model.safetensors", [])
    for name in ("base", "step-5"):
        write_jsonl(tmp_path / f"run/val/{name}.jsonl", verl_dump(None, 1))
    assert settings_for(tmp_path)["shards"]["files"] == "run/val/step-{step}.jsonl"
    assert "val/base.jsonl. Without a step" in " ".join(propose(tmp_path / "run").remarks.unknown)


def test_verls_shards_get_its_merger_and_its_second_copy_of_the_score_is_left_out(tmp_path):
    for step in (1, 2):
        write_jsonl(tmp_path / f"run/global_step_{step}/actor/model_world_size_2_rank_0.pt", [])
        write_jsonl(tmp_path / f"run/train/{step}.jsonl", verl_dump(step, 0))
        write_jsonl(tmp_path / f"run/val/{step}.jsonl", [row | {"reward": step} for row in verl_dump(step, step)])
    settings = settings_for(tmp_path)
    assert [reward["name"] for reward in settings["rewards"]] == ["score"]
    assert settings["checkpoints"] == {
        "glob": "run/global_step_*",
        "convert": "python -m verl.model_merger merge --backend fsdp "
        "--local_dir {checkpoint}/actor --target_dir {output}",
    }
    assert (settings["shards"]["files"], settings["inference"]["model"]) == ("run/val/{step}.jsonl", ".")


def test_weights_that_no_known_merger_reads_are_named(tmp_path):
    for step in (1, 2):
        write_jsonl(tmp_path / f"run/step_{step}/__0_0.distcp", [])
        write_jsonl(tmp_path / f"run/val/{step}.jsonl", verl_dump(step, step))
    assert "The weights of 2 checkpoints" in " ".join(propose(tmp_path / "run").remarks.off)


def test_a_link_to_the_last_checkpoint_is_no_checkpoint(tmp_path):
    write_jsonl(tmp_path / "run/checkpoint-5/model.safetensors", [])
    (tmp_path / "run/last").symlink_to("checkpoint-5")
    assert settings_for(tmp_path)["checkpoints"]["glob"] == "run/checkpoint-*"


def test_a_missing_base_model_is_not_called_the_baseline(tmp_path):
    write_jsonl(tmp_path / "run/checkpoint-5/adapter_model.safetensors", [])
    write_jsonl(tmp_path / "run/checkpoint-5/adapter_config.json", [{"base_model_name_or_path": "/gone/model"}])
    assert "/gone/model, which is not there" in " ".join(propose(tmp_path / "run").remarks.unknown)
    with pytest.raises(InputError, match="--base: /gone/too is neither"):
        propose(tmp_path / "run", base="/gone/too")


def test_a_training_log_with_no_steps_is_not_called_an_evaluation_in_silence(tmp_path):
    write_jsonl(
        tmp_path / "train_log.jsonl", [{"prompt": "q", "completion": "a", "reward": 1, "it": n} for n in (1, 2)]
    )
    assert "add --field step=FIELD" in " ".join(propose(tmp_path).remarks.unknown)
    assert propose(tmp_path, {"step": "it"}).found.training


def test_init_stops_at_a_log_that_it_cannot_read(tmp_path):
    (tmp_path / "log.csv").write_text("step;prompt;completion;acc;advantage\n1;q;a;1;0,5\n1;q;b;0;-0,5\n")
    with pytest.raises(InputError, match="line 2: advantage is '0,5'"):
        propose(tmp_path)


def test_prime_rls_splits_are_kept_apart_and_its_copies_left_out(tmp_path):
    trace = {"task": {"key": "k"}, "nodes": [{"message": {"role": "assistant", "content": "2"}, "sampled": True}]}
    for step, split, subset in product((1, 2), ("train", "eval"), ("all", "effective")):
        rewards = {"right": {"score": step, "weight": 2}, "short": {"score": step * step, "weight": 0.5}}
        path = tmp_path / f"run/rollouts/step_{step}/{split}/{subset}/traces.jsonl"
        write_jsonl(path, [trace | {"rewards": rewards}])
    settings = settings_for(tmp_path)
    assert settings["training"]["files"] == "run/rollouts/step_*/train/all/traces.jsonl"
    assert (settings["checkpoints"]["glob"], settings["shards"]["files"]) == (
        "run/rollouts/step_*",
        "eval/all/traces.jsonl",
    )
    assert {reward["name"]: reward["weight"] for reward in settings["rewards"]} == {"right": 2, "short": 0.5}


def test_the_logs_of_several_runs_are_never_taken_for_one(tmp_path):
    for name in ("seed1", "seed2"):
        write_jsonl(tmp_path / f"run/{name}.jsonl", verl_dump(1, 0) + verl_dump(2, 1))
    with pytest.raises(InputError, match="both hold step 1, so they seem to be logs of different runs"):
        propose(tmp_path / "run")


def test_a_dataset_and_a_base_model_beside_the_run_are_no_checkpoints(tmp_path):
    for folder in ("base-model", "out/checkpoint-1", "out/checkpoint-2"):
        write_jsonl(tmp_path / f"run/{folder}/model.safetensors", [])
    write_jsonl(tmp_path / "run/train.jsonl", [{"prompt": "q", "solution": "1"}])
    settings = settings_for(tmp_path, base=tmp_path / "run/base-model")
    assert settings["checkpoints"] == {"glob": "run/out/checkpoint-*", "base": "run/base-model"}
    assert (settings["inference"]["inputs"], "shards" in settings) == ("prompts", False)
    assert "checkpoint-1, is already trained" in " ".join(propose(tmp_path / "run").remarks.unknown)


@pytest.mark.parametrize("as_data", [False, True])
def test_a_file_of_pairs_is_recognised(tmp_path, as_data):
    write_jsonl(tmp_path / "run/step-1/rank_0.jsonl", [ROW])
    name = "pairs.jsonl" if as_data else "run/pairs.jsonl"
    pairs = write_jsonl(tmp_path / name, [{"prompt": "q", "chosen": "2", "rejected": "3"}])
    settings = settings_for(tmp_path, data=pairs if as_data else None)
    assert (settings["preference"], "data" in settings) == ({"pairs": name}, False)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("samples_gsm8k_2025-01-02T03-04-05.6.jsonl", "samples_gsm8k_*.jsonl"),
        ("2025-01-02T03-04-05+00-00_gsm8k_Ab3.jsonl", "*.jsonl"),
    ],
)
def test_a_pattern_outlasts_the_time_in_a_harnesss_file_name(tmp_path, name, pattern):
    write_jsonl(tmp_path / "run/step-1" / name, [ROW])
    assert settings_for(tmp_path)["shards"]["files"] == pattern


@pytest.mark.parametrize(
    ("weights", "decoy", "pattern", "model"),
    [
        ("checkpoint-{}/model.safetensors", "model.safetensors", "checkpoint-*", "."),
        ("global_step_{}/actor/huggingface/model.safetensors", "latest.txt", "global_step_*", "actor/huggingface"),
        ("global_step{}_hf/model.safetensors", "global_step5/state.pt", "global_step*_hf", "."),
    ],
)
def test_folders_of_weights_are_found(tmp_path, weights, decoy, pattern, model):
    for path in (weights.format(5), weights.format(10), decoy):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    found = survey(tmp_path, {})
    assert (found.glob, found.model) == (f"{tmp_path}/{pattern}", model)


def test_the_command_says_which_field_it_cant_tell_and_never_overwrites(tmp_path, monkeypatch, capsys):
    def init(*options):
        monkeypatch.setattr("sys.argv", ["posteval", "init", "run", *options])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "run/1.jsonl", [{"qid": 1, "said": "2", "gold": "2"}])
    code, errors = init()
    assert code == 2
    assert "can't tell which field is the completion. Its fields are qid, said, gold" in errors
    assert not (tmp_path / "posteval.toml").exists()

    assert init("--field", "completion=said")[0] == 0
    assert value_of(summarise(tmp_path, (tmp_path / "posteval.toml").read_text()), "reward/correct") == 1
    assert "already exists" in init()[1]


@pytest.mark.parametrize(
    "names",
    [
        ["samples_step5", "samples_step10"],
        ["eval_step5_rank0", "eval_step10_rank0"],
        ["sft", "step_5", "step_10", "final"],
    ],
)
def test_a_file_a_step_is_a_checkpoint_each(tmp_path, names):
    summary = initialised(tmp_path, {f"{name}.jsonl": [ROW] for name in names})
    assert [checkpoint["name"] for checkpoint in summary["checkpoints"]] == names


@pytest.mark.parametrize(
    ("layout", "fix"),
    [("step{0}_rank{1}.jsonl", "Move each step's"), ("seed{1}/checkpoint-{0}/rank_0.jsonl", "Name that folder")],
)
def test_the_shards_of_several_steps_are_never_taken_for_one_checkpoint(tmp_path, layout, fix):
    with pytest.raises(InputError, match=f"2 steps, from 5 to 10. {fix}"):
        initialised(tmp_path, {layout.format(step, other): [ROW] for step in (5, 10) for other in (0, 1)})


@pytest.mark.parametrize(("truth", "findings"), [("2", []), ("3", ["colliding_ids"]), (None, ["colliding_ids"])])
def test_one_id_for_two_questions_is_a_finding(tmp_path, truth, findings):
    summary = initialised(tmp_path, {"step-1/rank_0.jsonl": [ROW], "step-1/rank_1.jsonl": [ROW | {"gt": truth}]})
    assert [code for code in finding_codes(summary) if code != "reward_errors"] == findings


def test_each_of_the_harnesss_tasks_brings_its_metrics(tmp_path):
    files = {
        f"samples_{task}_2025-01-02T03-04-05.6.jsonl": [{"doc_id": 0, "resps": [["x"]], "metrics": [name], name: value}]
        for task, name, value in (("arc", "acc", 0), ("gsm8k", "exact_match", 1))
    }
    summary = initialised(tmp_path, files)
    assert [value_of(summary, f"reward/{name}") for name in ("acc", "exact_match", "total")] == [0, 1, 0.5]


def test_an_empty_first_completion_hides_no_field(tmp_path):
    rows = [{"problem": "q", "response": text, "answer": "2"} for text in ("", "x")]
    assert survey(write_jsonl(tmp_path / "1.jsonl", rows), {}).shards.guess.fields["completion"] == "response"
