"""Refuses, before training, a model that this run's layout or settings would train wrongly."""

from dataclasses import replace

from torchtitan_like import fp8
from torchtitan_like.cluster.machine import compute_dtype
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.errors import UserError
from torchtitan_like.model.description import describe
from torchtitan_like.model.probe import check_mixing
from torchtitan_like.parallel.halves import check_halves
from torchtitan_like.parallel.pipeline import check_stages
from torchtitan_like.parallel.stages import plan_stages
from torchtitan_like.parallel.tensor import check_plan, check_split_model


def check_model(config: Config, world: World) -> None:
    """Try the model's code on a narrow copy. All ranks call this, and all get any error."""
    shape, tuning, layout = config.model, config.tuning, config.parallelism
    fold = layout.fold_batch_sequence
    weights = describe(shape, tuning).parameters
    if not any(weight.trainable for weight in weights):
        raise UserError(
            "Every weight of the model is frozen, so there is nothing to train. Name fewer in "
            "training.freeze."
        )
    if tuning.fp8_storage and not any(weight.in_fp8 for weight in weights):
        raise UserError(
            "training.frozen_dtype is float8, but no matrix of the blocks is frozen. Set lora.rank "
            "or training.freeze, or drop it."
        )
    with world.sync_errors():
        check_mixing(
            shape,
            world.device,
            fold=fold,
            documents=config.training.document_mask,
            context_parallel=world.cp.size() > 1,
        )
        if world.pp.size() > 1:
            plan = plan_stages(shape, layout, config.training.seq_len)
            check_stages(shape, plan, fold, world.device)
        if world.tp.size() > 1:
            check_plan(shape, world.tp.size())
        if tuning.lora.rank or any(weight.in_fp8 for weight in weights):
            from torchtitan_like.model.tuning_check import check_tuned_model

            check_tuned_model(shape, tuning, world.device)
        if layout.overlap == "halves":
            for samples in {config.microbatch_size, config.validation_local_batch_size}:
                check_halves(shape, samples, world.device)
        fp8.check_blocks(config, world)
        if (
            world.device.type == "cuda"
            and compute_dtype(config.training, world.device).itemsize == 2
        ):
            for block in describe(shape).block_counts:
                for mixer in block.mixers:
                    mixer.check_kernels(world.tp.size() * world.cp.size(), world.device)
    if world.tp.size() > 1 and not world.fake:  # apart, since it needs every rank to take part
        with world.sync_errors():
            in_one_piece = replace(layout, overlap="none")
            check_split_model(shape, tuning, world.tp, in_one_piece, world.device)
    if world.tp.size() > 1 and not world.fake and layout.overlap == "halves":
        with world.sync_errors():
            try:
                check_split_model(shape, tuning, world.tp, layout, world.device)
            except UserError:
                raise UserError(
                    'parallelism.overlap = "halves" would change this model\'s gradients. Only a '
                    "block's forward may call the block's Regions, and it may call no others. "
                    'Change the model, or set the key to "reorder".'
                ) from None
