"""Every finding about a run: those of the steps' detectors, regressions, and what jobs noted as they ran."""

from collections.abc import Iterator

from posteval.core.report.parts import REPORTING
from posteval.core.results.changes import changes
from posteval.core.results.finished import Results
from posteval.core.results.gather import gathered
from posteval.core.results.run import Run
from posteval.core.results.sections import Detector
from posteval.core.results.words import interval
from posteval.core.store import Finding
from posteval.core.store.artifacts import Split


def find(run: Run) -> list[Finding]:
    """The gravest kind first."""
    found = _detect(run, [detector for part in REPORTING for detector in part.detectors])
    found += (finding for artifact in run.artifacts.values() for finding in artifact.manifest.findings)
    found += noted_by_jobs(run.checkpoints, "eval")
    in_training = noted_by_jobs(run.log, "train")
    if run.training:
        in_training += _detect(run.training, [detector for part in REPORTING for detector in part.training_detectors])
    # What holds for the whole run, such as a constant reward, is said once.
    said = {(finding.code, finding.metric) for finding in found if not finding.checkpoint}
    found += (_of_training(f) for f in in_training if f.checkpoint or (f.code, f.metric) not in said)
    return sorted(found, key=lambda finding: run.catalogue.finding(finding.code).rank)


def _detect(run: Run, detectors: list[Detector]) -> list[Finding]:
    return [finding for detector in (regressions, *detectors) for finding in detector(run)]


def _of_training(finding: Finding) -> Finding:
    return finding.model_copy(update={"split": "train", "message": f"In training: {finding.message}"})


def regressions(run: Run) -> Iterator[Finding]:
    for change in changes(run):
        if change.better:
            continue
        d, last = change.difference, run.having(change.metric)[-1]
        verb, amount = "fell" if (d.value or 0) < 0 else "rose", interval(d, signed=True)
        over = f"{d.n:,} {'paired' if d.paired else 'unpaired'} {run.metric(change.metric).counts}"
        message = f"{change.metric} {verb} from {change.began.name} on: {amount} "
        message += (
            "against all before it."
            if change.pooled
            else f"at {change.at.name} against {change.since.name}, on {over}."
        )
        if change.at is not last:
            now = run.difference(change.metric, last, change.since)
            if now and now.value is not None and now.value * (d.value or 0) <= 0:
                message += f" By {last.name} it has recovered: {interval(now, signed=True)}."
            else:
                message += f" By {last.name} the difference is no longer beyond noise."
        yield Finding(code="regression", checkpoint=change.began.name, message=message, metric=change.metric)


def noted_by_jobs(parts: list[Results], split: Split) -> list[Finding]:
    """What a job saw within one checkpoint, or one file of the log."""
    return gathered(
        finding.model_copy(update={"checkpoint": results.name, "split": split})
        for results in parts
        for artifact in results.artifacts.values()
        for finding in artifact.manifest.findings
    )


def unfinished_work(run: Run) -> list[Finding]:
    own = [Finding(code="step_failed", message=error) for error in run.errors]
    splits: dict[Split, list[Results]] = {"eval": run.checkpoints, "train": run.log}
    return own + gathered(
        Finding(code=f"checkpoint_{results.status}", checkpoint=results.name, message=error, split=split)
        for split, parts in splits.items()
        for results in parts
        for error in results.errors
    )
