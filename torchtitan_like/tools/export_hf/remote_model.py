"""The trainer's own model as a model of `transformers`, which loads it with `trust_remote_code`.

It keeps no cache, so `generate` runs the whole text again for each new token.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from torchtitan_like.config.schema import make_shape
from torchtitan_like.model import Llama


class TorchtitanLikeConfig(PretrainedConfig):
    """`shape` has the trainer's keys of [model]."""

    model_type = "torchtitan_like"

    def __init__(self, shape: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self.shape = shape or {}
        super().__init__(**kwargs)


class TorchtitanLikeForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = TorchtitanLikeConfig
    base_model_prefix = "model"

    def __init__(self, config: TorchtitanLikeConfig) -> None:
        super().__init__(config)
        keys = {name: _with_tuples(value) for name, value in config.shape.items()}
        self.model = Llama(make_shape(keys))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Every weight comes from the files."""

    def get_input_embeddings(self) -> nn.Module:
        return self.model.tok_embeddings

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **_: Any,
    ) -> CausalLMOutput:
        is_text = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
        if is_text.shape != input_ids.shape:
            raise ValueError("attention_mask must have the shape of input_ids.")
        places = is_text.cumsum(dim=1) - 1
        if position_ids is not None and ((position_ids != places) & is_text.bool()).any():
            raise ValueError("position_ids must count each row's tokens from 0. Pad, do not pack.")
        # Padding moves behind each row's text, where a causal model does not see it.
        order = is_text.argsort(dim=1, descending=True, stable=True)
        positions = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(order)
        logits = self.model(input_ids.gather(1, order), positions)
        logits = logits.take_along_dim(order.argsort(dim=1)[..., None], dim=1)
        if labels is None:
            return CausalLMOutput(logits=logits)
        targets = labels[:, 1:].flatten()
        total = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets, reduction="sum")
        count = (targets != -100).sum() if num_items_in_batch is None else num_items_in_batch
        return CausalLMOutput(loss=total / count, logits=logits)  # type: ignore[arg-type]

    def prepare_inputs_for_generation(  # type: ignore[override]
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": attention_mask}

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
