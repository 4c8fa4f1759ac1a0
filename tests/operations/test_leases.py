"""A lease lasts for as long as its sweep works and a few minutes more, whatever the machines' clocks say."""

import json
import os
import signal
import sys
import time

import pytest
from operations.support import collect

import posteval
from posteval import flows
from posteval.core.engine import leases
from posteval.core.engine.leases import lease, live_leases
from posteval.core.store import Store

HOUR = 3600
DAY = 24 * HOUR
ELSEWHERE = f"{'0' * 8}-1-{'0' * 32}"
# A sweep in another container, whose clock is off, with a draft that it doesn't touch. It has worked for an hour.
CONTAINER = """
import socket, sys, time
socket.gethostname = lambda: "another-container"
now, offset = time.time, float(sys.argv[2])
time.time = lambda: now() + offset
from posteval.core.engine import leases
from posteval.core.store import Store
from posteval.core.store.owners import owned_name
leases.RENEW_SECONDS = 0.05
with leases.lease(store := Store(sys.argv[1]), sys.argv[3:]):
    (store.scratch / owned_name()).mkdir()
    monotonic = time.monotonic
    time.monotonic = lambda: monotonic() + 3600
    print("at work")
    time.sleep(300)
"""


def age(path, seconds):
    os.utime(path, (time.time_ns() / 1e9 - seconds,) * 2)  # time.time may be set off


@pytest.mark.parametrize("offset", [-2 * DAY, 2 * DAY])
def test_another_containers_work_is_kept_while_it_lasts_and_taken_soon_after_a_kill(
    run, processes, until, monkeypatch, offset
):
    run.save(0)
    run.sweep()
    [scores] = run.manifests("scores")
    run.configure('[advantage]\nestimator = "rloo"')
    run.sweep()
    other = processes.start(sys.executable, "-c", CONTAINER, run.store, offset, scores.removeprefix("artifacts/"))
    until(lambda: "at work" in other.output(), "the lease")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() - offset)
    [held], [draft] = run.store.glob("running/*.json"), run.store.glob("tmp/*")
    until(lambda: json.loads(held.read_text())["held_seconds"] > HOUR, "the hour to show in the lease")
    age(held, HOUR)
    until(lambda: live_leases(Store(str(run.store))), "the renewal")
    monkeypatch.setattr(leases, "EXPIRE_SECONDS", 0.1)  # for the draft, whose age can't be set. A lease has its own
    time.sleep(0.2)

    collect(run.config)
    assert scores in run.manifests() and held.exists() and draft.exists()

    other.send_signal(signal.SIGKILL)
    other.wait(60)
    assert live_leases(Store(str(run.store)))
    age(held, 6 * 60)
    assert scores in collect(run.config)
    assert not [*run.store.glob("tmp/*"), *run.store.glob("running/*.json")]


def test_it_expires_in_minutes_though_another_process_has_its_id(run):
    store = Store(str(run.store))
    with lease(store, ["scores/1"]):
        [file] = run.store.glob("running/*")
        age(file, 2 * 60)
        assert list(live_leases(store).values()) == [["scores/1"]]
        age(file, 6 * 60)
        assert not live_leases(store)


def test_an_earlier_releases_lease_is_never_renewed_so_it_gets_a_day(run):
    store = Store(str(run.store))
    store.write_json(f"running/{ELSEWHERE}.json", {"since": 0, "artifacts": []})
    age(run.store / f"running/{ELSEWHERE}.json", DAY - 60)
    assert live_leases(store)
    age(run.store / f"running/{ELSEWHERE}.json", DAY + 60)
    assert not live_leases(store)


def test_a_lease_that_a_crash_left_empty_stops_no_run(run):
    run.save(0)
    Store(str(run.store)).write(f"running/{ELSEWHERE}.json", b"")
    assert run.accuracy(run.sweep()) == run.right
    age(run.store / f"running/{ELSEWHERE}.json", 6 * 60)
    assert collect(run.config).keys() == {f"running/{ELSEWHERE}.json"}


@pytest.mark.parametrize("in_a_flow", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sweep_renews_its_lease_even_after_losing_it_and_then_gives_it_up(
    run, in_a_flow, request, monkeypatch, until
):
    run.save(0)
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.05)
    make, held = Store.make, []

    def slowly(store, job):
        if not held:
            [file] = run.store.glob("running/*.json")
            file.unlink()
            until(file.exists, "the renewal")
            held.extend(json.loads(file.read_text())["artifacts"])
        return make(store, job)

    monkeypatch.setattr(Store, "make", slowly)
    if in_a_flow:
        request.getfixturevalue("api")
    (flows.evaluate if in_a_flow else posteval.evaluate)(run.config)
    assert {f"artifacts/{id}" for id in held} == run.manifests().keys()
    assert not list(run.store.glob("running/*"))
