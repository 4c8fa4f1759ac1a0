import gc
import os
import tempfile

import pytest

import posteval  # noqa: F401  (turns telemetry off before any library is imported)

# Tests never touch the user's own Prefect profile, server or cache, nor ask a cloud for credentials.
_home = tempfile.TemporaryDirectory(prefix="posteval-tests-", ignore_cleanup_errors=True)
os.environ.pop("PREFECT_API_URL", None)
os.environ.update(
    PREFECT_HOME=f"{_home.name}/prefect",
    POSTEVAL_CACHE=f"{_home.name}/cache",
    AWS_EC2_METADATA_DISABLED="true",
)
if "PYTEST_XDIST_WORKER" in os.environ:  # torch's threads spin while they wait for a core that another worker has
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# No test can cut the power, so none need wait for the disk. The processes that tests start still do.
os.fsync = lambda descriptor: None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no worker is left alone with one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    gc.freeze()  # else every full collection walks all that torch, transformers and Prefect have imported


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail a test that is skipped, unless it needs a GPU.")


def _failed_if_skipped(report, node):
    if report.skipped and node.config.getoption("no_skips") and not node.get_closest_marker("cuda"):
        report.outcome, report.longrepr = "failed", f"Only a test that needs a GPU may be skipped. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_skipped((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_skipped((yield), collector)
