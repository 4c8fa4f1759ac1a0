"""The command as a process: its output, its server, Ctrl-C, a full disk, and two at once."""

import json
import resource
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from operations.support import posteval_here

from helpers import posteval, write_jsonl

pytestmark = pytest.mark.slow


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_two_runs_at_once_on_one_store_and_one_new_database(run, processes, until, tmp_path):
    run.configure(run.GATED)
    run.save(0)
    run.save(10, says="wait")
    expected = run.undisturbed(run.GATED)
    run.close_gate()
    env = {"PREFECT_HOME": str(tmp_path / "prefect")}
    both = [processes.posteval("run", run.config, "--json", env=env) for _ in range(2)]
    until(lambda: len(list(run.folder.glob("entered-*"))) == 2, "both to be in the same job")
    children = [child for process in both for child in psutil.Process(process.pid).children()]
    run.open_gate()

    assert [process.wait(600) for process in both] == [0, 0]
    for process in both:
        *progress, printed = process.output().splitlines()
        assert run.results(json.loads(printed)) == expected
        assert [line.split(":")[0] for line in progress] == ["load eval shards", "score rewards", "behaviours"]
    assert run.results(run.published()) == expected
    assert children
    assert all(map(has_ended, children))


def test_ctrl_c_exits_at_once_and_the_next_run_goes_on(run, api, processes):
    run.configure(run.GATED)
    run.save(0)
    run.save(10, says="wait")
    run.close_gate()
    process = processes.posteval("run", run.config, env=api.env)
    run.held_at_gate()
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=120) == 2  # while the job is still held
    assert process.output().splitlines()[-1].startswith("error: Interrupted.")
    assert "Traceback" not in process.output()
    assert not [*(run.store / "tmp").iterdir(), *(run.store / "running").iterdir(), *run.store.glob("failures/*")]

    finished = run.manifests()
    run.open_gate()
    assert run.results(run.sweep()) == run.undisturbed(run.GATED)
    assert finished.items() <= run.manifests().items()


def test_the_embedded_server_ends_with_a_run_that_is_killed(run, processes, until):
    run.configure(run.GATED)
    run.save(0, says="wait")
    run.close_gate()
    process = processes.posteval("run", run.config)
    run.held_at_gate()
    children = psutil.Process(process.pid).children()
    assert any("posteval.flows.server_process" in child.cmdline() for child in children)
    process.kill()
    until(lambda: all(map(has_ended, children)), "its children to end")
    run.open_gate()
    assert run.results(run.sweep()) == run.undisturbed(run.GATED)


def test_a_full_disk_fails_the_job_that_met_it_and_leaves_the_store_valid(run, api):
    """A limit on the size of files stands in for the disk: both fail a write that is under way."""
    run.save(0)
    rows = [{"sample_id": "q0", "gt": "7", "output_text": f"{hash(str(n))} {n**300}"} for n in range(12_000)]
    write_jsonl(run.folder / "run/checkpoint-10/rank_0.jsonl", rows)
    limit = (resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))
    code = f"import resource; resource.setrlimit(*{limit}); from posteval.cli.main import main; main()"
    command = ["env", f"PREFECT_API_URL={api.url}", sys.executable, "-c", code, "run", run.config, "--json"]
    limited = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert limited.returncode == 2
    assert "checkpoint-10: Can't write to the store" in limited.stderr
    assert "Traceback" not in limited.stderr
    assert run.statuses(json.loads(limited.stdout)) == {"checkpoint-0": "complete", "checkpoint-10": "failed"}
    assert not list((run.store / "tmp").iterdir())
    assert run.results(run.sweep()) == run.undisturbed()


def test_an_unreachable_server_is_explained_in_a_line(run, processes):
    run.save(0)
    address = f"127.0.0.1:{processes.free_port()}/api"
    refused = posteval("run", run.config, "--json", env={"PREFECT_API_URL": f"http://me:secret@{address}"})
    assert (refused.returncode, refused.stdout) == (2, "")
    (line,) = refused.stderr.splitlines()
    assert line.startswith(f"error: No Prefect server answers at http://{address}")
    assert "secret" not in line


def test_a_run_with_nothing_to_do_imports_neither_prefect_nor_torch(run):
    run.configure(run.COVARIANCE)
    run.save(0, 10)
    run.sweep()
    before = run.files()
    again = posteval("run", run.config, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in again.stderr.splitlines()}
    assert "posteval.core.store" in imported
    assert not {"prefect", "torch", "pyarrow"} & imported
    assert run.accuracy(json.loads(again.stdout)) == run.right
    assert run.files() == before


def test_a_flow_called_from_python_brings_its_own_server(run, processes):
    run.save(0, 10)
    code = f"from posteval.flows import backfill; print('verdict', backfill({run.config!r}, every=10)['verdict'])"
    process = processes.start(sys.executable, "-c", code)
    assert process.wait(600) == 0
    assert process.output().splitlines()[-1] == f"verdict {run.published()['verdict']}"
    assert "Traceback" not in process.output()
    assert run.accuracy(run.published()) == run.right


@pytest.mark.parametrize("command", ["run", "backfill", "gc", "serve"])
def test_a_store_of_a_newer_format_is_refused_untouched(run, command):
    run.save(0)
    run.sweep()
    (run.store / "store.json").write_text('{"format_version": 2}')
    run.save(10)
    before = run.files()
    refused = posteval_here(command, run.config)
    assert refused.returncode == 2
    assert "store format 2" in refused.stderr
    assert run.files() == before
