"""`transformers` as the reference: its models, and its gradients for one of our batches."""

from contextlib import closing
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F

from tests.support import flags, keys
from torchtitan_like.config import load_config
from torchtitan_like.data import open_corpus
from torchtitan_like.formats.hugging_face.weights import HuggingFaceFolder

SHAPE = dict(hidden_size=48, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
SHAPE |= dict(head_dim=16, intermediate_size=80, vocab_size=257, initializer_range=0.3)
# The weights stand still, and the first moment is the last step's unclipped gradient.
GRADIENT_ONLY = keys(training__max_norm=1e9, optimizer__lr=0, optimizer__beta1=0)


def their_model(folder, family="Llama", **changes):
    """GQA, with weights so large that a wrong RoPE or a swapped pair changes the loss."""
    import transformers

    model_class = getattr(transformers, f"{family}ForCausalLM")
    config = model_class.config_class(**SHAPE | deepcopy(changes))
    torch.manual_seed(0)
    model = model_class(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
        elif name.endswith("bias"):
            parameter.data.normal_(0, 10 * config.initializer_range**2 + 0.1)
        elif name.endswith("sinks"):
            parameter.data.normal_(1, 1)
        elif name.endswith("A_log"):  # slow decays, so that distant tokens matter
            parameter.data.normal_(-2, 1)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(0, 0.1)
    model.save_pretrained(folder, max_shard_size="1GB" if config.hidden_size > 64 else "60KB")
    return model


def importing(job, folder):
    job = {name: value for name, value in job.items() if not name.startswith("model.")}
    return job | keys(checkpoint__initial_load_path=str(folder), training__steps=2)


def batch_of(job, step=1):
    config = load_config(flags(job), 1)
    corpus = open_corpus(config.model, config.training, config.data, seed=config.debug.seed)
    with closing(corpus.batches((step - 1) * corpus.global_batch_size, 0, 1)) as batches:
        return next(batches)


def documents_of(batch):
    """Yield the ids and labels of each document, found from the positions by a plain loop."""
    for row, (ids, labels) in enumerate(zip(batch.tokens, batch.labels, strict=True)):
        positions = range(len(ids)) if batch.positions is None else batch.positions[row].tolist()
        for column, position in enumerate(positions):
            if position >= 0 and list(positions[column + 1 : column + 2]) != [position + 1]:
                yield ids[column - position : column + 1], labels[column - position : column + 1]


def their_loss(model, batch):
    """Run the documents one by one."""
    losses = (
        F.cross_entropy(model(ids[None]).logits[0], labels, reduction="sum")
        for ids, labels in documents_of(batch)
    )
    return sum(losses) / (batch.labels != -100).sum()


def their_loss_and_gradients(model, batch):
    model.zero_grad()
    (loss := their_loss(model, batch)).backward()
    return loss.item(), gradients_by_our_names(model)


def gradients_by_our_names(model):
    """The gradients get our names as weights do, by being saved as a model and read back."""
    of_gradients = deepcopy(model)
    for copy, parameter in zip(of_gradients.parameters(), model.parameters(), strict=True):
        copy.data = torch.zeros_like(copy) if parameter.grad is None else parameter.grad.clone()
    with TemporaryDirectory() as folder:
        of_gradients.save_pretrained(folder)
        gradients = weights_in(Path(folder))
    return {name: x for name, x in gradients.items() if not name.endswith("moe.bias")}


def weights_in(folder):
    """Read a Hugging Face folder's weights, under our names."""
    source, weights = HuggingFaceFolder(folder), {}
    for name, shape in source.weight_shapes.items():
        weights[name] = torch.empty(shape)
        source.tensors.read(name, tuple(map(range, shape)), weights[name])
    return weights
