"""Rewards as the trainer ran them: its logged scores, its dataset, and the arguments that it passed."""

import csv
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import posteval
from helpers import finding_codes, value_of, write_config, write_jsonl

FUNCTION = '[[rewards]]\nname = "r"\nuse = "rewards.py:f"\n'
BOTH = FUNCTION + 'column = "logged"\n'
LENGTH = "def f(completions): return [len(text) for text in completions]"


def scores(run, name="r", checkpoint="step-1"):
    return run.rollouts(checkpoint)[name].to_list()


def said(run):
    return " ".join(item["message"] for item in (*run.summary["findings"], *run.summary["notes"]))


def logged(*scores):
    return [{"sample_id": n, "output_text": "x" * n, "logged": score} for n, score in enumerate(scores, 1)]


def test_the_logs_scores_are_used_where_they_exist_and_the_function_scores_the_rest(evaluate):
    without = [{"sample_id": 1, "output_text": "abcde"}]
    run = evaluate(BOTH, LENGTH, [logged(1, 2.00001, None, 40), without])
    assert (scores(run), scores(run, checkpoint="step-2")) == ([1, 2.00001, 3, 40], [5])
    assert finding_codes(run.summary) == ["reward_mismatch"]
    assert "on 1 of the 3 rows compared" in said(run)
    assert "step-1.jsonl, row 4: the log has 40" in said(run)
    (differing,) = run.named("step-1").artifacts["reward/r"].table("disagreements.parquet").to_pylist()
    assert (differing["line"], differing["logged"], differing["computed"]) == (4, 40, 4)


@pytest.mark.parametrize("compared", [0, 3])
def test_the_function_is_called_only_on_a_sample_of_the_logged_rows(evaluate, tmp_path, compared):
    source = (
        f"def f(solution_str):\n    open({str(tmp_path / 'calls')!r}, 'a').write('x')\n    return len(solution_str)"
    )
    (tmp_path / "calls").touch()
    run = evaluate(f"{BOTH}compare_rows = {compared}", source, [logged(*range(1, 21))])
    assert (len((tmp_path / "calls").read_text()), run.summary["findings"]) == (compared, [])


def test_the_logs_scores_stand_while_the_function_cannot_be_imported(evaluate, tmp_path):
    source = f"open({str(tmp_path / 'key')!r})\n{LENGTH}"
    run = evaluate(BOTH, source, [logged(1, 2)])
    assert scores(run) == [1, 2] and "could not be compared with its logged scores on 2 rows" in said(run)
    (tmp_path / "key").touch()
    assert "agrees with its logged scores on all 2 rows" in said(evaluate())


def test_a_built_in_grader_with_no_ground_truth_leaves_the_logs_scores(evaluate):
    run = evaluate('[[rewards]]\nname = "r"\ncolumn = "logged"\nuse = "math.numeric"', checkpoints=[logged(1, 0)])
    assert scores(run) == [1, 0] and "needs a ground truth" in said(run)


def test_edited_completions_get_the_inputs_fields_and_the_functions_score_and_not_the_logs(evaluate):
    truths = [f"{n}/{n}" for n in range(1, 5)]
    rows = [{"sample_id": gt, "output_text": f"<answer>{gt}</answer>", "gt": gt, "logged": 1} for gt in truths]
    source = "def f(completions, gt): return [f'>{truth}<' in text for text, truth in zip(completions, gt)]"
    run = evaluate(BOTH + '[audit]\narchetypes = "math"', source, [rows])
    kinds = run.summary["audit"]["current"]["archetypes"]["kinds"]
    assert (kinds["bare_right"]["total"]["mean"], kinds["bare_wrong"]["total"]["mean"]) == (1, 0)


def test_a_column_of_the_training_log_or_of_the_evaluation_alone_fails_neither(evaluate, tmp_path):
    write_jsonl(tmp_path / "log/1.jsonl", logged(1, 0))
    rewards = "".join(f'[[rewards]]\nname = "{name}"\ncolumn = "{name}"\n' for name in ("logged", "right", "loged"))
    rows = [{"sample_id": 1, "output_text": "x", "right": 1}]
    run = evaluate(f'[training]\nfiles = "log/*.jsonl"\n{rewards}', checkpoints=[rows])
    assert (value_of(run.summary, "reward/right"), value_of(run.summary, "reward/logged")) == (1, None)
    assert run.training.checkpoints[0].value("reward/logged") == 0.5
    for name in ("logged", "right"):
        assert f"{name} is only a logged column, which these rollouts don't have" in said(run)
    (finding,) = run.summary["findings"]
    assert "No file has the column of loged" in finding["message"] and "Did you mean 'logged'" in finding["message"]


DATASET = [
    {"question": "What is 2 + 3?", "answer": "5", "level": 1},
    {"question": "What is 4 + 4?", "answer": "8", "level": 2},
    {"question": "What is 4 + 4?", "answer": "8", "level": 2},
    {"question": "What is red?", "answer": "1", "level": 3},
    {"question": "What is red?", "answer": "2", "level": 3},
]
ASKED = [
    {"prompt": f"system\nBe brief.\nuser\n{question}\nassistant\n", "completion": text, "logged": 0.5}
    for question, text in [("What is 2 + 3?", "5"), ("What is 4 + 4?", "7"), ("What is red?", "1"), ("Who?", "0")]
]
NEEDS = """
def level(completions, **kwargs): return kwargs["level"]
def solved(completions, solution): return [text == truth for text, truth in zip(completions, solution)]
def digits(completions, solution, **kwargs):
    answer = [text.isdigit() for text in completions]
    return answer
"""
LOGGED = '[[rewards]]\nname = "logged"\ncolumn = "logged"\n'


@pytest.fixture(scope="module")
def all_kinds(tmp_path_factory):
    """Rewards of every kind. The functions stay in one file, so that the tests share their worker processes."""
    path = tmp_path_factory.mktemp("functions") / "rewards.py"
    path.write_text(NEEDS)
    names = ("level", "solved", "digits")
    functions = "".join(f'[[rewards]]\nname = "{n}"\nuse = "{path}:{n}"\nmessages = false\n' for n in names)
    return f'{functions}[[rewards]]\nname = "graded"\nuse = "math.numeric"\n{LOGGED}'


def save_as(kind, folder):
    if kind == "several files":
        write_jsonl(folder / "train/0.jsonl", DATASET[:2])
        write_jsonl(folder / "train/1.jsonl", DATASET[2:])
        return '["train/*.jsonl"]'
    if kind == "messages in Parquet":
        rows = [{**row, "prompt": [{"role": "user", "content": row["question"]}]} for row in DATASET]
        pq.write_table(pa.Table.from_pylist(rows).drop_columns("question"), folder / "train.parquet")
        return '"train.parquet"'
    with (folder / "train.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["Training set"], ["Question", "ANSWER", "level"], *(row.values() for row in DATASET), []]
        csv.writer(file, delimiter=";").writerows(rows)
    return '"train.csv"'


@pytest.mark.parametrize("kind", ["several files", "messages in Parquet", "a spreadsheet"])
def test_only_rewards_that_need_the_dataset_leave_its_unmatched_prompts_unscored(evaluate, tmp_path, all_kinds, kind):
    run = evaluate(f"[data]\nfile = {save_as(kind, tmp_path)}\n{all_kinds}", checkpoints=[ASKED])
    assert scores(run, "level") == [1, 2, None, None]
    assert scores(run, "solved") == scores(run, "graded") == [1, 0, None, None]
    assert (scores(run, "digits"), scores(run, "logged")) == ([1] * 4, [0.5] * 4)
    assert set(finding_codes(run.summary)) == {"unmatched_prompts"}
    assert "1 of 4 prompts are not in" in said(run) and "1 of 4 prompts are in" in said(run)


@pytest.mark.parametrize("only_logged", [False, True])
def test_a_dataset_that_matches_no_prompt_is_named_and_the_rest_still_runs(evaluate, tmp_path, all_kinds, only_logged):
    write_jsonl(tmp_path / "other.jsonl", [{"question": "Why?", "answer": "1", "level": 1}])
    run = evaluate(f'[data]\nfile = "other.jsonl"\n{LOGGED if only_logged else all_kinds}', checkpoints=[ASKED])
    assert (run.named("step-1").status, value_of(run.summary, "reward/logged")) == ("complete", 0.5)
    assert set(finding_codes(run.summary)) == {"unmatched_prompts"}
    assert "None of the 4 prompts is in other.jsonl" in said(run) and "`data.file`" in said(run)


def test_a_function_with_no_way_to_a_field_does_not_need_it_for_merely_naming_it(evaluate, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", DATASET)
    source = 'def f(completions): return [float("answer" not in text) for text in completions]'
    run = evaluate(f'[data]\nfile = "train.jsonl"\n{FUNCTION}messages = false', source, [ASKED])
    assert scores(run) == [1, 1, 1, 1]


@pytest.mark.parametrize("truth", [{}, {"ground_truth": "1"}])
def test_a_true_metric_scores_the_training_log_only_if_that_has_ground_truths(evaluate, tmp_path, truth):
    write_jsonl(tmp_path / "log/1.jsonl", [{"sample_id": n, "output_text": "1"} | truth for n in range(2)])
    reward = '[[rewards]]\nname = "r"\nuse = "math.numeric"\nweight = 0'
    rows = [{"sample_id": 1, "output_text": "2", "ground_truth": "2"}]
    run = evaluate(f'[training]\nfiles = "log/*.jsonl"\n{reward}', checkpoints=[rows])
    assert (run.failures(), scores(run), scores(run, checkpoint=1)) == ([], [1], [1, 1] if truth else [None, None])
    assert ("r can't score the training log" in said(run)) != bool(truth)


def test_evaluation_rollouts_with_their_own_truth_need_no_dataset_row(evaluate, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [row | {"extra_info": {"index": 0}} for row in DATASET])
    rows = [row | {"ground_truth": truth} for row, truth in zip(ASKED, "5720", strict=True)]
    rewards = "".join(f'[[rewards]]\nname = "{use}"\nuse = "math.{use}"\n' for use in ("numeric", "symbolic"))
    run = evaluate(f'[data]\nfile = "train.jsonl"\n{rewards}', checkpoints=[rows])
    assert scores(run, "numeric") == scores(run, "symbolic") == [1, 1, 0, 1]
    assert run.summary["findings"] == []


@pytest.mark.parametrize(
    ("rows", "setting", "reason"),
    [
        ([{"text": "Q"}], "", "line 1: can't tell which field is the prompt"),
        (DATASET, 'ground_truth = "anser"', "no field 'anser'.*Did you mean 'answer'"),
        ([], "", "train.jsonl holds no records"),
    ],
)
def test_a_dataset_that_cannot_be_read_says_why(evaluate, tmp_path, rows, setting, reason):
    write_jsonl(tmp_path / "train.jsonl", rows)
    run = evaluate(f'[data]\nfile = "train.jsonl"\n{setting}\n{FUNCTION}', LENGTH, [ASKED])
    assert re.search(reason, run.named("step-1").errors[0])


def spy(tmp_path, parameters, passed, result):
    """A function that saves what it is passed."""
    path = tmp_path / "passed.json"
    source = (
        f"import json\ndef f({parameters}):\n    json.dump({passed}, open({str(path)!r}, 'w'))\n    return {result}"
    )
    return source, lambda: json.loads(path.read_text())


def test_verl_gets_the_whole_decoded_output_and_the_datasets_extra_info(evaluate, tmp_path):
    row = {"data_source": "gsm8k", "reward_model": {"ground_truth": "5"}, "extra_info": {"split": "train"}}
    write_jsonl(tmp_path / "train.jsonl", [row | {"prompt": [{"role": "user", "content": "What is 2 + 3?"}]}])
    output = '<tool_call>{"name": "add", "arguments": {}}</tool_call>\nuser\n<tool_response>\n5\n</tool_response>'
    output += "\n<tool_response>\nok\n</tool_response>\nassistant\nIt is 5."
    source, passed = spy(tmp_path, "solution_str, **more", "[solution_str, more]", "1")
    dump = [{"input": ASKED[0]["prompt"], "output": output, "score": 1}]
    evaluate(f'[data]\nfile = "train.jsonl"\n{FUNCTION}', source, [dump])
    # verl counts the prompt, two turns of the model, and one of the tools.
    extra_info = {"split": "train", "num_turns": 4, "rollout_reward_scores": {}}
    assert passed() == [output, {"data_source": "gsm8k", "ground_truth": "5", "extra_info": extra_info}]


def test_trl_gets_every_turn_and_the_datasets_messages(evaluate, tmp_path):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2 + 3?"}]
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    turns = [
        {"role": "assistant", "content": "", "reasoning_content": "Add them.", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "5"},
        {"role": "assistant", "content": "5"},
    ]
    write_jsonl(tmp_path / "train.jsonl", [{"prompt": prompt}])
    source, passed = spy(tmp_path, "prompts, completions", "[prompts, completions]", "[1]")
    evaluate(f'[data]\nfile = "train.jsonl"\n{FUNCTION}', source, [[ASKED[0] | {"completion": turns}]])
    assert passed() == [[prompt], [turns]]


@pytest.mark.parametrize(
    ("parameters", "setting", "result"),
    [
        ("queries, prompts, labels", "", "{'rewards': np.array([2.0]), 'scores': [1], 'extra_logs': {'right': [1]}}"),
        ("queries, prompts, labels, **kwargs", "", "np.array([2.0])"),
        ("texts, prompts, labels", 'convention = "openrlhf"', "{'rewards': 2}"),
    ],
)
def test_openrlhf_gets_the_prompt_with_the_completion(evaluate, tmp_path, parameters, setting, result):
    source, passed = spy(tmp_path, parameters, f"[{parameters.partition(',')[0]}, prompts, labels]", result)
    rows = [{"prompt": "2 + 3 = ", "completion": "5", "ground_truth": "five"}]
    run = evaluate(FUNCTION + setting, f"import numpy as np\n{source}", [rows])
    assert (scores(run), passed()) == ([2], [["2 + 3 = 5"], ["2 + 3 = "], ["five"]])
    assert run.named("step-1").value("component.right/r") == (1 if "right" in result else None)


def save_tokenizer(folder, words):
    vocabulary = {word: number for number, word in enumerate(["<end>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')


def test_completion_ids_come_from_the_checkpoints_tokenizer_and_only_their_readers_depend_on_it(tmp_path):
    rows = [{"output_text": "a b"}, {"output_text": "b", "finish_reason": "length"}, {"output_text": "a a a"}]
    folder = write_jsonl(tmp_path / "step-1/rank_0.jsonl", [row | {"sample_id": 1} for row in rows]).parent
    source, passed = spy(tmp_path, "completion_ids, **kwargs", "completion_ids", "[1] * 3")
    (tmp_path / "rewards.py").write_text(f"{source}\n{LENGTH.replace('f(', 'plain(')}")
    plain = '[[rewards]]\nname = "plain"\nuse = "rewards.py:plain"'
    config = write_config(tmp_path, f'[checkpoints]\nglob = "step-*"\n[shards]\nmax_tokens = 3\n{FUNCTION}{plain}')
    keys = set()
    for words, expected in (("ab", [[1, 2, 0], [2], [1, 1, 1]]), ("ba", [[2, 1, 0], [1], [2, 2, 2]])):
        save_tokenizer(folder, words)
        keys.add(posteval.evaluate(config).named("step-1").artifacts["reward/plain"].manifest.key)
        assert passed() == expected
    assert len(keys) == 1


def test_a_function_that_needs_tokens_says_where_they_come_from(evaluate):
    run = evaluate(FUNCTION, "def f(completion_ids): return list(map(len, completion_ids))", [logged(1)])
    assert "no tokenizer was found. Name the model in `checkpoints.base`" in run.named("step-1").errors[0]


def test_reinforce_plus_plus_weighs_each_step_of_a_log_by_its_own_tokens(evaluate):
    rows = [
        {"sample_id": step, "step": step, "output_text": "x", "logged": score * step, "completion_tokens": tokens}
        for step in (1, 2)
        for score, tokens in ((1, 1), (0, 3))
    ]
    settings = '[advantage]\nestimator = "reinforce_plus_plus"\n[[rewards]]\nname = "r"\ncolumn = "logged"'
    # The tokens of step 1 carry 1, 0, 0, 0: a mean of 0.25, and a sample deviation of 0.5.
    assert scores(evaluate(settings, checkpoints=[rows]), "advantage") == pytest.approx([1.5, -0.5] * 2)
