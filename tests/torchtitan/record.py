"""Has torchtitan 0.2.2 write checkpoints.tar.xz: torchrun --nproc_per_node 2 record.py.

Each tiny model takes two steps under FSDP on CPU ranks, and its CheckpointManager saves it.
Beside each checkpoint are torchtitan's own logits at that point, and after one more step.
"""

import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpoint import CheckpointManager
from torchtitan.components.lr_scheduler import build_lr_schedulers
from torchtitan.components.optimizer import build_optimizers
from torchtitan.config import JobConfig
from torchtitan.distributed import ParallelDims
from torchtitan.models import llama3, qwen3
from torchtitan.models.moe import MoEArgs

SIZES = dict(dim=16, n_layers=1, n_heads=2, n_kv_heads=1, vocab_size=32, max_seq_len=8)
QWEN = SIZES | dict(head_dim=8, hidden_dim=24, rope_theta=1000000)
ROUTING = MoEArgs(
    num_experts=4,
    num_shared_experts=0,
    top_k=2,
    score_func="softmax",
    route_norm=True,
    score_before_experts=False,
    use_grouped_mm=False,
)
MODELS = {
    "llama3": (
        llama3.Transformer,
        llama3.TransformerModelArgs(**SIZES, multiple_of=48, rope_theta=500000),
    ),
    "qwen3": (qwen3.Qwen3Model, qwen3.Qwen3ModelArgs(**QWEN, enable_weight_tying=True)),
    "sparse": (
        qwen3.Qwen3Model,
        qwen3.Qwen3ModelArgs(**QWEN, moe_enabled=True, moe_inter_dim=8, moe_args=ROUTING),
    ),
}
TOKENS = torch.tensor([[3, 17, 5, 30, 11, 0, 24, 9]])


def record(name, folder):
    torch.manual_seed(0)
    model_class, arguments = MODELS[name]
    model = model_class(arguments)
    with torch.no_grad():  # large enough for every weight to matter
        for weight in model.parameters():
            weight.normal_(std=0.4)
        if name == "sparse":
            model.layers["0"].moe.expert_bias.normal_(std=0.2)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    job = JobConfig()
    job.optimizer.lr, job.optimizer.implementation = 0.01, "for-loop"
    job.lr_scheduler.warmup_steps, job.lr_scheduler.decay_ratio = 0, 0.0
    job.checkpoint.enable, job.checkpoint.interval, job.checkpoint.keep_latest_k = True, 2, 0
    optimizers = build_optimizers([model], job.optimizer, ParallelDims(1, 2, 1, 1, 1, 1, 1, 2))
    schedulers = build_lr_schedulers(optimizers, job.lr_scheduler, 100)
    manager = CheckpointManager(
        None, [model], optimizers, schedulers, {}, job.checkpoint, None, str(folder)
    )
    logits = []
    for step in range(1, 5):
        output = model(TOKENS)
        logits.append(output.detach().numpy().copy())
        F.cross_entropy(output[0], TOKENS[0].roll(-1)).backward()
        optimizers.step()
        optimizers.zero_grad()
        if step == 2:
            manager.save(step)
    if dist.get_rank() == 0:
        np.save(folder / "logits.npy", np.concatenate(logits[2:]))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    histc = torch.histc  # which takes no integers on a CPU
    torch.histc = lambda values, **options: histc(values.float(), **options).long()
    dist.broadcast_object_list(shared := [tempfile.mkdtemp()])
    for name in MODELS:
        record(name, Path(shared[0], name))
    if dist.get_rank() == 0:
        with tarfile.open(Path(__file__).with_name("checkpoints.tar.xz"), "w:xz") as archive:
            for name in MODELS:
                archive.add(Path(shared[0], name), name)
    dist.destroy_process_group()
