"""Jobs that read the training log. Each file of it is a *part*, which later steps plan as they do a checkpoint."""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from posteval.core.checkpoints import LABELLED_STEP, Checkpoint, step_in
from posteval.core.errors import InputError
from posteval.core.plan import CheckpointPlan, Plan, Record
from posteval.core.rollouts.settings import Shards
from posteval.core.store import Draft, Job, Source, Store
from posteval.core.store.files import filesystem
from posteval.core.store.sources import find, natural_order
from posteval.core.training.settings import Training, TrainingConfig
from posteval.core.training.trainer_state import Evaluations, read_trainer_state

STATE = "trainer_state.json"
_TRL_FILE = re.compile(r"completions_[0-9]+\.parquet")


@dataclass(frozen=True, eq=False)
class LoadLog(Job):
    """A rollouts table in which every row has a step, and a sample id is `STEP/ID`."""

    kind = "log"
    step = "load"
    shows = {"rollouts": "rollouts.parquet", "rejects": "rejects.parquet", "groups": "groups.parquet"}

    files: tuple[Source, ...]
    settings: Shards
    join: Source | None
    step_in_name: int | None
    workers: int = field(compare=False)

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.training.stored import load_log

        load_log(self.files, self.settings, self.join, self.step_in_name, self.workers, out)


@dataclass(frozen=True, eq=False)
class ReadCurves(Job):
    kind = "trainer-state"
    step = "load"
    shows = {"curves": "curves.parquet"}

    state: Source

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.training.stored import write_curves

        write_curves(read_trainer_state(self.state), out)


def plan_curves(plan: Plan[TrainingConfig]) -> None:
    """Each checkpoint's state holds the whole history until then, so only the latest is read."""
    if not (settings := plan.config.training) or settings.state is False:
        return
    if not (url := _latest_state(plan, settings)):
        if kept := next((record for record in plan.log_records if "state" in record.sources), None):
            _add_part(plan, kept.checkpoint, kept).add_or_keep("curves", ReadCurves(kept.sources["state"][0]))
        elif settings.state and not settings.files:
            plan.awaits.append(f"training.state: nothing matches {settings.state}. Check the path.")
        return
    state = plan.digests.file(url, STATE)
    place = Checkpoint(STATE, None, url, is_file=True)
    part = _add_part(plan, place, next((record for record in plan.log_records if "state" in record.sources), None))
    part.sources["state"] = (state,)
    part.add("curves", ReadCurves(state))


def plan_log(plan: Plan[TrainingConfig]) -> None:
    if not (settings := plan.config.training) or not settings.files:
        return
    records = {record.checkpoint.name: record for record in plan.log_records if "log" in record.sources}
    present = _parts_at(settings.files)
    if not present and not records:
        plan.awaits.append(f"training.files: nothing matches {settings.files}. Check the pattern.")
    join = plan.digests.file(settings.join.file) if settings.join else None
    places = {name: r.checkpoint for name, r in records.items()} | {place.name: place for place in present}
    overwritten = _overwritten_by_evaluation(plan, list(places.values()))
    for place in sorted(places.values(), key=lambda place: (place.step or 0, natural_order(place.name))):
        if place in overwritten:
            continue
        part = _add_part(plan, place, records.get(place.name))
        try:
            if place in present:
                part.sources["log"] = tuple(map(plan.digests.file, present[place]))
        except InputError as error:
            part.problems.append(error)
            continue
        files = part.sources.get("log") or records[place.name].sources["log"]
        reading = settings.as_shards().for_reading()
        part.add_or_keep("rollouts", LoadLog(files, reading, join, place.step, plan.config.execution.workers))


def _add_part(plan: Plan, place: Checkpoint, record: Record | None) -> CheckpointPlan:
    part = CheckpointPlan(place, plan.store, plan.digests, record, split="train")
    if record and not filesystem(place.url).exists(place.url):
        part.gone.update(source for role in ("log", "state") for source in record.sources.get(role, ()))
    plan.log.append(part)
    return part


def _parts_at(pattern: str) -> dict[Checkpoint, list[str]]:
    """A part for each file, named by its path. Files of one numbered step are one part: a group may span ranks."""
    urls = [pattern] if filesystem(pattern).exists(pattern) else find(pattern)
    if folder := next((url for url in urls if not filesystem(url).isfile(url)), None):
        raise InputError(
            f'training.files matches the folder {folder}. Name the files in it, as in "{pattern}/*.jsonl".'
        )
    root = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
    parts: dict[int | str, tuple[Checkpoint, list[str]]] = {}
    for url in urls:
        name = url.removeprefix(f"{root}/")
        labelled = [int(step) for step in LABELLED_STEP.findall(name)]
        place = Checkpoint(name, labelled[-1] if labelled else _unlabelled_step(name), url, is_file=True)
        in_a_steps_folder = place.step is not None and place.step == step_in(PurePosixPath(name).parent.name)
        key = place.step if place.step is not None and (labelled or in_a_steps_folder) else name
        parts.setdefault(key, (place, []))[1].append(url)
    return dict(parts.values())


def _unlabelled_step(name: str) -> int | None:
    """As in 20/rank_0.jsonl, 20.jsonl and completions_00020.parquet. A rank is no step."""
    *folders, file = name.split("/")
    if folders and folders[-1].isdecimal():
        return int(folders[-1])
    stem = file.partition(".")[0]
    return None if re.search(r"(rank|gpu|shard|part|worker|seed)[-_]?[0-9]+$", stem, re.IGNORECASE) else step_in(stem)


def _latest_state(plan: Plan, settings: Training) -> str | None:
    def latest(urls: list[str]) -> str | None:
        """One outside any checkpoint's folder was saved when the training ended."""
        steps = {url: LABELLED_STEP.search(PurePosixPath(url).parent.name) for url in urls}
        return max(urls, key=lambda url: int(step[1]) if (step := steps[url]) else float("inf"), default=None)

    if settings.state:
        is_there = filesystem(settings.state).isfile(settings.state)
        return settings.state if is_there else latest(find(settings.state))
    return latest([url for pattern in _usual_places(plan, settings) for url in find(pattern)])


def _usual_places(plan: Plan, settings: Training) -> Iterator[str]:
    """TRL writes its log into completions/, beside the checkpoints."""
    folder, _, name = re.split(r"[*?\[]", settings.files)[0].rpartition("/")[0].rpartition("/")
    if name == "completions":
        yield from (f"{glob.escape(folder)}/{place}" for place in (STATE, f"checkpoint-*/{STATE}"))
    # The newest checkpoint may still be being written, and its state comes last.
    yield from (f"{glob.escape(checkpoint.url)}/{STATE}" for checkpoint in plan.found[-2:] if not checkpoint.is_file)


def _overwritten_by_evaluation(plan: Plan, places: list[Checkpoint]) -> set[Checkpoint]:
    """TRL writes a step's evaluation rollouts to the file that held its training rollouts. No column says so."""
    trls = [place for place in places if _TRL_FILE.fullmatch(PurePosixPath(place.url).name)]
    if not trls or not (evaluations := _evaluations(plan)):
        return set()
    overwritten = {place for place in trls if evaluations.include(place.step or 0)}
    if overwritten:
        plan.facts["overwritten_steps"] = sorted(place.step or 0 for place in overwritten)
    return overwritten


def _evaluations(plan: Plan) -> Evaluations | None:
    part = next((part for part in plan.log if "curves" in part.jobs), None)
    if part is None:
        return None
    job = part.jobs["curves"]
    if artifact := plan.store.find(job):
        return Evaluations(**artifact.facts["evaluations"])
    return read_trainer_state(job.state).evaluations if isinstance(job, ReadCurves) else None
