"""What a forward keeps for its backward, tensor by tensor, and for how many microbatches."""

from torchtitan_like.estimate.rank_plan import BlockKind, RankPlan


def block_bytes(share: RankPlan, fp8: bool) -> float:
    """Count the bytes that a block keeps of one microbatch if it is not recomputed."""
    config, size = share.config, share.itemsize
    dim, layout = config.model.dim, config.parallelism
    # Every kind keeps the stream before attention and after it, queries, keys, values,
    # attention's result, and the feed-forward layer's two products.
    kept = size * (2 * share.stream + 2 * share.q + 2 * share.kv + 2 * share.ffn)
    cp = layout.context_parallel_degree
    kept += _routed_bytes(share)
    if config.model.qk_norm:  # the norms' inputs
        kept += size * (share.q + share.kv)
    # Other ranks' keys and values, and attention's result again in one piece. TE's ring has none.
    if cp > 1 and (config.needs_varlen or not share.te):
        kept += size * (share.q + (0 if config.regathers else _gathered_keys(share)))
    if share.te:
        # The matmuls' inputs. TE keeps a norm's result split, and gathers it again.
        inputs = 2 * share.stream + share.ffn
        kept += inputs + share.q if fp8 else size * inputs
        # Sharded or in a pipeline, it makes its copies of the weights again in the backward.
        remade = config.data_parallel_degree * cp * layout.pipeline_parallel_degree > 1
        return share.tokens * kept + (0 if remade else weight_copy_bytes(share, fp8))
    if not share.compiled:
        kept += size * (2 * dim + 2 * share.ffn)  # the norms' results; the gate, and its product
    elif not fp8:
        kept += size * (2 * dim + share.ffn)
    elif share.stream < dim:
        kept += 2 * dim  # Inductor casts a matmul's input again, unless a collective made it
    return share.tokens * kept


def _gathered_keys(share: RankPlan) -> float:
    """Count the values, for each own token, of the other keys and values that its pieces see."""
    return share.kv * (2 * share.config.parallelism.context_parallel_degree - 1)


def _routed_bytes(share: RankPlan) -> float:
    """Count what the router and the experts keep for each token."""
    model = share.config.model
    # A row, its two products and w2's input; uncompiled also the gate, and the ungated product.
    row = model.dim + (3 if share.compiled else 5) * model.expert_dim
    scores = 2 * 4 * model.n_experts / model.experts_per_token  # in fp32, and a copy for balance
    return share.rows * (share.itemsize * row + scores + 32)  # and its four indices


def weight_copy_bytes(share: RankPlan, fp8: bool) -> float:
    """Count a TE block's copies of its weights: stacked ones, and FP8 ones in both layouts."""
    stacked = share.config.model.dim * (share.q + 2 * share.kv + 2 * share.ffn) * share.stacks
    if fp8 and share.config.fp8.params:
        return stacked
    return share.itemsize * stacked + (2 * share.block if fp8 else 0)


def kept_bytes(share: RankPlan, kind: BlockKind) -> float:
    share = share.of(kind)
    if not kind.recomputed:
        return block_bytes(share, kind.fp8)
    config, kept = share.config, share.stream
    if config.activation_checkpoint.by_op:
        scatters = share.stream if share.stream < config.model.dim else 0
        kept += 2 * share.q + share.kv + share.ffn + scatters
        kept += share.rows * (config.model.expert_dim + config.model.dim * (not share.compiled))
        if not share.compiled:  # the compiler sees that no backward reads w2's result
            kept += config.model.dim + scatters
    return share.tokens * share.itemsize * kept


def backward_bytes(share: RankPlan) -> float:
    """Count what a block's backward holds at once: activations' gradients and weights' copies."""
    wide = 2 if share.compiled or share.te else 3
    copies = weight_copy_bytes(share, share.config.fp8.enable) if share.te else 0
    model = share.config.model
    # The rows' gradient from w1 and from w3, or one of them on its way to another rank.
    routed = share.rows * (2 * model.dim + wide * model.expert_dim)
    gathered = _gathered_keys(share) * share.config.regathers
    return (
        share.tokens * share.itemsize * (wide * share.ffn + model.dim + routed + gathered) + copies
    )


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
        kept += share.tokens * (share.vocab + dim)
        logits += 2 * share.table - chunk * share.vocab * (size - 1)
    else:
        kept += 4 * share.table
        if chunk == share.tokens:  # the weight's gradient comes only when the logits have gone
            logits = max(logits - 4 * share.table, chunk * share.vocab * size)
    return kept, max(logits, size * share.table) + hidden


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
