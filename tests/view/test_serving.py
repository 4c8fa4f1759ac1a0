"""The command, its guards, and the stores that it can be pointed at."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import httpx
import psutil
import pytest
from operations.support import posteval_here
from release.stores import STORE, unpack

PAGES = ("", "rollouts", "group?checkpoint=step-0&id=q1", "compare", "stamp", "static/view.js", "nothing")


@pytest.fixture
def copy(made, tmp_path):
    return Path(shutil.copytree(made.store, tmp_path / "copy"))


@pytest.mark.parametrize(
    "host", ["example.com", "localhost.example.com", "127.0.0.1.example.com:80", "a@localhost", ""]
)
def test_a_foreign_host_header_is_refused(viewer, host):
    for page in PAGES:
        reply = viewer.get(page, headers={"Host": host})
        assert (reply.status_code, reply.text) == (400, "posteval view answers only to localhost and 127.0.0.1.")


@pytest.mark.parametrize("host", ["localhost:9000", "127.0.0.1:8642", "[::1]:8642"])
def test_a_tunnel_may_change_the_port(viewer, host):
    assert viewer.get("stamp", headers={"Host": host}).status_code == 200


def test_every_reply_has_a_policy_that_allows_no_inline_script_and_no_other_site(viewer):
    for page in PAGES:
        policy = viewer.get(page).headers["Content-Security-Policy"]
        rules = {rule.split()[0]: set(rule.split()[1:]) for rule in policy.split(";")}
        assert rules["default-src"] == rules["frame-ancestors"] == rules["base-uri"] == {"'none'"}
        assert all(source == "'self'" or source.startswith("'sha256-") for source in rules.pop("script-src"))
        assert set().union(*rules.values()) <= {"'none'", "'self'", "data:", *(["'unsafe-inline'"] if not page else [])}


def test_the_served_report_explains_its_findings(viewer, made):
    html = viewer.get("").text
    assert (codes := {finding["code"] for finding in made.run.summary["findings"]})
    assert all(f'href="#finding-{code}"' in html and f'id="finding-{code}"' in html for code in codes)


def test_it_only_reads(copy, viewer_of):
    def state():
        return {path: path.stat().st_mtime_ns for path in (copy, *copy.rglob("*"))}

    before, viewer = state(), viewer_of(copy)
    assert [viewer.get(page).status_code for page in PAGES] == [200] * 6 + [404]
    assert {viewer.request(verb, "rollouts").status_code for verb in ("POST", "PUT", "DELETE")} == {405}
    assert state() == before


@pytest.mark.parametrize("path", ["summary.json", "static/..%2Fapp.py", "static/%2e%2e/app.py", "%2e%2e/log", "docs"])
def test_no_address_names_a_file(viewer, path):
    assert "There is no such page." in viewer.read(path, status=404).words


@pytest.mark.parametrize(
    ("files", "page"),
    [
        ("report.html", ""),
        ("artifacts/rollouts/*/rollouts.parquet", "rollouts"),
        ("artifacts/scores/*/measures-prompts.parquet", "compare"),
    ],
)
def test_a_link_out_of_the_store_is_not_followed(copy, viewer_of, files, page):
    for number, path in enumerate(list(copy.glob(files))):
        path.symlink_to(path.rename(copy.parent / f"outside-{number}"))
    assert "leads out of the store" in viewer_of(copy).read(page, status=503).words


def test_a_file_that_goes_missing_gets_a_page_that_says_so(copy, viewer_of):
    viewer = viewer_of(copy)
    shutil.rmtree(copy / "artifacts/rollouts")
    for page in ("rollouts", "rollouts?text=so"):
        assert "The store could not be read" in viewer.read(page, status=503).words


def test_a_newer_report_is_shown_once_it_is_published(publish, viewer_of):
    viewer = viewer_of(publish(1, "said at 1"))
    stamp = viewer.get("stamp").text
    assert (viewer.read("rollouts").count, viewer.get("stamp").text) == (1, stamp)
    assert "step-1 to step-2" not in viewer.get("").text
    publish(2, "said at 2")
    assert viewer.get("stamp").text != stamp
    assert viewer.read("rollouts").cards[1].endswith("said at 2")
    assert "step-1 to step-2" in viewer.get("").text


def test_a_store_behind_a_url_gives_the_same_pages(copy, viewer, viewer_of, made, tmp_path):
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(f"{copy}/", url, recursive=True)
    remote = viewer_of(url)
    query = {"split": "train", "text": "sum", "min": 1, "sort": "advantage", "behaviour": f"“{made.phrase}”"}
    assert remote.read("rollouts", **query).words == viewer.read("rollouts", **query).words
    for page in ("rollouts?text=7", "compare", "compare?id=q7"):
        assert remote.read(page).words == viewer.read(page).words
    assert remote.get("").status_code == 200


@pytest.mark.parametrize("name", ["math", "video"])
def test_a_store_of_the_first_release_can_be_read(tmp_path, viewer_of, name):
    store = unpack(name, tmp_path) / STORE
    entries = json.loads((store / "summary.json").read_bytes())["checkpoints"]
    viewer = viewer_of(store)
    found = viewer.read("rollouts", text="e", sort="length")
    assert f"of {sum(entry['rows'] or 0 for entry in entries):,} evaluation rollouts" in found.heading
    for start in ("group?", "compare?"):
        assert "advantage" in viewer.read(next(link for link in found.links if link.startswith(start))).cards[0]
    assert "`posteval report CONFIG` writes it again" in viewer.read("", status=404).words  # the archive has no page


@pytest.mark.slow
def test_the_command_listens_on_loopback_alone_and_stops_on_ctrl_c(copy):
    (copy.parent / "posteval.toml").write_text('store = "copy"\n[checkpoints]\nglob = "gone/*"')
    with (
        ThreadPoolExecutor(1) as waiting,
        subprocess.Popen(
            [sys.executable, "-m", "posteval.cli.main", "view", copy.parent, "--port", "0"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            address = re.search(r"http://\S+", waiting.submit(process.stdout.readline).result(120))[0]
            assert "360 evaluation rollouts" in httpx.get(f"{address}rollouts", trust_env=False, timeout=120).text
            sockets = psutil.Process(process.pid).net_connections()
            assert [one.laddr.ip for one in sockets if one.status == "LISTEN"] == ["127.0.0.1"]
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
        finally:
            process.kill()


def test_the_command_says_why_it_cannot_start(made, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = posteval_here("view", made.store, "--port", taken.getsockname()[1])
    assert done.returncode == 2 and "Choose another with --port" in done.stderr
    done = posteval_here("view", tmp_path, "--port", 0)
    assert done.returncode == 2 and "holds no summary.json" in done.stderr
