"""All that `init` works out about a run: what is where, the rewards, and which steps can run."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from posteval.core.checkpoints import Checkpoint
from posteval.core.errors import InputError
from posteval.core.models.adapters import named_base
from posteval.core.models.files import ADAPTER_CONFIG
from posteval.core.models.hub import can_be_fetched, on_hand
from posteval.core.results.words import count
from posteval.core.rewards.dataset import Dataset, read_dataset
from posteval.core.starter.generating import Generating, propose_generation
from posteval.core.starter.guesses import guess
from posteval.core.starter.logged import State
from posteval.core.starter.logs import Log
from posteval.core.starter.remarks import Remarks
from posteval.core.starter.rewards import Rewards, propose_rewards
from posteval.core.starter.survey import Survey, survey
from posteval.core.store.sources import Digests


@dataclass
class Proposal:
    found: Survey
    rewards: Rewards
    remarks: Remarks
    data: Path | None
    base: Path | str | None
    """A folder or a hub name, if the user gave one."""
    generating: Generating | None

    @property
    def asks_for_something(self) -> bool:
        return bool(self.found.logs or self.found.states or self.found.pairs or self.generating or self.has_drift)

    @property
    def has_drift(self) -> bool:
        """An ONNX model may take any arrays, which only its user can supply."""
        is_text = self.found.model is not None and not self.is_onnx
        can_be_read = not self.found.convert or has_verl()
        return is_text and can_be_read and (len(self.found.checkpoints) > 1 or bool(self.base or self.adapter))

    @property
    def is_onnx(self) -> bool:
        return self._model.name.endswith(".onnx")

    @property
    def adapter(self) -> Path | None:
        """The settings of the latest checkpoint's adapter, if it has one."""
        return self._model / ADAPTER_CONFIG if self.found.model and (self._model / ADAPTER_CONFIG).is_file() else None

    @property
    def _model(self) -> Path:
        return self.found.checkpoints[-1] / (self.found.model or ".")


def propose(
    folder: Path,
    fields: Mapping[str, str] | None = None,
    *,
    rewards: Path | None = None,
    data: Path | None = None,
    prompts: Path | None = None,
    base: Path | str | None = None,
) -> Proposal:
    """Raises InputError where there is nothing to evaluate, or a file that was named can't be used."""
    given = tuple(path for path in (data, prompts, base) if isinstance(path, Path))
    found = survey(folder, fields or {}, ignore=given)
    remarks = Remarks()
    if data and guess(Digests({}).file(str(data)), {}).has_pairs:
        found.pairs, data = data, None
    state = _latest_state(found, remarks)
    _tell_what_is_where(found, remarks)
    dataset = _dataset(data, found, remarks, is_for_prompts=prompts is not None) if data else None
    generating = propose_generation(prompts, found, state, dataset, remarks) if prompts else None
    scored_by = propose_rewards(found, state, rewards, dataset, generating.prompts if generating else None, remarks)
    proposal = Proposal(found, scored_by, remarks, data if found.logs else None, base, generating)
    _tell_the_baseline(proposal)
    _tell_what_is_off(proposal)
    return proposal


def has_verl() -> bool:
    return find_spec("verl") is not None


def _latest_state(found: Survey, remarks: Remarks) -> State | None:
    """The trainer may be writing the last one just now. If none can be read, the run goes without."""
    problem = None
    for file in found.states[:-3:-1]:
        try:
            return State.read(file)
        except InputError as error:
            problem = error
    if problem and not (found.checkpoints or found.training or found.pairs):
        raise problem
    if problem:
        remarks.unknown.append(f"The trainer's state is left out: {problem}")
    found.states = []
    return None


def _tell_what_is_where(found: Survey, remarks: Remarks) -> None:
    checkpoints = count(len(found.checkpoints), "checkpoint")
    if found.model:
        remarks.found.append(f"{checkpoints} with weights.")
    if found.convert:
        remarks.guessed.append("The weights are verl's shards, so `checkpoints.convert` runs verl's merger on them.")
    if found.convert and not has_verl():
        remarks.unknown.append(
            "verl is not installed here, and its merger is needed to read the weights. Install it, or in "
            "`checkpoints.convert` name a Python that has it."
        )
    if found.shards:
        where = f"in {count(len(found.shards.files), 'file')}" if found.by_step else f"of {checkpoints}"
        remarks.found.append(f"Evaluation rollouts {where}: {found.shards.guess.format.title}.")
        if found.shards.is_named_for_training:
            remarks.unknown.append(
                f"{found.shards.files[0]} seems to be from training, but it shows no series of steps, so it is taken "
                "for an evaluation. If a field holds the step, add --field step=FIELD."
            )
    if found.unjoined:
        remarks.unknown.append(
            f"Left out: {count(len(found.unjoined), 'file')} of rollouts, such as {found.unjoined[0]}. Without a "
            "step in the name, they can't be matched to the weights. Add the step, with 0 for the model before "
            "training. If a field holds the step, add --field step=FIELD."
        )
    if log := found.training:
        remarks.found.append(f"A training log in {count(len(log.files), 'file')}: {log.guess.format.title}.")
        because = log.training_because or "the other folder is named for evaluation"
        remarks.guessed.append(f"{log.files[0]} is from training, since {because}.")
        if log.repeats_its_prompts and log.training_because == "one file holds many steps":
            remarks.unknown.append(
                f"{log.files[0].name} has the same prompts at each step. If they are for evaluation, write a file for "
                "each step: the steps are then compared prompt by prompt."
            )
    if found.states:
        remarks.found.append(f"The trainer's own curves, in {found.states[-1]}.")
    if found.pairs:
        remarks.found.append(f"Preference pairs, in {found.pairs}.")
    for log in (log for log in found.logs if log.guess.fields):
        mapped = ", ".join(f"`{path}` is the {name.replace('_', ' ')}" for name, path in log.guess.fields.items())
        remarks.guessed.append(f"In {log.files[0].name}, {mapped}.")
    for log in found.logs:
        if log.problem:
            remarks.unknown.append(f"A file can't be read as it is now. {log.problem}")
        if lacking := [column for column in log.guess.logged if not log.is_everywhere(column)]:
            remarks.unknown.append(
                f"Only some files have {', '.join(lacking)}, so that score is not used. Are they all of one run?"
            )
    left_out = found.others + ([] if found.training else found.datasets)
    remarks.unknown += [f"Left out: files like {other}, which could be evaluated too." for other in left_out[:5]]


def _dataset(file: Path, found: Survey, remarks: Remarks, *, is_for_prompts: bool) -> Dataset | None:
    dataset = read_dataset([Digests({}).file(str(file))])
    if not found.logs:
        if not is_for_prompts:  # else it still shows whether those were trained on
            remarks.off.append(f"{file.name} is not used: there are no rollouts to match it with.")
    elif dataset.truth_field:
        remarks.guessed.append(f"In {file.name}, `{dataset.truth_field}` is the ground truth.")
    else:
        remarks.unknown.append(f"{file.name} has no usual field for a ground truth. Name it in `data.ground_truth`.")
    for log in found.logs[:1]:
        _tell_matches(dataset, file, log, remarks)
    return dataset


def _tell_matches(dataset: Dataset, file: Path, log: Log, remarks: Remarks) -> None:
    prompts = list({row["sample_id"]: row["prompt"] for row in log.rows}.values())
    matched = sum(not isinstance(row, str) for row in dataset.match(prompts))
    if 2 * matched > len(prompts):
        remarks.found.append(f"{file.name} has a row for {matched:,} of {len(prompts):,} sampled prompts.")
    else:
        how_many = f"only {matched:,}" if matched else "none"
        remarks.unknown.append(
            f"{file} matches {how_many} of {len(prompts):,} sampled prompts. Give the dataset that was trained on, or "
            "name its prompt's field in `data.prompt`."
        )


def _tell_the_baseline(proposal: Proposal) -> None:
    found, remarks = proposal.found, proposal.remarks
    if proposal.base and not found.model:
        remarks.off.append(f"The base model {proposal.base} is not used: no weights were found to compare it with.")
        proposal.base = None
    elif proposal.base and _is_missing(str(proposal.base)):
        raise InputError(f"--base: {proposal.base} is neither a folder nor a hub name, such as Qwen/Qwen2.5-0.5B.")
    elif proposal.base:
        remarks.found.append(f"The baseline is the base model, {proposal.base}.")
    elif proposal.adapter and (named := named_base(Digests({}).file(str(proposal.adapter)), None)):
        if _is_missing(named):
            remarks.unknown.append(
                f"{proposal.adapter} names the base model {named}, which is not there. Drift, retention and "
                "preferences fail without it: say where it is with --base."
            )
        else:
            remarks.guessed.append(f"The baseline is the model that the adapters name, {named}. --base names another.")
    elif found.model and Checkpoint.at(str(found.checkpoints[0])).step:
        remarks.unknown.append(
            f"The first model, {found.checkpoints[0].name}, is already trained. "
            "Name the model before training with --base."
        )


def _is_missing(model: str) -> bool:
    return not (on_hand(model, None) or can_be_fetched(model, None))


def _tell_what_is_off(proposal: Proposal) -> None:
    found, off = proposal.found, proposal.remarks.off
    if not (found.shards or proposal.generating) and (found.model or found.training or found.states):
        needed = "Paired comparisons need evaluation rollouts: the same prompts at each checkpoint."
        off.append(f"{needed} Add --prompts FILE to generate them." if found.model and not proposal.is_onnx else needed)
    if not found.training and (found.states or found.model):
        off.append("Seeing what the reward teaches needs the training log. In TRL, set `log_completions=True`.")
    if (found.logs or proposal.generating) and not proposal.rewards.are_the_trainers:
        off.append("The audit needs the rewards that were trained on: add --rewards FILE.py.")
    if found.unmerged:
        off.append(
            f"The weights of {count(len(found.unmerged), 'checkpoint')}, such as {found.unmerged[0]}, are in "
            "PyTorch's own files, which posteval doesn't read. For drift and retention, save each as a Hugging Face "
            "model within its folder and run init again, or name a command that does so in `checkpoints.convert`."
        )
    elif not found.model:
        off.append("Drift, retention and preference accuracy need weights, as .safetensors or .onnx.")
    if not found.model:
        return
    if found.convert and not has_verl():
        off.append('Drift needs verl\'s merger. Then set `inference.inputs = "prompts"`.')
    elif not proposal.has_drift:
        inputs, second = "a file of inputs for ONNX models: set `inference.inputs`", "a second model: add --base"
        off.append(f"Drift needs {inputs if proposal.is_onnx else second}.")
    off.append("Retention (a test of forgetting) needs a corpus of text: set `retention.corpus`.")
    if not found.pairs:
        off.append("Preferences need a file of pairs: set `preference.pairs`.")
