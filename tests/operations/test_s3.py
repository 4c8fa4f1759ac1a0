"""The inputs and the store on a local S3 server."""

import json
import os
import sys
import uuid

import httpx
import pytest

from helpers import posteval
from posteval.core.config import load_config
from posteval.core.engine.gc import find_garbage, remove
from posteval.core.engine.planning import make_plan
from posteval.core.engine.requests import Request
from posteval.core.engine.sweep import plan_sweep
from posteval.core.store import Store

s3fs = pytest.importorskip("s3fs")
pytest.importorskip("moto.server")

KILLED_BEFORE_A_MANIFEST = """
import os, sys
import posteval.core.store
from posteval.core.engine.sweep import plan_sweep

sweep = plan_sweep(sys.argv[1])
sweep.publisher.remember()
posteval.core.store.write_once = lambda url, content: os.kill(os.getpid(), 9)
sweep.backlog.plan.store.make(sweep.backlog.jobs[0])
"""


@pytest.fixture(scope="module")
def s3(module_processes, until):
    port = module_processes.free_port()
    module_processes.module("moto.server", "--host", "127.0.0.1", "--port", port)
    until(lambda: httpx.get(f"http://127.0.0.1:{port}").is_success, "moto")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "CONFIG_FILE", "SHARED_CREDENTIALS_FILE"):
            patch.setenv(f"AWS_{name}", "testing")
        s3fs.S3FileSystem.clear_instance_cache()
        yield s3fs.S3FileSystem(use_listings_cache=False)
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


@pytest.fixture
def upload(run, s3, bucket):
    def upload(more="", execution=""):
        s3.put(f"{run.folder}/run/", f"{bucket}/run/", recursive=True)
        run.configure(more, execution, store=f"{bucket}/out", glob=f"{bucket}/run/checkpoint-*")

    return upload


def collect(config):
    plan = make_plan(load_config(config))
    return list(remove(plan.store, find_garbage(plan)))


def test_a_run_on_s3_equals_the_local_one(run, api, s3, bucket, upload):
    more = run.GATED + run.COVARIANCE
    run.save(0, 10)
    upload(more)
    finished = posteval("run", run.config, "--json", env=api.env)
    assert finished.returncode == 0, finished.stderr
    summary = json.loads(finished.stdout)
    assert run.results(summary) == run.undisturbed(more)
    assert summary == json.loads(s3.cat_file(f"{bucket}/out/summary.json"))
    assert all(s3.isfile(url) for url in summary["checkpoints"][1]["artifacts"].values())

    s3.rm(f"{bucket}/run/checkpoint-0", recursive=True)
    assert not plan_sweep(run.config).backlog.jobs
    assert not collect(run.config)
    assert run.accuracy(run.sweep()) == run.right


def test_a_schedule_waits_on_s3_too(run, upload):
    run.save(0)
    upload(execution="quiet_seconds = 1000")
    assert list(plan_sweep(run.config, Request(scheduled=True)).planner.waiting) == ["checkpoint-0"]
    run.save(10, ranks=1)
    upload(execution="quiet_seconds = 0")
    assert list(plan_sweep(run.config, Request(scheduled=True)).backlog.by_checkpoint) == ["checkpoint-0", None]


def test_an_upload_without_its_manifest_is_no_artifact_and_gc_takes_it(run, s3, bucket, upload, processes):
    run.save(0)
    upload()
    killed = processes.start(sys.executable, "-c", KILLED_BEFORE_A_MANIFEST, run.config)
    assert killed.wait() == -9
    stray = s3.find(f"{bucket}/out/artifacts")
    assert stray
    assert run.results(run.sweep()) == run.undisturbed()

    run.configure('[advantage]\nestimator = "rloo"', store=f"{bucket}/out", glob=f"{bucket}/run/checkpoint-*")
    run.sweep()
    assert {item.why for item in collect(run.config)} == {"abandoned", "superseded"}
    assert not set(stray) & set(s3.find(f"{bucket}/out/artifacts"))
    assert len(s3.glob(f"{bucket}/out/artifacts/scores/*/manifest.json")) == 1
    assert not plan_sweep(run.config).backlog.jobs


def test_of_two_writers_the_first_to_publish_wins(run, upload, monkeypatch):
    run.save(0)
    upload()
    sweep = plan_sweep(run.config)
    job, build, first = sweep.backlog.jobs[0], type(sweep.backlog.jobs[0]).build, []

    def overtaken(job, store, out):
        monkeypatch.undo()
        first.append(Store(store.url).make(job))
        build(job, store, out)

    monkeypatch.setattr(type(job), "build", overtaken)
    assert [sweep.backlog.plan.store.make(job)] == first


def test_a_missing_bucket_is_explained(run, s3):
    run.save(0)
    run.configure(store="s3://no-such-bucket/out")
    refused = posteval("run", run.config)
    assert refused.returncode == 2
    assert "s3://no-such-bucket/out" in refused.stderr
    assert "Traceback" not in refused.stderr
