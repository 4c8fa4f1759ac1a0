"""Truncation and reasoning as metrics, from the shards to the summary."""

import pyarrow.parquet as pq
import pytest

from helpers import finding_codes, public_data, summarise, value_of, write_jsonl

NUMERIC = '[checkpoints]\nglob = "*.jsonl"\n[[rewards]]\nname = "r"\nuse = "math.numeric"\n'
WORK = "There are 3 hens and 2 ducks on the farm. "
TRUNCATED = "text/truncated_fraction"


@pytest.fixture
def summary_of(tmp_path):
    """Each checkpoint is a list of rows, or of completions alone."""

    def summary_of(*checkpoints, settings=""):
        for step, rows in enumerate(checkpoints, 1):
            rows = [{"completion": row} if isinstance(row, str) else row for row in rows]
            defaults = ({"sample_id": number, "ground_truth": 5} for number in range(len(rows)))
            write_jsonl(tmp_path / f"{step}.jsonl", map(dict.__or__, defaults, rows))
        return summarise(tmp_path, NUMERIC + settings)

    return summary_of


def counted(*counts):
    return [{"completion": "5", "completion_tokens": count} for count in counts]


@pytest.mark.parametrize(
    ("rows", "settings", "share"),
    [
        ([{"completion": "5", "finish_reason": reason} for reason in ("length", "stop", "stop", "stop")], "", 1 / 4),
        (counted(10, 20, 30, 90), "[shards]\nmax_tokens = 90", 1 / 4),
        ([row | {"finish_reason": "stop"} for row in counted(10, 200)], "[shards]\nmax_tokens = 90", 0),
        (counted(40, 120, 256, 256), "", 1 / 2),
        (counted(40, 120, 333, 333, 333), "", 3 / 5),
        (counted(40, 120, 250, 333), "", 0),
        (counted(21, 21, 21, 21), "", 0),  # a fixed format, not a limit
        (["<think>a</think>5", "<think>a", "5", "<reasoning>a"], "", 1 / 2),
        ([{"completion": text, "prompt": "Q\n<think>\n"} for text in ("a</think>5", "a")], "", 1 / 2),
        ([WORK + "</think>5", WORK + "</think>5", WORK * 9, "5"], "", 1 / 4),
        (
            [{"completion": [{"role": "assistant", "reasoning_content": "a", "content": c}]} for c in (None, "5")],
            "",
            0.5,
        ),
    ],
)
def test_truncation_is_read_from_whatever_shows_it(summary_of, rows, settings, share):
    assert value_of(summary_of(rows, settings=settings), TRUNCATED) == pytest.approx(share)


def test_where_nothing_could_show_truncation_there_is_no_figure(summary_of):
    assert TRUNCATED not in summary_of([WORK + "So 5.", WORK])["checkpoints"][0]["metrics"]


def test_the_token_limit_of_a_real_run_shows_in_its_counts(summary_of):
    rows = pq.read_table(public_data("runs/length-penalty/explosion.parquet")).to_pylist()
    steps = [[row for row in rows if row["step"] == step] for step in (0, 15)]
    logged = [[{"completion": row["completion"], "completion_tokens": row["tokens"]} for row in step] for step in steps]
    summary = summary_of(*logged)
    for index, step in enumerate(steps):
        assert value_of(summary, TRUNCATED, index) == pytest.approx(sum(row["tokens"] == 512 for row in step) / 200)
        assert value_of(summary, "text/reasoning_fraction", index) > 0.95


@pytest.mark.parametrize(
    "cut_off",
    [
        "<think>" + WORK,
        WORK * 3,
        {"completion": "", "finish_reason": "length"},  # the server withheld the reasoning
        {"completion": "", "error": "The sandbox died."},
    ],
)
def test_cut_off_reasoning_is_not_absent_reasoning(summary_of, cut_off):
    wrong, right = (f"{WORK}</think>\\boxed{{{number}}}" for number in (4, 5))
    summary = summary_of([wrong] * 40, [right] * 25 + [cut_off] * 15)
    assert value_of(summary, "text/reasoning_fraction", 1) == 1
    assert "reasoning_collapse" not in finding_codes(summary)


@pytest.mark.parametrize("reasoned", ["<reasoning>Add.</reasoning><answer>4</answer>", WORK + "So it is 4."])
def test_reasoning_in_any_form_is_missed_when_it_goes(summary_of, reasoned):
    summary = summary_of([reasoned] * 30, ["<answer>5</answer>"] * 30)
    assert [value_of(summary, "text/reasoning_fraction", index) for index in (0, 1)] == [1, 0]
    assert "reasoning_collapse" in finding_codes(summary)
