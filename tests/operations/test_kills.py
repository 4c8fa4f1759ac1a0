"""kill -9 at each stage of each write leaves a store from which the next run gets an undisturbed run's results."""

import sys

import pytest
from operations.support import collect

pytestmark = pytest.mark.slow


# Sweeps into out-1, out-2 and so on, each in a fork that is killed as it is about to change the store for the
# nth time, until one gets through. A file that is being opened is left half written.
KILLER = """
import itertools, os, pathlib, signal, sys
from posteval.core.engine.sweep import plan_sweep

# Loaded once here, and not again in each fork.
import posteval.core.behaviours.stored, posteval.core.covariance.pressure, posteval.core.report.summary
import posteval.core.rewards.raw, posteval.core.rewards.scores, posteval.core.rollouts.load
from posteval.core.report.page import environment
for template in environment().list_templates(["html"]):
    environment().get_template(template)

def sweep_until(stage, config):
    changes = itertools.count(1)

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        renames = event in ("os.rename", "os.remove") and os.path.exists(arguments[0])
        makes = event == "os.mkdir" and not os.path.exists(arguments[0])
        if (writes or renames or makes) and f"/out-{stage}" in str(arguments[0]) and next(changes) == stage:
            if writes:
                pathlib.Path(arguments[0]).write_bytes(b'{"half')
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    sweep = plan_sweep(str(config))
    sweep.publisher.remember()
    with sweep.backlog.leased():
        for job in sweep.backlog.jobs:
            sweep.backlog.plan.store.make(job)
    sweep.publisher.publish(replan=True)

original = pathlib.Path(sys.argv[1])
for stage in itertools.count(1):
    config = original.with_name(f"stage-{stage}.toml")
    config.write_text(original.read_text().replace('"out"', f'"out-{stage}"'))
    if not (child := os.fork()):
        sweep_until(stage, config)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(status)
"""


def test_a_kill_at_any_stage_loses_nothing(run, processes):
    run.save(0)
    expected = run.undisturbed()
    whole = {path.relative_to(run.folder / "undisturbed") for path in run.folder.glob("undisturbed/artifacts/*/*/*")}
    assert processes.start(sys.executable, "-c", KILLER, run.config).wait(600) == 0

    stages = sorted(run.folder.glob("stage-*.toml"))
    assert len(stages) > 3 * len({path.parent for path in whole})  # a draft, its manifest and its rename
    for config in stages:
        assert run.results(run.sweep(str(config))) == expected, config.name
        collect(config)
        store = run.folder / config.stem.replace("stage", "out")
        assert {path.relative_to(store) for path in store.glob("artifacts/*/*/*")} == whole
        assert not [*store.glob("tmp/*"), *store.glob("running/*"), *store.rglob(".*.tmp")], config.name
