"""Real files of more writers against their authors' figures, also after a trip through other tools."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import public_data, summarise, table_of, value_of
from posteval.core.records import read_records
from posteval.core.store.sources import Digests

# file, reward, its mean, rollouts, groups, tool calls, steps
KNOWN = [
    ("formats/verifiers/math-python/results.jsonl", "reward", 0.9333, 15, 5, 30, []),
    ("formats/verifiers/wiki-search/results.jsonl", "reward", 0.78, 100, 100, 445, []),
    ("formats/verifiers/wordle/results.jsonl", "reward", 1.1991, 15, 5, 0, []),
    ("formats/nemo-gym/example_rollouts.jsonl", "reward", 1, 5, 5, 16, []),
    ("formats/wandb/completions_1_8983e2a6e51f12de38f1.table.json", "reward", 4.2917, 12, 1, 0, [0]),
    ("formats/wandb/completions_16_aa82b51e048479b0440e.table.json", "reward", 7.75, 12, 1, 0, [1]),
    ("formats/verl/1.jsonl", "score", 0.015625, 128, 128, 0, [1]),
    (
        "formats/lm-eval-choice/samples_negotiationtom_intention_2026-07-08T18-15-33.115417.jsonl",
        *("exact_match", 0.2, 20, 20, 0, []),
    ),
]


def as_spreadsheet(rows, path):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerows([["My run"], [], [name.upper() for name in rows[0]]])
        writer.writerows([json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows)


def as_pandas_csv(rows, path):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["", *rows[0]], *([index, *row.values()] for index, row in enumerate(rows))])


SAVERS = {
    "spreadsheet.csv": as_spreadsheet,
    "pandas.csv": as_pandas_csv,
    "array.json": lambda rows, path: path.write_text(json.dumps(rows, indent=1), newline="\r\n"),
    "arrow.parquet": lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path),
}


def ways_to_save(name):
    if "wordle" in name or "completions_16" in name:  # another file of the same writer takes the trips
        return []
    return [way for way in SAVERS if not (way == "arrow.parquet" and "nemo" in name)]  # Parquet has no empty mappings


@pytest.mark.parametrize(
    ("known", "saved"),
    [
        pytest.param(known, saved, id=f"{known[0][8:34]}-{saved}")
        for known in KNOWN
        for saved in (None, *ways_to_save(known[0]))
    ],
)
def test_steps_groups_means_and_calls(tmp_path, known, saved):
    name, column, *expected = known
    path = public_data(name)
    if saved:
        rows = [record for batch in read_records(Digests({}).file(str(path))) for record in batch.records]
        SAVERS[saved](rows, path := tmp_path / saved)
    summary = summarise(tmp_path, f'[checkpoints]\npaths = ["{path}"]\n[[rewards]]\nname = "r"\ncolumn = "{column}"\n')
    table, checkpoint = table_of(summary, "rollouts"), summary["checkpoints"][0]
    calls = checkpoint["metrics"].get("conversation/tool_calls", {"value": 0})["value"] * len(table)
    found = [value_of(summary, "reward/r"), len(table), checkpoint["prompts"], calls]
    assert found == pytest.approx(expected[:4], abs=5e-5)
    assert table["step"].drop_null().unique().to_pylist() == expected[4]
    assert all(table["completion"].to_pylist())


def test_the_calls_of_each_tool_are_those_that_verifiers_counted(tmp_path):
    folder = public_data("formats/verifiers/wiki-search")
    summary = summarise(tmp_path, f'[checkpoints]\npaths = ["{folder}"]\n[shards]\nfiles = "results.jsonl"\n')
    theirs = json.loads((folder / "metadata.json").read_text())["avg_metrics"]
    for tool in ("search_pages", "view_sections", "read_section"):
        assert value_of(summary, f"tool_calls/{tool}") == pytest.approx(theirs[f"{tool}_calls"])
