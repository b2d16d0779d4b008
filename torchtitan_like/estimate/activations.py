"""What a forward keeps for its backward, and for how many microbatches.

A block's sizes are measured in `trace.py`. Here they are combined by how the block is run.
"""

from torchtitan_like.config.tuning import is_adapter
from torchtitan_like.estimate.rank_plan import BlockKind, RankPlan
from torchtitan_like.estimate.trace import BlockBytes, Degrees, measure_block
from torchtitan_like.model.loss import padding_rows


def measured(share: RankPlan, kind: BlockKind) -> BlockBytes:
    layout = share.config.parallelism
    tp, cp = layout.tensor_parallel_degree, layout.context_parallel_degree
    degrees = Degrees(tp, layout.token_shards, cp)
    return measure_block(kind.block, share.itemsize, share.config.training.seq_len, degrees)


def block_bytes(share: RankPlan, kind: BlockKind) -> float:
    """Count the bytes that a block keeps of one microbatch if it is not recomputed."""
    config, size, block = share.config, share.itemsize, measured(share, kind)
    layout = config.parallelism
    cp, kept = layout.context_parallel_degree, block.essential + block.expert_inputs
    if share.te:
        # TE keeps a norm's result split over the tokens, and gathers it again in the backward.
        inputs = block.linear_inputs - block.gathered_inputs * (1 - 1 / layout.token_shards)
        kept += (inputs + block.queries) / size if kind.fp8 else inputs
    elif not share.compiled:
        kept = block.eager
    elif _has_adapters(kind):
        # The compiler makes the matmuls' inputs again, unless a collective made them.
        kept += block.gathered_inputs if layout.token_shards > 1 else 0
    elif not kind.fp8:
        kept += block.linear_inputs
    elif layout.token_shards > 1:
        # Inductor casts a matmul's input to FP8 again, unless a collective made it.
        kept += block.gathered_inputs / size
    if _regathers_inputs(share, kind):  # the compiler makes the norm's shard again, too
        kept -= block.gathered_inputs
    if kind.sparse:  # the balance's fp32 copy of the routing
        kept += 4 * config.model.n_experts / layout.token_shards
    # Other ranks' keys and values, and attention's result again in one piece. TE's ring has none.
    if cp > 1 and (config.needs_varlen or not share.te):
        kept += block.queries + (0 if config.regathers else _gathered_keys(share, block))
    # Sharded or in a pipeline, TE makes its copies of the weights again in the backward.
    is_alone = config.data_parallel_degree * cp * layout.pipeline_parallel_degree == 1
    copies = weight_copy_bytes(share, kind.fp8) if share.te and is_alone else 0
    return share.tokens * kept + copies


def _regathers_inputs(share: RankPlan, kind: BlockKind) -> bool:
    return share.config.regathers_inputs(kind.fp8) and not kind.recomputed


def _has_adapters(kind: BlockKind) -> bool:
    return any(is_adapter(weight.name) for weight in kind.block.weights)


def _gathered_keys(share: RankPlan, block: BlockBytes) -> float:
    """Count the bytes, for each own token, of the other keys and values that its pieces see."""
    return block.keys * (2 * share.config.parallelism.context_parallel_degree - 1)


def weight_copy_bytes(share: RankPlan, fp8: bool) -> float:
    """Count a TE block's copies of its weights: stacked ones, and FP8 ones in both layouts."""
    stacked = share.config.model.dim * (share.q + 2 * share.kv + 2 * share.ffn)
    stacked = stacked if share.stacks else 0
    if fp8 and share.config.fp8.params:
        return stacked
    return share.itemsize * stacked + (2 * share.block if fp8 else 0)


def kept_bytes(share: RankPlan, kind: BlockKind) -> float:
    if not kind.recomputed:
        return block_bytes(share, kind)
    kept = stream = share.itemsize * share.stream
    if share.config.activation_checkpoint.by_op:
        block = measured(share, kind)
        scatters = block.regions if share.config.parallelism.token_shards > 1 else 0
        if _has_adapters(kind) and not (kind.fp8 or kind.sparse):  # it keeps no frozen matmul
            block = block._replace(by_op=block.queries, by_op_unread=0)
        kept += block.by_op + scatters * stream
        if share.compiled:  # it sees that no backward reads the block's last sum
            kept -= block.by_op_unread + min(scatters, 1) * stream
    return share.tokens * kept


def backward_bytes(share: RankPlan, kind: BlockKind) -> float:
    """Count what a block's backward holds at once: activations' gradients and weights' copies."""
    config, block = share.config, measured(share, kind)
    wide = 2 if share.compiled or share.te else 3  # gradients of the widest tensor
    copies = weight_copy_bytes(share, config.fp8.enable) if share.te else 0
    # The rows' gradient from w1 and from w3, or one of them on its way to another rank.
    routed = share.of(kind).rows * (2 * config.model.dim + wide * config.model.expert_dim)
    gathered = _gathered_keys(share, block) if config.regathers else 0
    if _regathers_inputs(share, kind):
        # A weight's gradient is put off to hide a collective, and keeps a gathered gradient too.
        gathered += block.gathered_inputs + share.itemsize * config.model.dim
    each = wide * block.widest + share.itemsize * (config.model.dim + routed) + gathered
    return share.tokens * each + copies


def loss_bytes(share: RankPlan) -> tuple[float, float]:
    """Count what the loss keeps of a microbatch, and its peak working memory on top of that."""
    config, size = share.config, share.itemsize
    layout, dim = config.parallelism, config.model.dim
    hidden = share.tokens * size * dim
    kept = hidden + share.tokens * size * share.stream
    chunk = min(share.tokens, config.training.loss_chunk_tokens)
    gathered = layout.tensor_parallel_degree if layout.disable_loss_parallel else 1
    # Compiled: logits and their gradient. Eager: logits, and the gradient's two terms and sum.
    each = 2 * size if config.compile.covers("loss") else size + 3 * 4
    logits = chunk * share.vocab * gathered * each
    if config.fp8.enable and config.fp8.output:
        # It keeps the logits' gradient and the hidden states in FP8, and casts the weight twice.
        kept += share.tokens * (share.vocab + dim) if share.trains_output else 0
        logits += 2 * share.table - chunk * share.vocab * (size - 1)
    elif share.trains_output:
        kept += 4 * share.table
        if chunk == share.tokens:  # the weight's gradient comes only when the logits have gone
            logits = max(logits - 4 * share.table, chunk * share.vocab * size)
    # A padded weight is a copy in the forward, and its gradient is copied in the backward.
    padded = size * share.table if padding_rows(share.vocab) else 0
    return kept, max(logits, size * share.table if share.trains_output else 0) + hidden + padded


def in_flight(share: RankPlan) -> list[float]:
    """Count, for each of the rank's stages, the microbatches between forward and backward."""
    layout, count, stages = share.config.parallelism, share.microbatches, len(share.parts)
    degree, schedule = layout.pipeline_parallel_degree, layout.pipeline_parallel_schedule
    if degree == 1 or schedule == "GPipe":
        return [count]
    behind = degree - 1 - share.rank
    if schedule == "1F1B":
        return [min(count, behind + 1)]
    if schedule == "ZBVZeroBubble":
        return [min(count, 2 * degree - 1 - share.rank), min(count, share.rank + 1)]
    a_round = count // max(1, count // degree)
    # A zero-bubble schedule warms up for less, and puts the weights' backward off for longer.
    ahead = degree if layout.zero_bubble else 2 * behind + 1
    if layout.zero_bubble and share.compiled:  # which puts nothing off
        ahead = behind + 1
    total = min((stages - 1) * a_round + ahead, stages * count)
    if not share.parts[-1].stage.last:
        return [total / stages] * stages
    last = min(count, ahead)
    return [(total - last) / (stages - 1)] * (stages - 1) + [last]
