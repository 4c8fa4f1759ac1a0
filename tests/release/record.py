"""Record what release a490007 does, for the tests in this folder. It wrote stores.tar.xz, keys.json and surface.json.

    git worktree add ../released a490007
    PYTHONPATH=../released/.pkg:tests python -P -m release.record ../released [stores] [keys] [surface]

Run it only to record more of that release, never to make a failing test pass. New stores need new keys, as the
keys of their runs are pinned too.
"""

import inspect
import json
import re
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from release import planned_runs, sample_runs, stores, surface

import helpers
import posteval

HERE = Path(__file__).parent
PACKAGES = ("flows", "core.audit", "core.covariance", "core.preference", "core.retention")
"""The docs present all that these export."""
OTHER_NAMES = (
    "posteval.core.arrays:Groups.of",
    "posteval.core.audit:Duel.within",
    "posteval.core.retention.findings:most_forgotten",
    "posteval.core.rewards.stack:Stack",
)


def record_stores(folder):
    for name, write in sample_runs.RUNS.items():
        write(folder / name)
        done = helpers.posteval("run", folder / name, "--json")
        assert done.returncode in (0, 1), done.stderr
        (folder / name / "exit-code").write_text(str(done.returncode))
    stores.pack(folder)


def record_keys(folder):
    jobs, keys = {}, {}
    for run, config in planned_runs.write_runs(folder).items():
        # A note's key is its wording, which may improve. It needs no files, so it can always be made again.
        planned = [job for job in planned_runs.planned_jobs(config) if job.kind != "note"]
        keys[run] = [job.id for job in planned]
        for job in planned:
            jobs[planned_runs.name_of(job)] = {"version": job.version, "fields": list(planned_runs.keyed_fields(job))}
    write_json("keys.json", {"jobs": dict(sorted(jobs.items())), "keys": keys})


def record_surface(checkout):
    from posteval.core.config.built_in import BUILT_IN

    commands = re.findall(r"(?m)^  (\w+)", surface.help_text().partition("\nCommands:\n")[2])
    docs = (checkout / "docs/preference.md").read_text()
    released = {
        "flags": {command: surface.flags(*command.split()) for command in ("", *commands)},
        "config_keys": surface.config_keys(),
        "rewards": {name: example_options(options) for name, options in BUILT_IN.items()},
        "python": {path: surface.parameters(path) for path in documented_names(docs)},
        "entrypoints": surface.entrypoints(),
    }
    write_json("surface.json", released)


def example_options(options):
    without_default = {"pattern": "a", "max": 10}
    return {name: without_default.get(name, field.default) for name, field in options.model_fields.items()}


def documented_names(docs):
    """Functions and classes, and the methods and properties that the page on preference pairs lists."""
    from posteval.core.audit import model

    paths = [f"posteval.{name}:{item}" for name in PACKAGES for item in import_module(f"posteval.{name}").__all__]
    classes = (
        name for name, item in vars(model).items() if inspect.isclass(item) and item.__module__ == model.__name__
    )
    paths += [*OTHER_NAMES, *(f"{model.__name__}:{name}" for name in classes)]
    for path in paths:
        yield path
        module, _, name = path.partition(":")
        if module.endswith("preference") and inspect.isclass(found := getattr(import_module(module), name)):
            for member, value in vars(found).items():
                is_code = hasattr(value, "__get__") and not member.startswith("_")
                if is_code and re.search(rf"[.`]{member}[`(]", docs):
                    yield f"{path}.{member}"


def write_json(name, sections):
    """One entry a line, to keep the file short enough to read."""

    def lines(section):
        if not isinstance(section, dict):
            return json.dumps(section)
        return "{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in section.items()) + "\n }"

    text = ",\n".join(f" {json.dumps(title)}: {lines(section)}" for title, section in sections.items())
    (HERE / name).write_text(f"{{\n{text}\n}}\n")


def main(checkout, *parts):
    checkout = Path(checkout).resolve()
    if not Path(posteval.__file__).resolve().is_relative_to(checkout):
        sys.exit(f"posteval was imported from {posteval.__file__}. Put {checkout}/.pkg first in PYTHONPATH.")
    for part, record in (("stores", record_stores), ("keys", record_keys)):
        if part in parts:
            with tempfile.TemporaryDirectory() as folder:
                record(Path(folder).resolve())
    if "surface" in parts:
        record_surface(checkout)


if __name__ == "__main__":
    main(*sys.argv[1:])
