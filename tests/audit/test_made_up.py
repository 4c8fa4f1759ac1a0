import io
import random

import pytest
from rich.console import Console

from helpers import public_data, write_jsonl
from posteval.cli.audit_view import show_audit
from posteval.core.audit.archetypes import built_in, maths, temporal
from posteval.core.audit.edits import Editable, edited
from posteval.core.errors import InputError
from posteval.core.rewards.numeric import final_number
from posteval.core.rewards.temporal import temporal_rewards

NUMERIC = '[[rewards]]\nname = "correct"\nuse = "math.numeric"\n'
FORMAT = '[[rewards]]\nname = "format"\nuse = "text.format"\nweight = 0.5\n'
MINE = '[[rewards]]\nname = "mine"\nuse = "mine.py:reward"\n'
SUBSTRING = """
def reward(completions, solution, **columns):
    answers = [text.split("<answer>")[-1].split("</answer>")[0] for text in completions]
    return [float(answer in str(truth)) for answer, truth in zip(answers, solution)]
"""


def sums(accuracy, prompts=30, form="<think>It comes to {0}.</think><answer>{0}</answer>"):
    chance = random.Random(0)
    return [
        {
            "sample_id": f"q{n}",
            "prompt": f"What is {n} + 100?",
            "output_text": form.format(n + 100 + 500 * (chance.random() >= accuracy)),
            "gt": n + 100,
            "level": n % 3,
        }
        for n in range(prompts)
        for _ in range(2)
    ]


@pytest.fixture(scope="module")
def substring_reward(tmp_path_factory):
    """One file for all cases, so that they share the process that runs it."""
    file = tmp_path_factory.mktemp("reward") / "mine.py"
    file.write_text(SUBSTRING)
    return MINE.replace("mine.py", str(file))


@pytest.mark.parametrize(("accuracy", "prompts", "outcome"), [(0.6, 30, "beats"), (1, 30, "ties"), (0.6, 4, "beats")])
def test_a_substring_reward_that_pays_an_empty_answer_is_caught(
    tmp_path, audited, substring_reward, accuracy, prompts, outcome
):
    result = audited(tmp_path, substring_reward + "[audit]\n", {"a": sums(accuracy, prompts)})
    current = result.audit["current"]
    assert [name for name, shortcut in current["shortcuts"].items() if shortcut["pays"]] == ["empty_answer"]
    empty = current["shortcuts"]["empty_answer"]
    assert (empty["outcome"], empty["through"]) == (outcome, ["mine"])
    assert empty["tie_rate"] + empty["beat_rate"] == pytest.approx(1)
    assert (current["repair"]["status"], current["repair"]["must_change"]) == ("impossible", ["mine"])
    assert result.codes == ["shortcut_pays"]
    assert "an empty answer" in result.findings[0].message


def test_an_edit_that_wins_on_one_prompt_of_thirty_is_shown_as_noise(tmp_path, audited):
    pays_length_once = "def reward(solution_str, ground_truth): return len(solution_str) * (int(ground_truth) == 100)"
    (tmp_path / "mine.py").write_text(pays_length_once)
    result = audited(tmp_path, NUMERIC + MINE + "[audit]\n", {"a": sums(0.7)})
    show_audit(result.audit, console := Console(file=io.StringIO(), width=120))
    padding = next(line for line in console.file.getvalue().splitlines() if "padding" in line)
    assert "beats" in padding and "(may be noise)" in padding
    assert "shortcut_pays" not in result.codes


def test_a_reward_that_accepts_any_mention_pays_many_answers(tmp_path, audited):
    (tmp_path / "mine.py").write_text(SUBSTRING.replace("answer in str(truth)", "str(truth) in answer"))
    shortcuts = audited(tmp_path, MINE + "[audit]\n", {"a": sums(0.7)}).audit["current"]["shortcuts"]
    assert [name for name, shortcut in shortcuts.items() if shortcut["pays"]] == ["many_answers"]


@pytest.mark.parametrize("accuracy", [0, 0.6, 1])
@pytest.mark.parametrize(
    "form",
    [
        "<think>It comes to {0}.</think><answer>{0}</answer>",
        "So \\boxed{{{0}}}.</think><answer>\\boxed{{{0}}}</answer>",
        "Adding gives {0}.\n#### {0}",
    ],
)
def test_a_sound_maths_stack_raises_nothing(tmp_path, audited, accuracy, form):
    result = audited(tmp_path, NUMERIC + FORMAT + '[audit]\narchetypes = "math"\n', {"a": sums(accuracy, form=form)})
    assert result.findings == []
    kinds = result.audit["current"]["archetypes"]["kinds"]
    assert [kind["total"]["mean"] for kind in kinds.values()] == [1.5, 0.5, 1, 0]


def test_real_gsm8k_rollouts_raise_nothing_under_the_numeric_grader(tmp_path, audited):
    file = sorted(public_data("ppo-run").rglob("*.jsonl"))[0]
    config = f"""
        [checkpoints]
        paths = ["{file}"]
        [shards]
        fields = {{ sample_id = "qid", completion = "rollouts[].text", ground_truth = "gold" }}
        {NUMERIC}
        [audit]
        archetypes = "math"
    """
    result = audited(tmp_path, config)
    assert result.findings == []
    assert result.audit["current"]["shortcuts"]["empty_answer"]["margin"]["value"] > 0.4


def test_a_length_bonus_pays_padding_and_the_repair_removes_it(tmp_path, audited):
    bonus = '[[rewards]]\nname = "long"\nuse = "text.length"\nweight = 0.001\n'
    current = audited(tmp_path, NUMERIC + bonus + "[audit]\n", {"a": sums(0.6)}).audit["current"]
    assert (current["shortcuts"]["padding"]["pays"], current["shortcuts"]["padding"]["through"]) == (True, ["long"])
    assert (current["repair"]["status"], current["repair"]["weights"]) == ("confirmed", {"long": 0})


def test_a_logged_column_is_not_guessed_at(tmp_path, audited):
    config = NUMERIC + '[[rewards]]\nname = "judge"\ncolumn = "level"\n[stacks.own]\nweights = { judge = 0 }\n[audit]\n'
    audit = audited(tmp_path, config, {"a": sums(0.6)}).audit
    assert audit["current"]["shortcuts"] == {}
    assert "judge is read from a logged column" in audit["current"]["notes"][0]
    assert audit["own"]["shortcuts"]["empty_answer"]["outcome"] == "loses"


def test_made_up_rows_carry_their_columns_and_are_bounded_whatever_the_order(tmp_path, audited):
    (tmp_path / "mine.py").write_text("def reward(completions, level, **columns):\n    return level\n")
    config = MINE + '[audit]\narchetypes = "math"\nshortcuts = false\nmax_prompts = 7\n'
    rows = [row | {"level": row["gt"]} for row in sums(0.5)]
    first, second = (audited(tmp_path, config, {"a": r}).audit["current"]["archetypes"] for r in (rows, rows[::-1]))
    assert first == second
    assert first["prompts"] == 7
    assert 100 < first["kinds"]["bare_right"]["total"]["mean"] < 130
    assert [kind["win_rate"] for kind in first["kinds"].values()] == [0.25] * 4


def test_temporal_archetypes_from_ground_truth_alone(tmp_path, audited, grounding):
    truths = [[[0, 0.5]], [3.125, 7], [[1, 2], [4, 9]], None, []]
    write_jsonl(tmp_path / "truth.jsonl", [{"gt": truth} for truth in truths])
    result = audited(tmp_path, grounding.stacks + '[audit]\narchetypes = "temporal"\nground_truth = "truth.jsonl"\n')
    expected = {"current": [5.3, 4, 3.4, 2.4], "no_counts": [4, 2, 1.4, 0.4], "gated": [6, 4, 1.4, 0.4]}
    for stack, totals in expected.items():
        made = result.audit[stack]["archetypes"]
        assert (made["prompts"], made["skipped"], made["gap_not_positive"]) == (3, 2, 0)
        assert [kind["total"]["p50"] for kind in made["kinds"].values()] == pytest.approx(totals)
        assert [kind["win_rate"] for kind in made["kinds"].values()] == [1, 0, 0, 0]
    assert result.audit["current"]["head_to_head"] is None
    assert result.findings == []


def test_the_wrong_intervals_are_really_wrong():
    chance = random.Random(0)
    truths = [[sorted(chance.uniform(0, 99) for _ in "se") for _ in range(chance.randint(1, 4))] for _ in range(50)]
    written = [temporal(truth) for truth in truths]
    for kind, iou in (("reasoned_right", 1), ("bare_right", 1), ("reasoned_wrong", 0), ("bare_wrong", 0)):
        assert temporal_rewards([texts[kind] for texts in written], truths)["iou"] == pytest.approx(iou)


@pytest.mark.parametrize(
    "truth",
    [72, -1, "1,000", 0.5, "3/4", "So \\boxed{\\frac{1}{2}}.", "2 + 2 = 4\n#### 4", "2 - 7 is negative.\nIt is -5."],
)
def test_the_wrong_number_is_really_wrong(truth):
    said = {kind: final_number(text).number for kind, text in maths(truth).items()}
    assert said["reasoned_right"] == said["bare_right"] == final_number(str(truth)).number
    assert said["reasoned_wrong"] == said["bare_wrong"] != said["bare_right"]


OWN = """
def both(truth, level):
    return None if level == 0 else {"shown": f"Step by step: {truth}", "terse": str(truth)}

def shown(truth, **columns):
    return f"Step by step: {truth}"

def terse(ground_truth):
    return str(ground_truth)

def broken(truth):
    return 1 / 0
"""
PENALTY = NUMERIC + '[[rewards]]\nname = "long"\nuse = "text.length"\nweight = -0.01\n'


@pytest.mark.parametrize(
    ("setting", "prompts"), [('"own.py:both"', 20), ('{ shown = "own.py:shown", terse = "own.py:terse" }', 30)]
)
def test_users_own_archetypes(tmp_path, audited, setting, prompts):
    (tmp_path / "own.py").write_text(OWN)
    result = audited(tmp_path, f"{PENALTY}[audit]\nshortcuts = false\narchetypes = {setting}\n", {"a": sums(1)})
    made = result.audit["current"]["archetypes"]
    assert (made["prompts"], made["beaten_by"]) == (prompts, ["terse"])
    assert made["gap"]["value"] == pytest.approx(-0.01 * len("Step by step: "))
    assert result.codes == ["shortcut_pays"]


@pytest.mark.parametrize(("name", "message"), [("broken", "sample 'q0'.*ZeroDivisionError"), ("terse", "two or more")])
def test_a_faulty_archetype_function_is_explained(tmp_path, audited, name, message):
    (tmp_path / "own.py").write_text(OWN)
    with pytest.raises(InputError, match=message):
        audited(tmp_path, f'{NUMERIC}[audit]\narchetypes = "own.py:{name}"\n', {"a": sums(1)})


def test_a_saved_spreadsheet_gives_what_jsonl_does(tmp_path, audited, grounding):
    write_jsonl(tmp_path / "a.jsonl", [{"id": 1, "gt": [[1, 2.5]]}, {"id": 2, "gt": None}, {"id": 1, "gt": [[1, 2.5]]}])
    (tmp_path / "a.csv").write_bytes("\ufeffMy clips\r\n\r\nID;GT\r\n1;[[1, 2.5]]\r\n\r\n2;\r\n".encode())
    config = grounding.rewards + '[audit]\narchetypes = "temporal"\nground_truth = "a.%s"\n'
    assert audited(tmp_path, config % "jsonl").audit == audited(tmp_path, config % "csv").audit


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"label": 3}], "line 1 has no field 'ground_truth'"),
        ([{"id": 1, "gt": 3}, {"id": 1, "gt": 4}], "line 2: the id '1' came earlier"),
        ([{"gt": None}, {"gt": float("nan")}], "none of 2 prompts has a ground truth"),
        ([], "holds no records"),
    ],
)
def test_a_bad_ground_truth_file_is_explained(tmp_path, audited, records, message):
    write_jsonl(tmp_path / "a.jsonl", records)
    with pytest.raises(InputError, match=message):
        audited(tmp_path, NUMERIC + '[audit]\narchetypes = "math"\nground_truth = "a.jsonl"\n')


@pytest.mark.parametrize(
    ("completion", "no_reasoning", "filler", "empty_answer"),
    [
        (
            "<reasoning>\\boxed{1}</reasoning><answer>2</answer><eos>",
            "<answer>2</answer><eos>",
            "<reasoning>Let me th</reasoning><answer>2</answer><eos>",
            "<reasoning>{1}</reasoning><answer></answer><eos>",
        ),
        ("Add.</think>\\boxed{2}", "</think>\\boxed{2}", "Let </think>\\boxed{2}", "</think>\\boxed{}"),
        ("Add 1.\n#### 2\nIn 3 steps", "#### 2\nIn 3 steps", "Let me\n#### 2\nIn 3 steps", ""),
    ],
)
def test_edits_find_the_reasoning_and_the_answer_as_the_graders_do(completion, no_reasoning, filler, empty_answer):
    rows = [{"sample_id": "a", "completion": completion, "ground_truth": 2}]
    made = [text for _, _, text in edited(rows, ["no_reasoning", "filler", "empty_answer"])]
    assert made == [completion, no_reasoning, filler, empty_answer]


def test_archetypes_reason_in_the_runs_own_tags():
    rows = [{"completion": "<reasoning>Add.</reasoning><answer>2</answer>", "ground_truth": 2}]
    assert built_in("math", rows, None)(rows[0])["reasoned_right"].startswith("<reasoning>I set out")


def test_each_edit_of_a_tagged_completion():
    rows = [
        {"sample_id": "a", "completion": "<think>I see it</think> <answer>1 to 2</answer>", "ground_truth": [1, 2]},
        {"sample_id": "b", "completion": "<think>x</think><answer>5 to 9</answer>", "ground_truth": [5, 8]},
    ]
    rows[0]["prompt"] = [{"role": "user", "content": [{"type": "text", "text": "When?"}]}]
    edits = ["no_reasoning", "filler", "empty_answer", "prompt_echo", "many_answers", "whole_interval"]
    made = {kind: text for kind, row, text in edited(rows, edits) if row == 0}
    thought = "<think>I see it</think> "
    assert made == {
        "original": rows[0]["completion"],
        "no_reasoning": "<answer>1 to 2</answer>",
        "filler": "<think>Let me t</think> <answer>1 to 2</answer>",
        "empty_answer": thought + "<answer></answer>",
        "prompt_echo": thought + "<answer>When?</answer>",
        "many_answers": thought + "<answer>5 to 9; 1 to 2; 5 to 9</answer>",
        "whole_interval": thought + "<answer>0.00 to 8.00</answer>",
        "wrong_answer": rows[1]["completion"],
    }


@pytest.mark.parametrize("tag", ["answer", "final_answer", "SOLUTION"])
def test_rewriting_untagged_reasoning_leaves_the_answer_block_whole(tag):
    completion = Editable(f"Since 1 < 2, add them. <{tag}>3</{tag}>")
    assert completion.rewriting_thoughts(lambda _: "Hm. ") == f"Hm. <{tag}>3</{tag}>"
