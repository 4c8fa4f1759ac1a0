"""What the store remembers between runs, beside its artifacts: checkpoints, file hashes and failures."""

from typing import Literal
from urllib.parse import quote

from pydantic import BaseModel

from posteval.core.errors import IncompleteError, PostevalError
from posteval.core.plan.model import Plan, Record
from posteval.core.store import Job, Store
from posteval.core.store.sources import Digests

DIGESTS = "digests.json"


class Failure(BaseModel):
    status: Literal["failed", "incomplete"]
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        message = str(error) if isinstance(error, PostevalError) else f"{type(error).__name__}: {error}"
        return cls(status="incomplete" if isinstance(error, IncompleteError) else "failed", message=message)


def read_digests(store: Store) -> Digests:
    return Digests(store.read_json(DIGESTS) or {})


def read_records(store: Store) -> dict[str, Record]:
    records = (Record.model_validate(store.read_json(f"checkpoints/{n}")) for n in store.names("checkpoints"))
    return {record.checkpoint.name: record for record in records}


def remember(plan: Plan) -> None:
    """Note each planned checkpoint's files and finished artifacts, where they have changed."""
    store = plan.store
    store.create()
    if plan.digests.remembered != read_digests(store).remembered:
        store.write_json(DIGESTS, plan.digests.remembered)
    for planned in plan.checkpoints.values():
        old = planned.record or Record(checkpoint=planned.checkpoint)
        finished = {slot: job.id for slot, job in planned.jobs.items() if store.find(job)}
        new = Record(
            checkpoint=planned.checkpoint,
            sources=old.sources | planned.sources,
            artifacts=old.artifacts | finished,
        )
        content = new.model_dump(mode="json")
        if new.sources and content != old.model_dump(mode="json"):
            store.write_json(f"checkpoints/{quote(planned.name, safe='')}.json", content)
            planned.record = new


def record_failure(store: Store, job: Job, error: BaseException) -> Failure:
    """Keep the cause for `status` and the report. It counts only until the job has an artifact."""
    failure = Failure.of(error)
    store.write_json(f"failures/{job.kind}-{job.key}.json", failure.model_dump())
    return failure


def read_failure(store: Store, job: Job) -> Failure | None:
    content = store.read_json(f"failures/{job.kind}-{job.key}.json")
    return content and Failure.model_validate(content)
