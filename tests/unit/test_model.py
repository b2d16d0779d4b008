"""The model and its chunked loss, against `transformers`."""

import pytest
import torch
import transformers

from tests.support import BASE_JOB, flags, keys
from torchtitan_like.config import load_config
from torchtitan_like.data import IGNORE, Batch
from torchtitan_like.estimate import flops_per_token, parameter_count, peak_flops
from train import build

THEIR_NAMES = {
    "tok_embeddings": "model.embed_tokens",
    "layers.": "model.layers.",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
}


def their_name(name):
    whole = {"norm.weight": "model.norm.weight", "output.weight": "lm_head.weight"}
    for ours, theirs in THEIR_NAMES.items():
        name = name.replace(ours, theirs)
    return whole.get(name, name)


def built(**settings):
    return build(load_config(flags(BASE_JOB | keys(**settings))))


@pytest.mark.parametrize("head_dim", [16, 24])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_logits_loss_and_gradients_equal_transformers(scaled, tied, head_dim):
    trainer = built(
        model__tie_embeddings=tied,
        model__head_dim=head_dim,
        model__rope_theta=100,
        model__rope_scaling_factor=8 if scaled else 1,
        model__rope_original_seq_len=32,  # so that some frequencies are kept, blended and slowed
        batch=4,
    )
    rope = {"rope_type": "default", "rope_theta": 100.0}
    if scaled:
        rope |= {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=256,
            hidden_size=64,
            intermediate_size=96,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=head_dim,
            rms_norm_eps=1e-5,
            tie_word_embeddings=tied,
            rope_parameters=rope,
            attn_implementation="eager",
        )
    )
    assert {their_name(w.name) for w in trainer.weights} == dict(theirs.named_parameters()).keys()
    torch.manual_seed(0)
    for weight in trainer.weights:  # large enough for attention to be sharp, and norms not all 1
        weight.master.add_(torch.randn_like(weight.master) * 0.15)
        theirs.get_parameter(their_name(weight.name)).data.copy_(weight.master)

    text = torch.randint(256, (8, 33))
    tokens, labels = text[:, :-1], text[:, 1:].clone()
    labels[0, 5:] = IGNORE
    their_logits = theirs(tokens).logits
    their_loss = torch.nn.functional.cross_entropy(their_logits.flatten(0, 1), labels.flatten())
    their_loss.backward()

    close = {"atol": 1e-4, "rtol": 0}
    positions = torch.arange(32).expand(8, 32)
    torch.testing.assert_close(trainer.parts[0](tokens, positions), their_logits, **close)
    torch.testing.assert_close(
        trainer.step.forward_backward(Batch(tokens, labels)), their_loss, **close
    )
    assert trainer.step.evaluate([Batch(tokens, labels)]) == pytest.approx(
        their_loss.item(), abs=1e-4
    )
    for weight in trainer.weights:
        expected = theirs.get_parameter(their_name(weight.name)).grad
        assert (weight.grad - expected).norm() <= 1e-4 * expected.norm(), weight.name


def test_the_loss_never_holds_more_than_a_chunk_of_logits():
    trainer, largest = built(model__vocab_size=4096, model__dim=16), []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            largest.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    text = torch.randint(4096, (8, 32))
    with Watch():
        trainer.step.forward_backward(Batch(text, text))
        trainer.step.evaluate([Batch(text, text)])
    assert max(largest) == 48 * 4096  # of 256 tokens


@pytest.mark.parametrize("tied", [False, True])
def test_parameters_and_flops_equal_a_hand_count(tied):
    shape = load_config(flags(BASE_JOB | keys(model__tie_embeddings=tied))).model
    matmuls = 64 * 64 + 64 * 32 + 64 * 32 + 64 * 64 + 3 * 64 * 96
    assert parameter_count(shape) == 4 * (matmuls + 128) + 64 + (1 if tied else 2) * 256 * 64
    held = built(model__tie_embeddings=tied).weights
    assert parameter_count(shape) == sum(weight.master.numel() for weight in held)
    # Two for a multiply-add, three passes; scores and their weighted sum for each of 32 keys.
    assert flops_per_token(shape, 32) == 2 * 3 * (4 * (matmuls + 2 * 32 * 64) + 256 * 64)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GeForce RTX 4090", None),
        ("CPU", None),
    ],
)
def test_only_a_known_gpu_has_a_peak(name, peak):
    assert peak_flops(name) == peak
