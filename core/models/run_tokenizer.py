"""Which tokenizer a run was trained with. Planning calls this, so it only finds files."""

from contextlib import suppress
from functools import lru_cache

from posteval.core.checkpoints import Checkpoint
from posteval.core.errors import InputError
from posteval.core.models.files import CONFIG, TOKENIZER, path_in, read_json, tokenizer_files
from posteval.core.models.hub import path_or_hub
from posteval.core.models.settings import ModelsConfig
from posteval.core.plan import CheckpointPlan, Plan
from posteval.core.store import Source, fingerprint
from posteval.core.store.files import exists, remembered
from posteval.core.store.sources import Digests

Files = tuple[Source, ...]

ROLE = "tokenizer"
# Where verl keeps a checkpoint's tokenizer.
VERL_FOLDERS = ("huggingface", "actor/huggingface", "actor")


def tokenizer_for(plan: Plan[ModelsConfig], checkpoint: CheckpointPlan | None = None) -> Files | None:
    """The files of the tokenizer that wrote a checkpoint's rollouts, or without a checkpoint, the run's.
    tokenizer.json comes first. None where there is none. It needs no [inference] section.

    It is `inference.tokenizer` if that is set, else the checkpoint's own, else that of the first checkpoint that
    has one, else the base model's. Of a base model on the hub, only these files are downloaded.

    The files can be a job's field. They are remembered, so that job keeps its key once the checkpoint is deleted.
    A part of the training log can be given in a checkpoint's place.
    """
    models = plan.config.models
    if models and models.tokenizer:
        return chosen_tokenizer(plan.digests, models.tokenizer, plan.config.folder)
    if checkpoint is None:
        return _trainers(plan) or _base_models(plan) or None
    if ROLE not in checkpoint.sources:
        own = _saved_in(plan.digests, checkpoint.checkpoint, _inside(plan))
        files = own or _unless_deleted(checkpoint, _trainers(plan) or _base_models(plan))
        if not files:
            return None
        checkpoint.sources[ROLE] = files
    return checkpoint.sources[ROLE]


def trainers_tokenizer(plan: Plan[ModelsConfig], checkpoint: CheckpointPlan, model_files: Files) -> Files:
    """For the base model, or an adapter that was saved with no tokenizer: the one that the trainer saved, if the
    model can read its tokens. Empty where it must use the base model's own.

    transformers rewrites tokenizer.json as it loads and saves it, and a trainer may set a chat template. With the
    files that it was published with, the base model would read a text as other tokens than the checkpoints do, and
    that would pass for an effect of training.
    """
    role = "trainer's tokenizer"
    if role not in checkpoint.sources:
        if files := _trainers(plan):
            with suppress(InputError):  # half written, or the base model's own files are gone
                checkpoint.sources[role] = files if _fits(files[0], model_files) else ()
        if role not in checkpoint.sources:
            checkpoint.sources[role] = checkpoint.record.sources.get(role, ()) if checkpoint.record else ()
            checkpoint.gone.update(file for file in checkpoint.sources[role] if not exists(file.url))
    return checkpoint.sources[role]


@lru_cache(maxsize=16)  # each plan has its own `digests`, and asks once per checkpoint
def chosen_tokenizer(digests: Digests, location: str | None, folder: str | None) -> Files:
    """The one at a path or under a hub name."""
    if location is None:
        return ()
    url = path_or_hub(location, folder, weights=False).removesuffix(f"/{TOKENIZER}")
    if files := tokenizer_files(digests, url):
        return files
    raise InputError(f"tokenizer: there is no {TOKENIZER} in {url}.")


def _inside(plan: Plan[ModelsConfig]) -> str:
    return (plan.config.models and plan.config.models.model) or "."


def _saved_in(digests: Digests, checkpoint: Checkpoint, inside: str) -> Files:
    if checkpoint.is_file or checkpoint.weights_only:
        return ()
    folders = dict.fromkeys(path_in(checkpoint.url, folder) for folder in (inside, ".", *VERL_FOLDERS))
    return next(filter(None, (tokenizer_files(digests, folder) for folder in folders)), ())


def _trainers(plan: Plan[ModelsConfig]) -> Files:
    return _first_saved(plan.digests, tuple(c for c in plan.found if not c.is_base), _inside(plan))


@lru_cache(maxsize=16)
def _first_saved(digests: Digests, checkpoints: tuple[Checkpoint, ...], inside: str) -> Files:
    return next(filter(None, (_saved_in(digests, checkpoint, inside) for checkpoint in checkpoints)), ())


def _base_models(plan: Plan[ModelsConfig]) -> Files:
    settings = plan.config.checkpoints
    location = next((checkpoint.base for checkpoint in plan.found), settings.base if settings else None)
    return _if_any(plan.digests, location or None, plan.config.folder)


@lru_cache(maxsize=16)  # or a hub that is down would be waited for once per checkpoint
def _if_any(digests: Digests, location: str | None, folder: str) -> Files:
    try:
        return chosen_tokenizer(digests, location, folder)
    except InputError:
        return ()


def _unless_deleted(checkpoint: CheckpointPlan, files: Files) -> Files:
    """`files`, unless the checkpoint was evaluated with others, which have been deleted since."""
    before = checkpoint.record.sources.get(ROLE, ()) if checkpoint.record else ()
    if before == files or all(exists(file.url) for file in before):
        return files
    checkpoint.gone.update(before)
    return before


def _fits(tokenizer: Source, model_files: Files) -> bool:
    """Whether it has the model's own vocabulary, and adds no token that the model has no embedding for."""
    by_name = {file.name: file for file in model_files}
    if by_name.get(TOKENIZER) == tokenizer:
        return True
    config = read_json(by_name[CONFIG]) if CONFIG in by_name else {}
    rows = config.get("vocab_size") or config.get("text_config", {}).get("vocab_size") or 0
    vocabulary, highest = _vocabulary(tokenizer)
    if TOKENIZER not in by_name:
        return highest < rows
    own_vocabulary, own_highest = _vocabulary(by_name[TOKENIZER])
    return vocabulary == own_vocabulary and highest <= max(own_highest, rows - 1)


def _vocabulary(tokenizer: Source) -> tuple[str, int]:
    """A hash of its tokens but for the added ones, and the highest id of all."""
    digest, highest = remembered(f"vocabularies/{tokenizer.digest}", lambda: _read_vocabulary(tokenizer))
    return digest, highest


def _read_vocabulary(tokenizer: Source) -> list[str | int]:
    content = read_json(tokenizer)
    tokens = content.get("model", {}).get("vocab", {})
    ids = tokens if isinstance(tokens, dict) else {token: index for index, (token, _) in enumerate(tokens)}
    added = {token["content"]: token["id"] for token in content.get("added_tokens", ())}
    return [fingerprint(ids), max([*ids.values(), *added.values()], default=0)]
