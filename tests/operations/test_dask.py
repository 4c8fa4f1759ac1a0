"""A real Dask scheduler with two workers, of which one declares a GPU. The covariance itself runs on the CPU."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from posteval import flows
from posteval.core.errors import InputError

pytestmark = pytest.mark.slow


LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


WORKERS = {"cpu": (), "gpu": ("--resources", "GPU=1")}


class Cluster:
    def __init__(self, processes, until):
        from distributed import Client

        self.processes, self.until, self.started = processes, until, {}
        port = processes.free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self.setting = f'dask = "{self.address}"\n'
        processes.module("dask", "scheduler", "--port", port, *LOOPBACK)
        self.client = Client(self.address, timeout=300, set_as_default=False)

    def scale_to(self, *names):
        """Start and stop workers until there are just these. Returns their process ids."""
        for name in self.started.keys() - names:
            os.killpg(self.started.pop(name).pid, signal.SIGKILL)
        for name in names - self.started.keys():  # each under a nanny, as by default: a daemonic process
            options = ("--name", name, "--nthreads", 1, "--memory-limit", 0, "--preload", "posteval", *WORKERS[name])
            self.started[name] = self.processes.module("dask", "worker", self.address, *LOOPBACK, *options)
        self.until(lambda: self._addresses().keys() == set(names), "the workers")
        pids, addresses = self.client.run(os.getpid), self._addresses()
        return [pids[addresses[name]] for name in names]

    def _addresses(self):
        workers = self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]
        return {worker["name"]: address for address, worker in workers.items()}


@pytest.fixture(scope="module")
def cluster(module_processes, until):
    """The tests pass in any order, but in this one they only ever add workers."""
    pytest.importorskip("prefect_dask")
    cluster = Cluster(module_processes, until)
    yield cluster
    cluster.client.close()


def test_a_cluster_without_a_gpu_worker_says_so_and_does_the_rest(run, api, cluster):
    cluster.scale_to()
    run.save(0, 10)
    run.configure(execution=cluster.setting + "worker_wait_seconds = 0")
    with pytest.raises(flows.UnfinishedError, match=r"has no worker\. Start one"):
        flows.evaluate(run.config)

    cluster.scale_to("cpu")
    run.configure(run.COVARIANCE, cluster.setting + "worker_wait_seconds = 0")
    with pytest.raises(flows.UnfinishedError, match=r"no worker with a GPU resource.*--resources GPU=1") as raised:
        flows.evaluate(run.config)
    assert run.accuracy(raised.value.summary) == run.right
    assert not run.manifests("covariance")


def test_gpu_tasks_land_on_the_worker_that_has_one_and_results_equal_the_local_ones(run, api, cluster, monkeypatch):
    monkeypatch.setattr("posteval.core.rollouts.jobs.FAN_OUT_FROM_BYTES", 0)
    gpu, cpu = cluster.scale_to("gpu", "cpu")
    more = run.GATED + run.COVARIANCE
    run.configure(more, cluster.setting)
    run.save(0, 10, 20, 30)
    summary = flows.evaluate(run.config)
    assert run.results(summary) == run.undisturbed(more)
    assert run.accuracy(summary) == run.right
    assert [manifest["pid"] for manifest in run.manifests("covariance").values()] == [gpu] * 4
    assert len(run.manifests("shard")) == 8
    assert {manifest["pid"] for manifest in run.manifests().values()} == {gpu, cpu}


def test_a_reward_that_hangs_on_a_worker_times_out_there(run, api, cluster):
    cluster.scale_to("gpu", "cpu")
    run.configure(run.GATED.replace("600", "1"), cluster.setting)
    run.save(0, says="hang")
    metrics = flows.evaluate(run.config)["checkpoints"][0]["metrics"]
    assert metrics["missing/gated"]["value"] == pytest.approx(1 / 48)


def test_killing_a_worker_loses_nothing(run, api, cluster):
    workers = cluster.scale_to("gpu", "cpu")
    run.configure(run.GATED, cluster.setting)
    run.save(0, 20)
    run.save(10, says="wait")
    expected = run.undisturbed(run.GATED)
    run.close_gate()

    def kill_the_busy_worker():
        try:
            busy = run.held_at_gate()
            assert busy in workers
            os.kill(busy, signal.SIGKILL)
        finally:
            run.open_gate()

    with ThreadPoolExecutor() as pool:
        killed = pool.submit(kill_the_busy_worker)
        flows.evaluate(run.config)
        killed.result(timeout=60)
    assert run.results(run.published()) == expected


def test_a_scheduler_that_does_not_answer_is_named(run, api, processes):
    dask = pytest.importorskip("dask")
    run.save(0)
    run.configure(execution=f'dask = "tcp://127.0.0.1:{processes.free_port()}"')
    impatient = dask.config.set({"distributed.comm.timeouts.connect": "1s"})
    with impatient, pytest.raises(InputError, match=r"no scheduler answers at tcp://127\.0\.0\.1"):
        flows.evaluate(run.config)
