"""The flows, against a real Prefect server."""

import errno
import shutil
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from posteval import flows
from posteval.core.covariance.jobs import GroupCovariance
from posteval.core.engine import ledger
from posteval.core.errors import InputError, PostevalError
from posteval.core.rollouts.jobs import LoadRollouts
from posteval.core.store import Store

pytestmark = pytest.mark.slow


AT_ONCE = "quiet_seconds = 0"


@pytest.fixture
def loads(monkeypatch):
    """Counts the attempts to load each checkpoint, and first calls `loads.before(name, attempt)`."""
    attempts, build = Counter(), LoadRollouts.build
    attempts.before = lambda name, attempt: None

    def counted(job, store, out):
        name = Path(job.shards[0].url).parent.name
        attempts[name] += 1
        attempts.before(name, attempts[name])
        build(job, store, out)

    monkeypatch.setattr(LoadRollouts, "build", counted)
    return attempts


def test_a_run_has_readable_names_and_its_summary_as_an_artifact(run, api, until):
    run.save(0, 10, 20)
    summary = flows.evaluate(run.config, ["checkpoint-20"])
    assert run.accuracy(summary) == {name: run.right[name] for name in ("checkpoint-0", "checkpoint-20")}

    (flow_run,) = api.flow_runs("evaluate", run.config)
    assert (flow_run["name"], flow_run["state_name"]) == ("Toy run: evaluate checkpoint-20", "Completed")
    expected = {"load eval shards: checkpoint-20 (rollouts)", "score rewards: checkpoint-0 (scores)", "write report"}
    until(lambda: expected <= {task["name"] for task in api.task_runs(flow_run)}, "the task runs")
    (artifact,) = api.post("artifacts/filter", flow_runs={"id": {"any_": [flow_run["id"]]}})
    assert (artifact["key"], artifact["data"]) == ("posteval-toy-run", (run.store / "summary.md").read_text())


def test_a_backfill_is_batched_and_its_report_is_usable_midway(run, api, until, loads, monkeypatch):
    monkeypatch.setattr("posteval.core.engine.backlog.WAVE_SECONDS", 1e6)  # however slow this machine is
    run.save(*range(0, 330, 10))
    midway = []
    loads.before = lambda name, _: name == "checkpoint-10" and midway.append(run.published())
    assert run.accuracy(flows.backfill(run.config)) == run.right

    sketched = run.accuracy(midway[0])
    assert {f"checkpoint-{step}" for step in range(0, 321, 40)} <= sketched.keys() < run.right.keys()
    assert all(run.right[name] == value for name, value in sketched.items())
    (flow_run,) = api.flow_runs("backfill", run.config)
    assert 0 < len(until(lambda: api.task_runs(flow_run))) < len(run.manifests()) / 3


def test_workers_bound_the_pool_and_gpu_work_runs_one_at_a_time(run, api, monkeypatch):
    run.save(*range(6))
    run.configure(run.COVARIANCE)
    monkeypatch.setattr("posteval.flows.dispatch.MOST_BYTES", 1)
    busy, peaks, lock, make = Counter(), Counter(), threading.Lock(), Store.make

    def watched(store, job):
        if store.find(job):
            return make(store, job)
        kinds = ["any"] + ["gpu"] * isinstance(job, GroupCovariance)
        with lock:
            busy.update(kinds)
            peaks.update(busy - peaks)
        try:
            time.sleep(0.02)
            return make(store, job)
        finally:
            with lock:
                busy.subtract(kinds)

    monkeypatch.setattr(Store, "make", watched)
    flows.evaluate(run.config)
    assert peaks["gpu"] == 1
    assert peaks["any"] <= 2


def test_a_transient_error_is_retried_and_bad_input_is_not(run, api, loads):
    run.save(0, 10, 20, 30)
    (run.folder / "run/checkpoint-30/rank_1.jsonl").write_text("not json\n{}\n")

    def stale_mount(name, attempt):
        if name == "checkpoint-20" or (name == "checkpoint-10" and attempt < 3):
            raise OSError(errno.ESTALE, "Stale file handle")

    loads.before = stale_mount
    with pytest.raises(flows.UnfinishedError) as raised:
        flows.evaluate(run.config)
    assert loads == {"checkpoint-0": 1, "checkpoint-10": 3, "checkpoint-20": 4, "checkpoint-30": 1}
    assert list(run.statuses(raised.value.summary).values()) == ["complete", "complete", "failed", "failed"]
    (flow_run,) = api.flow_runs("evaluate", run.config)
    assert flow_run["state_name"] == "Failed"
    assert f"checkpoint-20: OSError: [Errno {errno.ESTALE}] Stale" in flow_run["state"]["message"]


def test_a_schedule_leaves_bad_input_alone_until_it_changes_and_backs_off_from_the_rest(run, api, loads, monkeypatch):
    run.configure(execution=f"{AT_ONCE}\nretries = 0")
    run.save(0, 10, 20)
    (run.folder / "run/checkpoint-10/rank_1.jsonl").write_text("not json\n{}\n")
    loads.before = lambda name, attempt: name == "checkpoint-20" and attempt == 1 and 1 / 0
    monkeypatch.setattr(ledger, "FIRST_BACKOFF_SECONDS", 1000)
    for _ in range(2):
        with pytest.raises(flows.UnfinishedError):
            flows.sweep(run.config)
    assert loads == {"checkpoint-0": 1, "checkpoint-10": 1, "checkpoint-20": 1}

    monkeypatch.setattr(ledger, "FIRST_BACKOFF_SECONDS", 0)
    with pytest.raises(flows.UnfinishedError):
        flows.sweep(run.config)
    assert loads == {"checkpoint-0": 1, "checkpoint-10": 1, "checkpoint-20": 2}

    run.save(10)
    assert run.accuracy(flows.sweep(run.config)) == run.right


def test_a_shard_that_ends_mid_line_is_only_late_to_a_schedule(run, api):
    run.configure(execution=AT_ONCE)
    shard = run.save(0, 10) / "rank_1.jsonl"
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-20])
    assert run.statuses(flows.sweep(run.config))["checkpoint-10"] == "incomplete"
    assert not (run.store / "announced").exists()
    shard.write_bytes(whole)
    assert run.accuracy(flows.sweep(run.config)) == run.right


def test_prefects_graph_leads_from_loading_to_scoring_to_the_covariance_to_the_report(run, api, until):
    run.configure(run.COVARIANCE)
    run.save(0, 10)
    flows.evaluate(run.config)
    (flow_run,) = api.flow_runs("evaluate", run.config)

    def graph():
        """What Prefect's UI draws."""
        nodes = dict(api.get(f"flow_runs/{flow_run['id']}/graph-v2")["nodes"])
        steps = {id: node["label"].partition(":")[0] for id, node in nodes.items()}
        edges = {(steps.get(parent["id"]), steps[id]) for id, node in nodes.items() for parent in node["parents"]}
        return ("group covariance", "write report") in edges and edges

    edges = until(graph, "the graph")
    assert {("load eval shards", "score rewards"), ("score rewards", "group covariance")} <= edges
    assert not any(later == "load eval shards" for _, later in edges)
    # The earlier tasks are its arguments. It does not merely wait for them.
    tasks = {task["id"]: task for task in api.task_runs(flow_run)}
    covariance = next(task for task in tasks.values() if task["name"].endswith("(covariance)"))
    for parameter, step in (("rollouts", "load eval shards"), ("scores", "score rewards")):
        inputs = [tasks[given["id"]] for given in covariance["task_inputs"][parameter]]
        assert {task["name"].partition(":")[0] for task in inputs} == {step}


def test_each_failed_check_and_finding_is_announced_once(run, api, until):
    run.configure('[[checks]]\nmetric = "reward/correct"\nmax_drop = 0.1', AT_ONCE)
    run.save(0, accuracy=0.9)
    run.save(10, accuracy=0.2)
    for _ in range(2):
        summary = flows.sweep(run.config)
    assert summary["verdict"] == "fail"
    run.save(20, accuracy=0.2)
    flows.sweep(run.config)

    def announced():
        found = [(e["event"], e["payload"]["code"], *e["payload"]["checkpoints"]) for e in api.events(run.store)]
        return ("posteval.check.failed", "check_failed", "checkpoint-20") in found and found

    events = until(announced, "the events")
    assert len(events) == len(set(events))
    assert ("posteval.check.failed", "check_failed", "checkpoint-10") in events
    raised = {code for event, code, *_ in events if event == "posteval.finding.raised"}
    assert raised >= {finding["code"] for finding in summary["findings"] if finding["severity"] == "warn"} != set()


def test_a_checkpoint_that_is_deleted_midway_stops_no_other(run, api, loads):
    run.save(0, 10, 20)
    loads.before = lambda name, _: name == "checkpoint-10" and shutil.rmtree(run.folder / "run" / name)
    summary = flows.evaluate(run.config)
    assert run.statuses(summary) == {
        "checkpoint-0": "complete",
        "checkpoint-10": "deleted",
        "checkpoint-20": "complete",
    }
    assert not list((run.store / "tmp").iterdir())


def test_a_bad_configuration_fails_the_flow_with_its_message(tmp_path, api):
    with pytest.raises(InputError, match="posteval init"):
        flows.sweep(tmp_path / "missing.toml")


def test_a_missing_gpu_deployment_fails_only_the_gpu_work(run, api):
    run.save(0)
    run.configure(run.COVARIANCE)
    with pytest.raises(flows.UnfinishedError, match="There is no deployment 'posteval-gpu-step/none'") as raised:
        flows.evaluate(run.config, gpu_deployment="posteval-gpu-step/none")
    assert run.accuracy(raised.value.summary) == run.right


def test_the_gpu_step_says_when_it_plans_other_work_than_its_parent(run, api):
    run.save(0)
    run.sweep()
    with pytest.raises(PostevalError, match=f"has no job covariance/{'0' * 32}"):
        flows.gpu_step(run.config, [f"covariance/{'0' * 32}"], ["checkpoint-0"])
