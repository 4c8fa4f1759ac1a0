"""A damaged artifact is named and made again. Where it can't be, the rest of the report still comes."""

import json
import os
import shutil
import struct
import sys
import zlib
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from operations.support import posteval_here
from release.stores import STORE, unpack

import posteval
from helpers import posteval as command
from helpers import write_jsonl
from posteval import flows
from posteval.core.engine.sweep import plan_sweep

LENGTH = '[[rewards]]\nname = "length"\nuse = "text.length"\n'
RETENTION = '[retention]\ncorpus = "corpus.jsonl"\nfrac = 0.2\n'


def garble(path):
    """At the same size."""
    path.write_bytes(bytes(path.stat().st_size))


def change_a_number(path, to=0.625):
    """The file still parses, and has another value in a column of floats."""
    whole, before = path.read_bytes(), pq.read_table(path)
    for value in (0.25, 0.5, 0.75, 1.0):
        if (pattern := struct.pack("<d", value)[-2:]) in whole:
            for place in (i for i in range(len(whole)) if whole.startswith(pattern, i)):
                path.write_bytes(whole[:place] + struct.pack("<d", to)[-2:] + whole[place + 2 :])
                try:
                    if str(pq.read_table(path).to_pydict()) != str(before.to_pydict()):
                        return
                except OSError:
                    continue
    pytest.fail(f"{path} has no such number")


def file_of(summary, table, checkpoint=0):
    return Path(summary["checkpoints"][checkpoint]["artifacts"][table])


def measures_of(summary, checkpoint=0):
    return next(file_of(summary, "scores", checkpoint).parent.glob("measures-*"))


def evaluate(run):
    return posteval.evaluate(run.config).summary


def forget_the_report(store):
    """So that the next one is written, and reads every artifact again."""
    for name in ("report.html", "figures.parquet"):
        (store / name).unlink()


def write_corpus(folder, sections=100):
    write_jsonl(folder / "corpus.jsonl", ({"section_id": f"s{n}", "text": f"Text {n}."} for n in range(sections)))


@pytest.mark.parametrize("damage", [garble, change_a_number, Path.unlink])
def test_what_the_report_reads_is_named_and_made_again(run, damage, caplog):
    run.save(0, 10)
    measures = measures_of(evaluate(run))
    whole = measures.read_bytes()
    damage(measures)
    run.save(20)  # its differences from the baseline are yet to be worked out
    assert run.results(evaluate(run)) == run.undisturbed()
    assert f"{measures} is damaged" in caplog.text
    assert measures.read_bytes() == whole
    assert not list(run.store.glob("damaged/*"))


def test_a_changed_digit_in_a_manifest_is_noticed(run):
    run.save(0)
    manifest = file_of(evaluate(run), "rollouts").with_name("manifest.json")
    manifest.write_text(manifest.read_text().replace('"prompts": 12', '"prompts": 13'))
    assert len(plan_sweep(run.config).backlog.jobs) == 1
    assert evaluate(run)["checkpoints"][0]["prompts"] == 12


@pytest.mark.slow
def test_what_a_job_reads_is_made_again_in_the_same_tick_of_a_schedule(run, api):
    run.save(0)
    garble(file_of(evaluate(run), "rollouts"))
    run.configure(LENGTH, execution="quiet_seconds = 0")
    assert run.results(flows.sweep(run.config)) == run.undisturbed(LENGTH)


@pytest.mark.slow
def test_a_run_with_no_work_but_a_report_makes_it_again_too(run):
    run.save(0, 10)
    expected = evaluate(run)
    garble(measures_of(expected))
    forget_the_report(run.store)
    done = command("run", run.config, "--json", "--in-process")
    assert done.returncode == 0, done.stderr
    assert f"{measures_of(expected)} is damaged" in done.stderr
    assert run.results(json.loads(done.stdout)) == run.results(expected)


def test_without_its_inputs_the_rest_is_reported_until_it_is_restored_or_given_up(run):
    run.save(0, 10)
    rollouts = file_of(evaluate(run), "rollouts", checkpoint=1)
    whole = rollouts.read_bytes()
    expected = run.undisturbed(LENGTH)
    shutil.rmtree(run.folder / "run/checkpoint-10")
    garble(rollouts)
    run.configure(LENGTH)
    for _ in range(2):
        damaged = posteval.evaluate(run.config)
        [(name, message)] = damaged.failures()
        assert name == "checkpoint-10"
        assert f"{rollouts} is damaged" in message and f"Restore {rollouts.parent}" in message
        assert run.accuracy(damaged.summary)["checkpoint-0"] == run.right["checkpoint-0"]

    rollouts.write_bytes(whole)
    assert run.results(evaluate(run)) == expected

    os.truncate(rollouts, 10)
    assert posteval.open_run(run.store).named("checkpoint-10").errors
    assert posteval.evaluate(run.config).failures()
    shutil.rmtree(rollouts.parent)
    assert not posteval.evaluate(run.config).failures()


def test_an_idle_rerun_opens_no_artifacts_file(run):
    run.save(0, 10)
    evaluate(run)
    opened, artifacts = [], str(run.store / "artifacts")
    sys.addaudithook(lambda event, given: event == "open" and artifacts in str(given[0]) and opened.append(given[0]))
    evaluate(run)
    assert {Path(path).name for path in opened} == {"manifest.json"}


def rewards(summary):
    return [entry["metrics"].get("reward/total", {}).get("value") for entry in summary["checkpoints"]]


def test_an_old_artifact_is_named_where_it_is_unreadable_and_gets_its_checksums_where_it_is_not(tmp_path):
    folder = unpack("math", tmp_path)
    released = json.loads((folder / STORE / "summary.json").read_text())
    shutil.rmtree(folder / "checkpoints")
    garble(rollouts := file_of(released, "rollouts"))
    run = posteval.evaluate(folder)
    assert any(f"{rollouts} is damaged: it can't be parsed" in message for _, message in run.failures())
    assert rewards(run.summary)[1:] == pytest.approx(rewards(released)[1:])

    sound = file_of(released, "rollouts", checkpoint=1)
    checksums = json.loads(sound.with_name("manifest.json").read_text())["checksums"]
    assert checksums[sound.name] == f"{zlib.crc32(sound.read_bytes()):08x}"


def test_an_old_artifact_that_parses_but_contradicts_its_footer_is_made_again(run, caplog):
    run.save(0, 10)
    expected = evaluate(run)
    without_checksums(measures_of(expected).parent)
    change_a_number(measures_of(expected), to=4096)
    forget_the_report(run.store)
    assert run.results(evaluate(run)) == run.results(expected)
    assert "disagrees with its footer" in caplog.text


def without_checksums(folder):
    """As the first release wrote it."""
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["checksums"], manifest["checksum"]
    (folder / "manifest.json").write_text(json.dumps(manifest))


def rename_a_member(folder):
    without_checksums(folder)
    whole = (folder / "sections.parquet").read_bytes()
    first = pq.read_table(folder / "sections.parquet")["section_id"][0].as_py().encode()
    (folder / "sections.parquet").write_bytes(whole.replace(first, b"t" + first[1:], 1))


def move_the_threshold(folder):
    text = (folder / "manifest.json").read_text()
    at = text.index('"threshold": "') + len('"threshold": "')
    (folder / "manifest.json").write_text(text[:at] + "f" + text[at + 1 :])


FROZEN_DAMAGE = {
    "cut short": lambda folder: os.truncate(folder / "sections.parquet", 10),
    "same size": lambda folder: garble(folder / "sections.parquet"),
    "empty manifest": lambda folder: os.truncate(folder / "manifest.json", 0),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "another threshold": move_the_threshold,
    "no folder": shutil.rmtree,
    "old, another id": rename_a_member,
    "old, another threshold": lambda folder: (without_checksums(folder), move_the_threshold(folder)),
}


@pytest.mark.parametrize("damage", FROZEN_DAMAGE)
def test_a_damaged_frozen_slice_is_never_frozen_again(run, damage):
    run.save(0)
    write_corpus(run.folder)
    run.configure(RETENTION)
    evaluate(run)
    [frozen] = run.store.glob("artifacts/frozen-slice/*")
    copy = shutil.copytree(frozen, run.folder / "copy")
    FROZEN_DAMAGE[damage](frozen)
    left = {path: path.read_bytes() for path in frozen.glob("*")}
    write_corpus(run.folder, sections=200)

    summary = evaluate(run)
    assert any(f"Restore {frozen} " in error and "retention.edition" in error for error in summary["errors"])
    assert run.accuracy(summary) == run.right
    assert {path: path.read_bytes() for path in frozen.glob("*")} == left

    shutil.copytree(copy, frozen, dirs_exist_ok=True)
    assert evaluate(run)["errors"] == []


def test_the_slice_command_refuses_too_until_the_edition_is_raised(run):
    write_corpus(run.folder)
    run.configure(RETENTION)
    first = posteval_here("slice", run.config).stdout
    assert first.startswith("s")
    for path in run.store.glob("artifacts/*slice/*/sections.parquet"):
        garble(path)
    refused = posteval_here("slice", run.config)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "raise retention.edition" in refused.stderr
    run.configure(RETENTION + "edition = 2\n")
    assert posteval_here("slice", run.config).stdout == first


def test_the_frozen_slice_and_the_records_are_synced_to_disk(run, monkeypatch):
    run.save(0)
    write_corpus(run.folder)
    run.configure(RETENTION)
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    evaluate(run)
    kept = [*run.store.glob("artifacts/frozen-slice/**/*"), *run.store.glob("checkpoints/*.json")]
    kept += [run.store / "artifacts/frozen-slice", run.store / "checkpoints"]
    assert [path for path in kept if path.stat().st_ino not in synced] == []
