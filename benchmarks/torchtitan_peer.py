"""Run torchtitan 0.2.2 on the job that our flags describe, for `benchmark`.

It gets the same shape, our batches and its own fastest settings, and writes the same metrics.jsonl.
A job that validates gives it our held-out batches after its last step. 0.2.2 is its last release
that imports on torch 2.11.
"""

import json
import os
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.time_to_loss import OUR_WEIGHTS
from torchtitan_like.cluster.start import start_process_group
from torchtitan_like.config import Config, load_config
from torchtitan_like.data import IGNORE, Corpus, HeldOut
from torchtitan_like.launcher import launched_world_size
from torchtitan_like.optim.initialize import initialize
from torchtitan_like.runtime.datasets import open_own_data

_METRICS = {
    "loss": "loss_metrics/global_avg_loss",
    "tokens_per_second": "throughput(tps)",
    "peak_memory_gib": "memory/max_reserved(GiB)",
}
_SAME_KEYS = (
    *("training.steps", "training.seq_len", "training.local_batch_size"),
    *("training.global_batch_size", "optimizer.lr", "metrics.log_freq", "debug.seed"),
    *("optimizer.beta1", "optimizer.beta2", "optimizer.eps", "optimizer.weight_decay"),
    "training.max_norm",
    *("lr_scheduler.warmup_steps", "lr_scheduler.decay_ratio", "lr_scheduler.decay_type"),
    *("lr_scheduler.min_lr_factor", "activation_checkpoint.mode"),
    *("parallelism.context_parallel_degree", "parallelism.tensor_parallel_degree"),
    "activation_checkpoint.selective_ac_option",
)


def main() -> None:
    word = "" if sys.argv[1].startswith("-") else sys.argv.pop(1)
    kernel = word if word in ("varlen", "flex") else "sdpa"
    config = load_config(sys.argv[1:])
    folder = Path(config.job.dump_folder)
    _write_unused_data(folder)
    os.environ["LOCAL_RANK"] = "0"
    start_process_group(launched_world_size(), config.comm)  # it takes a group that it finds

    sys.argv[1:] = _flags(config, folder)  # it takes a copy as it is imported
    from torchtitan import train
    from torchtitan.components.metrics import BaseLogger

    if config.model.architecture == "llama":
        _add_flavor(config, kernel)
    else:
        _add_family_flavor(config.model)

    lines: list[dict[str, float]] = []

    def record(_logger: Any, metrics: dict[str, float], step: int) -> None:
        lines.append({"step": step} | {ours: metrics[theirs] for ours, theirs in _METRICS.items()})

    class OnOurBatches(train.Trainer):
        def train(self) -> None:
            corpus, validations = open_own_data(config)
            if word == OUR_WEIGHTS:
                take_our_weights(self.model_parts[0], config)
            _train(self, super().train, corpus, config)
            if validations:
                lines[-1]["val_loss"] = _validate(self, validations, config)

    BaseLogger.log = record  # the logger that it uses when TensorBoard is off
    train.main(OnOurBatches)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@torch.no_grad()
def take_our_weights(model: torch.nn.Module, config: Config) -> None:
    """Give its whole Llama our initial weights, so that both compute the same function."""
    for path, parameter in model.named_parameters():
        name, values = path.replace("_orig_mod.", ""), torch.empty(parameter.shape)
        initialize(config, name, tuple(map(range, values.shape)), values)
        if name.endswith(("wq.weight", "wk.weight")):  # its RoPE pairs neighbours, and ours halves
            values = values.unflatten(0, (-1, 2, config.model.head_dim // 2)).transpose(1, 2)
        parameter.copy_(values.reshape(parameter.shape))


def _train(trainer: Any, train: Callable[[], None], corpus: Corpus, config: Config) -> None:
    if config.training.document_mask:  # it finds the documents' ends by this id
        trainer.tokenizer.eos_id = corpus.training[0].eos_id
    # It logs only multiples of its frequency, and the last steps have to be on the clock too.
    is_due = trainer.metrics_processor.should_log
    trainer.metrics_processor.should_log = lambda step: (
        is_due(step) or step == config.training.steps
    )
    with closing(corpus.batches(0, 0, config.data_parallel_degree)) as batches:
        size = config.training.local_batch_size
        trainer.dataloader = (
            ({"input": tokens}, labels)
            for batch in batches
            for tokens, labels in zip(
                batch.tokens.split(size), batch.labels.split(size), strict=True
            )
        )
        train()


def _validate(trainer: Any, validations: dict[str, HeldOut], config: Config) -> float:
    size = config.training.local_batch_size
    (model,), total, count = trainer.model_parts, 0.0, 0
    with torch.no_grad(), trainer.maybe_enable_amp, torch.compiler.set_stance("force_eager"):
        for batch in (each for data in validations.values() for each in data.batches(size, 0, 1)):
            tokens, labels = batch.tokens.to(trainer.device), batch.labels.to(trainer.device)
            total += trainer.loss_fn(model(tokens), labels).item()  # a sum
            count += int((labels != IGNORE).sum())
    return total / count


def _add_flavor(config: Config, kernel: str) -> None:
    from torchtitan.models.llama3 import TransformerModelArgs, llama3_args
    from torchtitan.models.qwen3 import Qwen3ModelArgs, qwen3_args

    shape = config.model
    names = ("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "rope_theta")
    both = {name: getattr(shape, name) for name in names}
    both |= {
        "attn_type": kernel,
        "attn_mask_type": "causal" if kernel == "sdpa" else "block_causal",
    }
    # It rounds its width up to `multiple_of`, so a tiny multiplier makes that the width.
    llama3_args["workload"] = TransformerModelArgs(
        **both, multiple_of=shape.ffn_dim, ffn_dim_multiplier=0.1
    )
    qwen3_args["workload"] = Qwen3ModelArgs(
        **both,
        head_dim=shape.head_dim,
        hidden_dim=shape.ffn_dim,
        enable_weight_tying=shape.tie_embeddings,
        moe_enabled=shape.n_experts > 0,
        moe_inter_dim=shape.expert_dim,
        moe_args=replace(
            qwen3_args["30B-A3B"].moe_args,
            num_experts=shape.n_experts or 1,  # it divides by this
            top_k=shape.experts_per_token,
        ),
    )


def _add_family_flavor(shape: Any) -> None:
    from torchtitan.models.deepseek_v3 import DeepSeekV3ModelArgs, deepseekv3_args
    from torchtitan.models.gpt_oss import GptOssModelArgs, gptoss_configs
    from torchtitan.models.moe import MoEArgs

    names = ("dim", "n_layers", "n_heads", "vocab_size", "rope_theta")
    both = {name: getattr(shape, name) for name in names} | {"moe_inter_dim": shape.expert_dim}
    experts = MoEArgs(
        num_experts=shape.n_experts,
        num_shared_experts=shape.n_shared_experts,
        top_k=shape.experts_per_token,
        score_func=shape.router_scores,
        route_norm=shape.router_renormalize,
        score_before_experts=False,
    )
    if shape.architecture == "gpt_oss":
        gptoss_configs["workload"] = GptOssModelArgs(
            **both,
            n_kv_heads=shape.n_kv_heads,
            head_dim=shape.head_dim,
            sliding_window_size=shape.sliding_window,
            moe_args=replace(experts, gate_bias=True),
        )
        return
    own = shape.deepseek_v3
    if own.groups_per_token < own.expert_groups:
        experts.num_expert_groups = own.expert_groups
        experts.num_limited_groups = own.groups_per_token
    deepseekv3_args["workload"] = DeepSeekV3ModelArgs(
        **both,
        inter_dim=shape.ffn_dim,
        n_dense_layers=len(shape.dense_layers),
        q_lora_rank=own.q_rank,
        kv_lora_rank=own.kv_rank,
        qk_nope_head_dim=shape.head_dim - own.rope_dim,
        qk_rope_head_dim=own.rope_dim,
        v_head_dim=own.value_dim,
        moe_args=replace(experts, route_scale=own.routed_scale),
    )


def _flags(config: Config, folder: Path) -> list[str]:
    settings = {name: attrgetter(name)(config) for name in _SAME_KEYS}
    family, llama_like = config.model.architecture, "qwen3" if config.model.qk_norm else "llama3"
    settings = {name: value for name, value in settings.items() if value is not None} | {
        "job.dump_folder": folder,
        "model.name": llama_like if family == "llama" else family,
        "model.flavor": "workload",
        "model.hf_assets_path": folder / "tokenizer",
        "training.dataset": "c4_test",
        "training.dataset_path": folder / "text",
    }
    if config.parallelism.tensor_parallel_degree > 1 and config.parallelism.fsdp_shards == 1:
        settings["training.dtype"] = "bfloat16"  # without FSDP it would compute in fp32
    if config.fp8.enable:
        # Its output layer is slower in Float8, and so are its small matmuls.
        small = ",auto_filter_small_kn" if config.model.dim < 4096 else ""
        settings["model.converters"] = "quantize.linear.float8"
        settings["quantize.linear.float8.filter_fqns"] = "output" + small
    flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    switches = ("compile.enable", "parallelism.enable_async_tensor_parallel")
    return flags + [f"--{name}" for name in switches if attrgetter(name)(config)]


def _write_unused_data(folder: Path) -> None:
    """Write the tokenizer and the text that it opens at its start. Our batches replace both."""
    (folder / "text").mkdir(parents=True, exist_ok=True)
    (folder / "text" / "data.json").write_text(json.dumps({"text": "unused"}) + "\n")
    (folder / "tokenizer").mkdir(exist_ok=True)
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.save(str(folder / "tokenizer" / "tokenizer.json"))
    specials = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(specials))


if __name__ == "__main__":
    main()
