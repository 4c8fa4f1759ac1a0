"""gc takes what is superseded or abandoned, and nothing else."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from operations.support import collect, posteval_here

from helpers import write_jsonl
from posteval.core.config import load_config
from posteval.core.engine.gc import find_garbage, remove
from posteval.core.engine.planning import make_plan
from posteval.core.engine.sweep import plan_sweep
from posteval.core.errors import InputError
from posteval.core.history.record import all_records
from posteval.core.store import Store
from posteval.core.store.owners import owned_name

LENGTH = '[[rewards]]\nname = "length"\nuse = "text.length"\nweight = {}\n'


def nothing_to_redo(config):
    return not plan_sweep(config).backlog.jobs


def name_from_an_ended_process():
    code = "from posteval.core.store.owners import owned_name; print(owned_name())"
    return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300).strip()


def test_it_leaves_what_a_fresh_store_would_hold_and_a_dry_run_leaves_all(run):
    run.save(0, 10)
    run.configure(LENGTH.format(0.1))
    run.sweep()
    run.configure(LENGTH.format(0.2))
    run.sweep()
    expected = run.undisturbed(LENGTH.format(0.2))
    fresh = {str(p.relative_to(run.folder / "undisturbed")) for p in run.folder.glob("undisturbed/artifacts/*/*")}
    superseded, before = run.manifests().keys() - fresh, run.files()
    assert superseded

    listed = posteval_here("gc", run.config, "--dry-run")
    assert {line.split()[-1] for line in listed.stdout.splitlines()[:-1]} == superseded
    assert run.files() == before

    assert f"Removed {len(superseded)} superseded" in posteval_here("gc", run.config).stdout
    assert run.manifests().keys() == fresh
    assert nothing_to_redo(run.config)
    assert run.results(run.sweep()) == expected


def test_results_stay_until_an_edited_configuration_has_run(run):
    run.save(0)
    run.sweep()
    run.configure(LENGTH.format(0.1))
    assert collect(run.config) == {}


def test_a_deleted_checkpoints_results_stay_and_can_still_be_rescored(run):
    run.save(0, 10)
    run.sweep()
    expected = run.undisturbed(LENGTH.format(0.1))
    shutil.rmtree(run.folder / "run/checkpoint-0")
    run.sweep()
    assert collect(run.config) == {}
    run.configure(LENGTH.format(0.1))
    assert run.results(run.sweep()) == expected


def test_another_configuration_of_the_store_keeps_its_results(run):
    run.save(0, 10)
    other = str(shutil.copy(run.configure(LENGTH.format(0.5)), run.folder / "what-if.toml"))
    run.sweep(other)
    run.configure()
    run.sweep()
    assert collect(run.config) == {}
    assert nothing_to_redo(other)


def test_a_checkpoint_that_cannot_be_planned_costs_its_configuration_no_results(run):
    run.save(0, 10)
    other = run.folder / "what-if.toml"
    sound = Path(run.configure(run.COVARIANCE + LENGTH.format(0.5))).read_text()
    other.write_text(sound)
    run.sweep(str(other))
    other.write_text(sound.replace("endpoints.npy", "typo.npy"))
    run.sweep(str(other))
    run.configure(run.COVARIANCE)
    run.sweep()
    collect(run.config)
    other.write_text(sound)
    assert nothing_to_redo(str(other))


def test_another_run_with_the_same_names_keeps_its_deleted_checkpoints(run, other_run):
    other_run.configure(store=run.store)
    other_run.save(0, 10)
    other_run.sweep()
    shutil.rmtree(other_run.folder / "run/checkpoint-0")
    run.save(0, 10)
    assert run.accuracy(run.sweep()) == run.right
    assert collect(run.config) == {}
    place = make_plan(load_config(other_run.config)).history.place
    records = [record for record in all_records(Store(str(run.store))) if place.has(record.checkpoint)]
    assert [record.checkpoint.url for record in records] == [
        str(other_run.folder / "run" / name) for name in other_run.right
    ]
    assert all(f"artifacts/{id}" in run.manifests() for record in records for id in record.artifacts.values())


def test_every_edition_of_the_frozen_slice_stays(run):
    run.save(0)
    write_jsonl(run.folder / "corpus.jsonl", ({"section_id": f"s{n}", "text": f"Text {n}."} for n in range(100)))
    for edition in (1, 2):
        run.configure(f'[retention]\ncorpus = "corpus.jsonl"\nedition = {edition}\n')
        run.sweep()
    run.configure()
    run.sweep()
    assert {path.split("/")[1] for path in collect(run.config)} >= {"slice"}
    assert len(run.manifests("frozen-slice")) == 2


def test_only_the_stores_own_files_of_ended_processes_go(run, monkeypatch):
    run.save(0)
    run.sweep()
    ended, elsewhere = name_from_an_ended_process(), f"{'0' * 8}-1-{'0' * 32}"
    gone = [f"tmp/{ended}/x.parquet", f".{ended}.tmp", f"running/{ended}.json", f"tmp/parts-scores-{'1' * 32}/part"]
    users = ["notes.txt", ".mine.tmp", "tmp/mine/x", "artifacts/mine/plots/manifest.json", "failures/README"]
    users.append(f"artifacts/runs/{'3' * 32}/manifest.json")  # other tools name their runs so too
    in_use = [f"tmp/{owned_name()}/x.parquet", f".{owned_name()}.tmp"]
    for name in [*gone, *users, *in_use, f"tmp/{elsewhere}/x.parquet"]:
        (run.store / name).parent.mkdir(parents=True, exist_ok=True)
        (run.store / name).write_text(json.dumps({"since": 0, "artifacts": []}))
    (run.store / "artifacts/scores" / ("2" * 32)).symlink_to(run.store / "artifacts/mine/plots")
    (run.store / "tmp" / name_from_an_ended_process()).symlink_to(run.folder / "run")

    before = run.files().keys()
    collect(run.config)
    assert before - run.files().keys() == {run.store / name for name in gone}
    assert (run.folder / "run/checkpoint-0/rank_0.jsonl").exists()

    monkeypatch.setattr("posteval.core.engine.leases.EXPIRE_SECONDS", 0.01)
    time.sleep(0.05)
    assert collect(run.config) == {f"tmp/{elsewhere}": "abandoned"}


def test_an_artifact_stays_if_a_sweep_comes_to_need_it_after_gc_has_looked(run):
    run.save(0)
    run.sweep()
    run.configure(LENGTH.format(0.1))
    run.sweep()
    plan = make_plan(load_config(run.config))
    garbage = find_garbage(plan)
    assert garbage
    run.configure()
    with plan_sweep(run.config).backlog.leased():
        assert list(remove(plan.store, garbage)) == []


def test_a_folder_that_is_no_store_is_refused(run):
    run.save(0)
    run.configure(store="run")
    with pytest.raises(InputError, match="is not a posteval store"):
        collect(run.config)


@pytest.mark.slow
def test_it_is_safe_beside_a_running_job_whose_configuration_has_moved_on(run, api, processes):
    run.save(0)
    run.save(10, says="wait")
    expected = run.undisturbed(run.GATED)
    run.configure(run.GATED)
    run.close_gate()
    running = processes.posteval("run", run.config, env=api.env)
    run.held_at_gate()
    run.configure(LENGTH.format(0.1))
    run.sweep()
    collect(run.config)
    run.open_gate()
    assert running.wait(600) == 0
    assert run.results(run.published()) == expected
