"""What retention and preference pairs share: a model's log-probabilities of a set of texts that may grow."""

from dataclasses import dataclass, field

from posteval.core.models.model import Model
from posteval.core.plan import CheckpointPlan
from posteval.core.store import Artifact, Job, Store, Stored

NO_MODEL = "no language model is configured. Say where a checkpoint keeps it, in inference.model."


@dataclass(frozen=True, eq=False)
class LogProbs(Job):
    version = 2
    gpu = True

    model: Model
    texts: Job
    earlier: str | None = field(compare=False)
    """The artifact that last filled the slot. Texts that it holds under this model aren't inferred again."""

    def reusable(self, store: Store) -> Artifact | None:
        """`earlier`, unless another version of this job made it."""
        found = store.find(Stored(self.earlier)) if self.earlier else None
        return found if found and found.manifest.inputs.get("version") == self.version else None


def add_logprobs(checkpoint: CheckpointPlan, slot: str, kind: type[LogProbs], model: Model, texts: Job) -> Job:
    """Rows are keyed by their text, so what a deleted checkpoint was scored on stays true of it."""
    earlier = checkpoint.record.artifacts.get(slot) if checkpoint.record else None
    return checkpoint.add_or_keep(slot, kind(model, texts, earlier))
