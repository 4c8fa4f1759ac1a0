"""Load eval shards."""

from dataclasses import dataclass, field

from posteval.core.config.inputs import Shards
from posteval.core.errors import IncompleteError
from posteval.core.plan.model import CheckpointPlan, Plan
from posteval.core.store import Draft, Job, Source, Store

# A shard gets a task of its own only on a cluster, and where reading it outweighs storing it twice.
FAN_OUT_FROM_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class ReadShard(Job):
    kind = "shard"
    step = "load"

    shard: Source
    settings: Shards
    join: Source | None

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.rollouts.load import save_shard

        save_shard(self.shard, self.settings, self.join, out)


@dataclass(frozen=True, eq=False)
class LoadRollouts(Job):
    kind = "rollouts"
    step = "load"
    shows = {"rollouts": "rollouts.parquet", "rejects": "rejects.parquet"}

    shards: tuple[Source, ...]
    settings: Shards
    join: Source | None
    read: tuple[ReadShard, ...] = field(default=(), compare=False)

    def build(self, store: Store, out: Draft) -> None:
        from posteval.core.rollouts.load import load_rollouts

        load_rollouts(self.shards, self.settings, self.join, out, [store.open(shard) for shard in self.read])


def plan_rollouts(plan: Plan, checkpoint: CheckpointPlan) -> None:
    config = plan.config
    inference_reads_them = getattr(config.inference, "inputs", None) == "completions"
    is_weights = checkpoint.checkpoint.url.endswith((".onnx", ".safetensors"))
    if config.shards is None and (is_weights or not (config.rewards or config.covariance or inference_reads_them)):
        return
    settings = config.shards or Shards()
    shards = checkpoint.files("shards", settings.files)
    if settings.ranks and len(shards) < settings.ranks:
        raise IncompleteError(
            f"{checkpoint.checkpoint.url} has {len(shards)} of its {settings.ranks} shards. "
            "Write the rest, or change `shards.ranks`."
        )
    join = plan.digests.file(settings.join.file) if settings.join else None
    reading = settings.for_reading()
    fan_out = getattr(config.execution, "dask", None) and len(shards) > 1
    fan_out = fan_out and max(shard.size for shard in shards) >= FAN_OUT_FROM_BYTES
    read = tuple(ReadShard(shard, reading, join) for shard in shards) if fan_out else ()
    checkpoint.add_or_keep("rollouts", LoadRollouts(shards, reading, join, read))
