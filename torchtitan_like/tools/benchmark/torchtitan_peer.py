"""Run torchtitan 0.2.2 on the job that our flags describe, for `benchmark`.

It gets the same shape, batch and kind of text, its own fastest settings, and writes the same
metrics.jsonl. 0.2.2 is its last release that imports on torch 2.11.
"""

import json
import os
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from torchtitan_like.config import Config, load_config
from torchtitan_like.tools.benchmark.text import DOCUMENT_TOKENS, write_documents

_DOCUMENT_CHARACTERS = 4000  # it tokenizes between steps, and should never wait long for that


def main() -> None:
    kernel = "sdpa" if sys.argv[1].startswith("-") else sys.argv.pop(1)  # or varlen, or flex
    config = load_config(sys.argv[1:])
    folder = Path(config.job.dump_folder)
    _write_tokenizer(folder)
    characters = _DOCUMENT_CHARACTERS if kernel == "sdpa" else DOCUMENT_TOKENS - 2  # two specials
    write_documents(folder / "text" / "data.json", characters)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    os.environ.update(
        RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port
    )

    sys.argv[1:] = _flags(config, folder)  # it takes a copy as it is imported
    from torchtitan import train
    from torchtitan.components.metrics import BaseLogger

    _add_flavor(config, kernel)

    def record(_logger: Any, metrics: dict[str, float], step: int) -> None:
        line = {
            "step": step,
            "loss": metrics["loss_metrics/global_avg_loss"],
            "tokens_per_second": metrics["throughput(tps)"],
            "peak_memory_gib": metrics["memory/max_reserved(GiB)"],
        }
        with (folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")

    (folder / "metrics.jsonl").unlink(missing_ok=True)
    BaseLogger.log = record  # the logger that it uses when TensorBoard is off
    train.main(train.Trainer)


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


def _flags(config: Config, folder: Path) -> list[str]:
    training = config.training
    settings = {
        "job.dump_folder": folder,
        "model.name": "qwen3" if config.model.qk_norm else "llama3",
        "model.flavor": "workload",
        "model.hf_assets_path": folder / "tokenizer",
        "training.dataset": "c4_test",
        "training.dataset_path": folder / "text",
        "training.steps": training.steps,
        "training.seq_len": training.seq_len,
        "training.local_batch_size": training.local_batch_size,
        "training.global_batch_size": training.global_batch_size,
        "optimizer.lr": config.optimizer.lr,
        "metrics.log_freq": config.metrics.log_freq,
        "activation_checkpoint.mode": config.activation_checkpoint.mode,
    }
    if config.fp8.enable:
        # Its output layer is slower in Float8, and so are its small matmuls.
        small = ",auto_filter_small_kn" if config.model.dim < 4096 else ""
        settings["model.converters"] = "quantize.linear.float8"
        settings["quantize.linear.float8.filter_fqns"] = "output" + small
    flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    return flags + (["--compile.enable"] if config.compile.enable else [])


def _write_tokenizer(folder: Path) -> None:
    """Write a tokenizer of single bytes."""
    (folder / "tokenizer").mkdir(exist_ok=True)
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.save(str(folder / "tokenizer" / "tokenizer.json"))
    specials = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(specials))


if __name__ == "__main__":
    main()
