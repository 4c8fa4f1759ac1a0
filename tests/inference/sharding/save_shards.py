"""Shard a model over two ranks with FSDP, and save it as verl does and as accelerate does.

Arguments: the model's folder, and the folder to write in.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaForCausalLM


def save(rank, source, out):
    dist.init_process_group("gloo", init_method=f"file://{out}/rendezvous", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("fsdp",))
    model = LlamaForCausalLM.from_pretrained(source)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)

    actor = out / "verl/global_step_5/actor"
    actor.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), actor / f"model_world_size_2_rank_{rank}.pt")
    if rank == 0:
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(actor / "huggingface")
    dcp.save({"model": model.state_dict()}, checkpoint_id=out / "trl/checkpoint-5/pytorch_model_fsdp_0")
    dist.destroy_process_group()


# Forked, so that the ranks don't each import torch and transformers.
torch.multiprocessing.start_processes(save, tuple(map(Path, sys.argv[1:])), nprocs=2, start_method="fork")
