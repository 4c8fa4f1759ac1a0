"""The inputs and the store on a local S3 server: moto, and MinIO where `minio` is on the PATH."""

import json
import os
import shutil
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from operations.support import collect

from helpers import posteval
from posteval import evaluate, flows
from posteval.core.engine.leases import lease, live_leases
from posteval.core.engine.requests import Request
from posteval.core.engine.sweep import plan_sweep
from posteval.core.store import Store

pytestmark = pytest.mark.slow


KEY = "testing-only"
MINIO = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": KEY}
MINIO |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}

KILLED_BEFORE_A_MANIFEST = """
import os, sys
import posteval.core.store.publishing
from posteval.core.engine.sweep import plan_sweep

sweep = plan_sweep(sys.argv[1])
sweep.publisher.remember()
posteval.core.store.publishing.write_once = lambda url, content: os.kill(os.getpid(), 9)
sweep.backlog.plan.store.make(sweep.backlog.jobs[0])
"""


@pytest.fixture(scope="module", params=["moto", "minio"])
def s3(request, module_processes, until, tmp_path_factory):
    s3fs, port = pytest.importorskip("s3fs"), module_processes.free_port()
    if request.param == "moto":
        pytest.importorskip("moto")
        module_processes.module("moto.server", "--host", "127.0.0.1", "--port", port)
        until(lambda: httpx.get(f"http://127.0.0.1:{port}").is_success, "moto")
    else:
        minio = shutil.which("minio") or pytest.skip("there is no minio on the PATH")
        folder = tmp_path_factory.mktemp("minio")
        options = ("--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", folder / "certs")
        module_processes.start(minio, "server", *options, folder / "data", env=MINIO | {"HOME": str(folder)})
        until(lambda: httpx.get(f"http://127.0.0.1:{port}/minio/health/cluster").is_success, "MinIO")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "CONFIG_FILE", "SHARED_CREDENTIALS_FILE"):
            patch.setenv(f"AWS_{name}", KEY)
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


def test_a_run_on_s3_equals_the_local_one(run, api, s3, bucket, upload):
    more = run.GATED + run.COVARIANCE
    run.save(0, 10)
    upload(more)
    summary = flows.evaluate(run.config)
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
    assert killed.wait(300) == -9
    stray = s3.find(f"{bucket}/out/artifacts")
    assert stray
    assert run.results(run.sweep()) == run.undisturbed()

    run.configure('[advantage]\nestimator = "rloo"', store=f"{bucket}/out", glob=f"{bucket}/run/checkpoint-*")
    run.sweep()
    assert set(collect(run.config).values()) == {"abandoned", "superseded"}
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


def test_a_lost_conditional_write_is_recognised(bucket):
    store = Store(f"{bucket}/out")
    assert [store.write_once("once.json", content) for content in (b"1", b"2")] == [True, False]
    assert store.read_json("once.json") == 1


def test_of_many_writers_at_once_exactly_one_wins(s3, bucket):
    store = Store(f"{bucket}/out")
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.write_once("once.json", b"%d" % n), range(8)))
    assert won == [n == store.read_json("once.json") for n in range(8)]


def test_a_damaged_object_is_made_again_and_a_damaged_copy_fetched_again(
    run, s3, upload, tmp_path, monkeypatch, caplog
):
    run.save(0)
    upload()
    monkeypatch.setenv("POSTEVAL_CACHE", str(tmp_path / "cache"))
    first = evaluate(run.config).summary
    damaged = first["checkpoints"][0]["artifacts"]["scores"]
    s3.pipe_file(damaged, bytes(s3.size(damaged)))
    for copy in tmp_path.glob("cache/files/*/*.parquet"):
        copy.write_bytes(bytes(copy.stat().st_size))
    s3.rm_file(first["report"])
    assert run.results(evaluate(run.config).summary) == run.results(first)
    assert [message.split()[0] for message in caplog.messages if "is damaged" in message] == [damaged]


def test_gc_keeps_the_files_of_a_damaged_manifest(run, s3, bucket, upload, monkeypatch):
    run.save(0)
    upload()
    sweep = plan_sweep(run.config)
    sweep.publisher.remember()
    artifact = sweep.backlog.plan.store.make(sweep.backlog.jobs[0])
    s3.pipe_file(f"{artifact.root}/manifest.json", b"")
    monkeypatch.setattr("posteval.core.engine.leases.has_ended", lambda name: True)
    assert collect(run.config) == {}


def test_a_lease_is_judged_by_the_servers_clock(bucket, monkeypatch, until):
    store = Store(f"{bucket}/out")
    monkeypatch.setattr("posteval.core.engine.leases.EXPIRE_SECONDS", 2)
    with lease(store, ["scores/1"]):
        assert list(live_leases(store).values()) == [["scores/1"]]
        until(lambda: not live_leases(store), "it to expire")


def test_a_missing_bucket_is_explained(run, s3):
    run.save(0)
    run.configure(store="s3://no-such-bucket/out")
    refused = posteval("run", run.config)
    assert refused.returncode == 2
    assert "s3://no-such-bucket/out" in refused.stderr
    assert "Traceback" not in refused.stderr
