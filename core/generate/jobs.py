"""Generate: one job makes a checkpoint's completions, and a quick one joins them to the prompts file's rows.

The first is keyed by the prompts' text alone, so correcting a ground truth generates nothing again.
"""

from dataclasses import dataclass, field, replace
from functools import lru_cache

from posteval.core.errors import InputError
from posteval.core.generate.settings import Generate, GenerateConfig, Generation, PromptFields
from posteval.core.models.files import CONFIG, GENERATION_CONFIG, generation_configs
from posteval.core.models.model import Model, checkpoint_model
from posteval.core.models.settings import Models, Running
from posteval.core.plan import CheckpointPlan, Plan
from posteval.core.store import Draft, Job, Source, Store, fingerprint
from posteval.core.store.files import remembered
from posteval.core.store.sources import Digests

# Sampled again under the same key, the completions could differ from those that the stored scores are of.
SAMPLE_AGAIN = "Or change generate.seed to sample every checkpoint again."


@dataclass(frozen=True)
class PromptSet:
    digest: str
    """Of the distinct prompts, in any order."""
    count: int = field(compare=False)
    file: Source = field(compare=False)


@dataclass(frozen=True)
class Place:
    """Which checkpoint it is: for messages, and to find it among a server's models."""

    name: str
    step: int | None
    folder: str
    """The configuration's."""


@dataclass(frozen=True, eq=False)
class Completions(Job):
    kind = "completions"
    step = "generate"
    gpu = True
    irreplaceable = SAMPLE_AGAIN

    model: Model
    generation_configs: tuple[Source, ...]
    """Only their stop tokens are read."""
    prompts: PromptSet
    generation: Generation
    engine: str
    settings: Generate = field(compare=False)
    place: Place = field(compare=False)

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.generate.completions import write_completions

        write_completions(store, self, None, out)


@dataclass(frozen=True, eq=False)
class FailedRequestsAgain(Job):
    kind = "completions"
    step = "generate"
    gpu = True
    irreplaceable = SAMPLE_AGAIN

    first: Completions
    latest: Job

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.generate.completions import write_completions

        write_completions(store, self.first, store.open(self.latest), out)


@dataclass(frozen=True, eq=False)
class GeneratedRollouts(Job):
    kind = "rollouts"
    step = "generate"
    shows = {"rollouts": "rollouts.parquet"}

    completions: Job
    prompts: Source
    fields: PromptFields

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.generate.table import write_generated

        write_generated(store.open(self.completions), self.prompts, self.fields, out)


def plan_generation(plan: Plan[GenerateConfig], planned: CheckpointPlan) -> None:
    """A checkpoint whose own rollouts are there, or are faulty, is left alone."""
    settings, checkpoint = plan.config.generate, planned.checkpoint
    if not settings or "rollouts" in planned.jobs or planned.problems or checkpoint.rollouts_only:
        return
    plan.facts |= {"has_evaluation_rollouts": True, "generates": True}
    prompts = _prompts_or_error(plan.digests, settings.prompts, settings.fields)
    if isinstance(prompts, InputError):
        raise prompts.with_traceback(None)
    model = _model(plan, planned, settings)
    is_gone = not planned.gone.isdisjoint((model.graph, *model.weights, *model.text_files))
    place = Place(planned.name, checkpoint.step, plan.config.folder)
    configs = _generation_configs(planned, model, is_gone)
    first = Completions(model, configs, prompts, settings.generation, settings.engine, settings, place)
    completions = plan.latest_attempt(first, lambda latest: FailedRequestsAgain(first, latest))
    if is_gone:
        plan.retries.pop(completions.id, None)
    planned.add_or_keep("completions", completions)
    planned.add_or_keep("rollouts", GeneratedRollouts(completions, prompts.file, settings.fields))


def most_tokens(store: Store, job: Job) -> int:
    """How many tokens a job may generate, if every rollout runs to `max_tokens`."""
    if isinstance(job, FailedRequestsAgain):
        return store.open(job.latest).facts["to_retry"] * job.first.generation.max_tokens
    if isinstance(job, Completions):
        return job.prompts.count * job.generation.sampled_rollouts * job.generation.max_tokens
    return 0


def _model(plan: Plan[GenerateConfig], planned: CheckpointPlan, settings: Generate) -> Model:
    """[inference] says where a checkpoint's weights and tokenizer are, for every step."""
    shared = plan.config.models or Models()
    running = Running(
        tokenizer=shared.tokenizer if shared.model or not shared.fixed_model else None,
        context=settings.context,
        device=settings.device or shared.device,
    )
    model = checkpoint_model(plan, planned, shared.model or ".", running)
    if model.graph.name != CONFIG and not model.conversion:
        raise InputError(f"{model.graph.url} is an ONNX model. [generate] needs Hugging Face weights.")
    return replace(model, export=None)


def _generation_configs(planned: CheckpointPlan, model: Model, is_gone: bool) -> tuple[Source, ...]:
    """The model's, and an adapter's own where it has one. They are remembered, as the weights are."""
    if is_gone:
        found = planned.record.sources.get(GENERATION_CONFIG, ()) if planned.record else ()
    else:
        found = generation_configs(planned.digests, (model.graph.url.rpartition("/")[0], model.url))
    planned.sources[GENERATION_CONFIG] = found
    return found


@lru_cache(maxsize=4)  # each plan has its own `digests`, and asks once per checkpoint
def _prompts_or_error(digests: Digests, url: str, fields: PromptFields) -> PromptSet | InputError:
    try:
        return _prompt_set(digests.file(url), fields)
    except InputError as error:
        return InputError(f"generate.prompts: {error}")


def _prompt_set(file: Source, fields: PromptFields) -> PromptSet:
    def read() -> list[str | int]:
        from posteval.core.generate.prompts import read_prompts

        keys = sorted(read_prompts(file, fields).by_key)
        return [fingerprint(keys), len(keys)]

    digest, count = remembered(f"prompts/{fingerprint([file, fields, Completions.version])}", read)
    return PromptSet(digest, count, file)
