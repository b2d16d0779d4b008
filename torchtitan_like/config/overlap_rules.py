"""The part of `rules` that is about `parallelism.overlap`."""

from collections.abc import Iterator

from torchtitan_like.config.schema import Config


def problems(config: Config) -> Iterator[str]:
    layout = config.parallelism
    if layout.overlap in ("auto", "none"):
        return
    ranks = layout.tensor_parallel_degree * layout.expert_parallel_degree
    needs = {
        "parallelism.tensor_parallel_degree or expert_parallel_degree above 1": ranks > 1,
        "compile.enable, with model in compile.components": config.compile.covers("model"),
    }
    for need, met in needs.items():
        if not met:
            yield f'parallelism.overlap = "{layout.overlap}" needs {need}. Set that, or drop it.'
    if layout.overlap == "halves":
        for problem in _halves(config):
            yield f'parallelism.overlap = "halves" {problem}, or set it to "reorder".'


def _halves(config: Config) -> Iterator[str]:
    layout = config.parallelism
    if layout.enable_async_tensor_parallel:
        yield "hides the same collectives as parallelism.enable_async_tensor_parallel. Drop that"
    if not layout.fold_batch_sequence:
        yield "needs parallelism.fold_batch_sequence. Set that"
    size = "training.local_batch_size"
    if layout.pipeline_parallel_degree > 1:
        size = "parallelism.pipeline_parallel_microbatch_size"
    batches = [("training", config.training.seq_len, size, config.microbatch_size)]
    if config.validation.enable:
        size, samples = "validation.local_batch_size", config.validation_local_batch_size
        batches.append(("validation", config.validation_seq_len, size, samples))
    for section, seq_len, size, samples in batches:
        if samples % 2 and (samples > 1 or layout.context_parallel_degree > 1):
            yield (
                "cuts an even number of samples in two, or without context parallelism a single "
                f"one, but {size} is {samples}. Make it even"
            )
        tokens = samples * seq_len // layout.context_parallel_degree
        if tokens % (2 * layout.token_shards):
            yield (
                f"cannot cut a microbatch's {tokens} tokens into {2 * layout.token_shards} equal "
                f"parts. Change {section}.seq_len"
            )
