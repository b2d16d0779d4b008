"""Run PEFT's LoRA on `transformers`' model with Liger's kernels, on the job of our flags.

It gets our data and rates, random weights of the same shape, and PEFT's faster choice of BF16
adapters. Liger's kernels need a GPU, so on a CPU this is plain PEFT.
"""

from typing import Any

import torch
from torch import Tensor

from benchmarks.loop import TakeStep, run_peer
from torchtitan_like.cluster.machine import compute_dtype
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.config.tuning import is_adapter
from torchtitan_like.formats.hugging_face.adapter import module_of, peft_parts
from torchtitan_like.formats.hugging_face.config import describe_model
from torchtitan_like.model.description import describe


def main() -> None:
    run_peer(_peer)


def _peer(config: Config, world: World) -> tuple[Any, TakeStep]:
    model, adam = _model(config, world), config.optimizer
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        trained, adam.lr, (adam.beta1, adam.beta2), adam.eps, adam.weight_decay, fused=True
    )

    def take_step(microbatches: tuple[Tensor, ...], _positions: Tensor) -> tuple[Tensor, Any]:
        losses = []
        for tokens, labels in microbatches:
            labels = labels.contiguous()  # ours are shifted already
            loss = model(tokens, labels=labels, shift_labels=labels, use_cache=False).loss
            (loss / len(microbatches)).backward()
            losses.append(loss.detach())
        norm = torch.nn.utils.clip_grad_norm_(trained, config.training.max_norm)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean(), norm

    return optimizer, take_step


def _model(config: Config, world: World) -> Any:
    import peft
    import transformers

    shape: dict[str, Any] = describe_model(config.model)
    shape["max_position_embeddings"] = config.training.seq_len
    with world.device:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**shape),
            dtype=compute_dtype(config.training, world.device),
            attn_implementation="sdpa",
        )
    if world.device.type == "cuda":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model)
    if config.activation_checkpoint.mode != "none":
        model.gradient_checkpointing_enable()
    parts, weights = peft_parts(config.model), describe(config.model, config.tuning).weights
    targets = {module_of(part) for name in filter(is_adapter, weights) for part in parts[name]}
    alpha: Any = config.lora.alpha  # PEFT annotates it as a whole number, and takes any
    lora = peft.LoraConfig(r=config.lora.rank, lora_alpha=alpha, target_modules=sorted(targets))
    return peft.get_peft_model(model, lora, autocast_adapter_dtype=False).train()


if __name__ == "__main__":
    main()
