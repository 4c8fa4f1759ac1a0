"""Generated completions and the prompts file's rows, as an ordinary rollouts table."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from posteval.core.generate.completions import COMPLETIONS
from posteval.core.generate.prompts import read_prompts
from posteval.core.generate.settings import PromptFields
from posteval.core.rollouts.table import COLUMNS, ROLLOUTS, as_table, column_for, with_known_types
from posteval.core.store import Artifact, Draft, Source

ROWS_PER_GROUP = 16_384


def write_generated(completions: Artifact, file: Source, named: PromptFields, out: Draft) -> None:
    prompts, made = read_prompts(file, named), completions.table(COMPLETIONS)
    rollouts = completions.facts["settings"]["rollouts"]
    starts = {key: place * rollouts for place, key in enumerate(made["prompt_key"].to_pylist()[::rollouts])}
    made = made.take([starts[prompt.key] + rollout for prompt in prompts.rows for rollout in range(rollouts)])

    by_prompt: dict[str, list[Any]] = {
        "sample_id": [prompt.sample_id for prompt in prompts.rows],
        "shard": [file.name] * len(prompts.rows),
        "line": [prompt.line for prompt in prompts.rows],
        "prompt": [prompt.text for prompt in prompts.rows],
        "ground_truth": [prompt.ground_truth for prompt in prompts.rows],
    }
    for name in dict.fromkeys(name for prompt in prompts.rows for name in prompt.record):
        # The ground truth is found by its own name through `fields`. A reference completion must not pass for ours.
        if name not in ("completion", prompts.fields.get("ground_truth")) and prompts.fields.get(name) != name:
            column = column_for(name)
            by_prompt[column] = [prompt.record.get(name) for prompt in prompts.rows]
    table = as_table(by_prompt, len(prompts.rows))
    table = table.cast(with_known_types(table.schema)).take([row // rollouts for row in range(len(made))])
    own = {name: made[name] for name in ("rollout", "finish_reason", "error")}
    own |= {"completion": made["text"], "completion_tokens": made["tokens"], "position": pa.array(range(len(made)))}
    for name, values in own.items():
        field = COLUMNS.field(name)
        table = table.set_column(table.column_names.index(name), field, values.cast(field.type))
    if "prompt_tokens" not in table.column_names:
        table = table.append_column("prompt_tokens", made["prompt_tokens"])
    pq.write_table(table, out.path(ROLLOUTS), row_group_size=ROWS_PER_GROUP)

    out.facts.update(
        format="generated",
        generated={name: completions.facts[name] for name in ("prompts", "engine", "settings")},
        fields=prompts.fields,
        shards={file.name: len(table)},
        rows=len(table),
        prompts=len(prompts.rows),
        steps=[],
        rejected=0,
    )
    if prompts.repeats:
        out.notes.append(f"{file.name} repeats {prompts.repeats:,} of its rows. The repeats were left out.")
