"""A row for each message of the rules: flags that break it, and a flag that fixes them."""

import ast
import sys
import textwrap
from pathlib import Path

import pytest

from tests.unit.config.configs import load, refusal
from torchtitan_like.config import fp8_rules, overlap_rules, rules

P = "--parallelism."
TP, CP, PP = (f"{P}{name}_parallel_degree=2" for name in ("tensor", "context", "pipeline"))
SCHEDULE, MICRO = f"{P}pipeline_parallel_schedule", f"{P}pipeline_parallel_microbatch_size"
ASYNC = f"{P}enable_async_tensor_parallel --compile.enable"
REORDER, HALVES = (f"{P}overlap={each} --compile.enable" for each in ("reorder", "halves"))
BY_OP = "--activation_checkpoint.mode=selective --activation_checkpoint.selective_ac_option=op"
NATIVE, TE = "--model.block=native", "--model.block=te_modules"
FP8, FP32 = "--fp8.enable", "--training.mixed_precision_param=float32"
LORA = "--lora.rank=4"
YARN = "--model.rope_scaling=yarn"
SPARSE, EP = "--model.n_experts=4", f"{P}expert_parallel_degree=2"
UNFOLDED = f"{P}no-fold_batch_sequence"

# On two ranks: (flags, part of the message, fix)
ROWS = [
    (f"{TP} {CP}", "multiply to 4: parallelism.context_parallel_degree (2) x", f"{CP[:-1]}1"),
    (f"{P}data_parallel_shard_degree=1", "shard_degree (1)", f"{P}data_parallel_shard_degree=2"),
    (f"{P}data_parallel_shard_degree=0", "shard_degree (0)", f"{P}data_parallel_shard_degree=-1"),
    ("--model.name=olmo --model.qk_norm", "olmo always has false", "--model.no-qk_norm"),
    ("--model.name=olmo --model.wo_bias", "together or not at all", "--model.qkv_bias"),
    (f"--model.name=olmo {TE}", "model.architecture = olmo: it computes Llama's", NATIVE),
    (
        "--model.name=gpt_oss --model.n_experts=0",
        "gpt_oss has experts in every layer",
        "--model.n_experts=8",
    ),
    ("--training.local_batch_size=auto", "would decide what is", "--training.global_batch_size=8"),
    ("--lora.targets=wq", "lora.targets is for LoRA, which is off", LORA),
    (f"{LORA} --training.freeze=wq", "training.freeze has no effect", "--lora.rank=0"),
    (f"{LORA} {TP} {ASYNC}", "a matmul that has an adapter", "--lora.rank=0"),
    (f"{LORA} {FP8} --fp8.recipe=current", "a scale for each row", "--fp8.recipe=auto"),
    (f"{LORA} {TE}", "it trains all of its weights", NATIVE),
    ("--model.n_kv_heads=3", "divide by model.n_kv_heads (3)", "--model.n_kv_heads=4"),
    ("--model.balance=bias", "model.balance is for a model with experts", SPARSE),
    (EP, "expert_parallel_degree is for a model with experts", SPARSE),
    (f"{SPARSE} --model.bias_rate=1", 'is for model.balance = "bias"', "--model.balance=bias"),
    (f"{SPARSE} --model.experts_per_token=5", "more than model.n_experts", "--model.n_experts=5"),
    (f"{SPARSE} --model.dense_layers=6", "from 0 to 5", "--model.n_layers=7"),
    (f"{SPARSE} --model.n_layers=1 --model.dense_layers=0", "no layer", "--model.n_layers=2"),
    (f"{SPARSE} --model.ffn_bias", "experts have no biases", "--model.no-ffn_bias"),
    (f"{SPARSE} --model.expert_ffn_dim=12", "multiple of 8", "--model.expert_ffn_dim=16"),
    (f"--model.n_experts=3 {EP}", "model.n_experts (3) does not divide", SPARSE),
    (f"{SPARSE} {EP} {PP}", "does not divide the 1 rank(s)", f"{PP[:-1]}1"),
    (f"{SPARSE} {TP} {P}no-sequence_parallel", "routes its own tokens", f"{P}sequence_parallel"),
    (f"{SPARSE} {TE}", "its feed-forward layer is dense", NATIVE),
    (f"{LORA} --optimizer.base_dim=8", "no rule for LoRA's adapters", "--optimizer.base_dim="),
    (
        "--model.tie_embeddings --optimizer.output_lr_scale=2",
        "is for an output layer of its own",
        "--optimizer.output_lr_scale=1",
    ),
    ("--validation.tasks=a --comm.mode=fake_backend", "would not be real", "--validation.tasks="),
    ("--optimizer.momentum=0.5", 'is for optimizer.name = "Muon"', "--optimizer.name=Muon"),
    ("--model.head_dim=7", "model.head_dim is 7", "--model.head_dim=6"),
    ("--model.rope_low_freq_factor=4", "rope_low_freq_factor", "--model.rope_high_freq_factor=5"),
    (
        "--training.global_batch_size=24 --training.local_batch_size=8",
        "global_batch_size (24)",
        "--training.local_batch_size=4",
    ),
    ("--training.global_batch_size=0", "global_batch_size (0)", "--training.global_batch_size=16"),
    ("--model.rope_beta_slow=40", "rope_beta_slow must not", "--model.rope_beta_slow=1"),
    (f"{YARN} --model.rope_theta=1", "rope_theta above 1", "--model.rope_theta=2"),
    ("--model.rope_beta_fast=16", "model.rope_beta_fast is for", YARN),
    ("--model.window_layers=1", "needs model.sliding_window", "--model.sliding_window=4"),
    ("--model.sliding_window=4 --model.window_layers=6", "from 0 to 5", "--model.n_layers=7"),
    (
        "--validation.datasets=a --validation.dataset_path=b",
        "both name the data",
        "--validation.dataset_path=",
    ),
    ("--validation.at_start", "needs validation.enable", "--validation.enable"),
    ("--training.skip_steps=0", "steps count from 1", "--training.skip_steps=1"),
    ("--validation.steps=0", "validation.steps is 0", "--validation.steps=1"),
    (f"{CP} --training.seq_len=34", "training.seq_len (34) does not", "--training.seq_len=36"),
    (
        f"{CP} --validation.enable --validation.seq_len=34",
        "validation.seq_len (34) does not",
        "--validation.no-enable",
    ),
    (f"{TP} {UNFOLDED} --training.seq_len=33", "seq_len (33) leaves", f"{P}no-sequence_parallel"),
    (f"{TP} --model.dim=48 --model.n_heads=3", "model.n_heads (3)", "--model.n_heads=4"),
    (f"{TP} --model.n_kv_heads=1", "model.n_kv_heads (1)", "--model.n_kv_heads=2"),
    (f"{TP} --model.ffn_dim=33", "model.ffn_dim (33)", "--model.ffn_dim=34"),
    (ASYNC, "async_tensor_parallel needs parallelism.tensor_parallel_degree", TP),
    (
        f"{TP} {ASYNC} {P}no-sequence_parallel",
        "needs parallelism.sequence_parallel",
        f"{P}sequence_parallel",
    ),
    (REORDER, "or expert_parallel_degree above 1", TP),
    (f"{TP} {REORDER} --compile.no-enable", '"reorder" needs compile.enable', "--compile.enable"),
    (f"{TP} {HALVES} {ASYNC}", "hides the same", f"{P}no-enable_async_tensor_parallel"),
    (f"{TP} {REORDER} {TE}", "with parallelism.overlap", NATIVE),
    (f"{TP} {HALVES} {UNFOLDED}", "needs parallelism.fold_batch_sequence", REORDER),
    (f"{TP} {HALVES} --training.local_batch_size=3", "is 3", "--training.local_batch_size=1"),
    (
        f"{SPARSE} {EP} {CP} {HALVES} --validation.enable --validation.local_batch_size=1",
        "validation.local_batch_size is 1",
        "--validation.local_batch_size=2",
    ),
    (
        f"{TP} {HALVES} --training.local_batch_size=1 --training.seq_len=6",
        "6 tokens into 4 equal parts",
        "--training.seq_len=8",
    ),
    (f"{PP} {P}fsdp_kept_blocks=2", "is not for a pipeline", f"{P}fsdp_kept_blocks=auto"),
    (f"{TP} {ASYNC} --compile.no-enable", "needs compile.enable", "--compile.enable"),
    (f"{TP} {ASYNC} --compile.backend=eager", "needs compile.back", "--compile.backend=inductor"),
    (
        f"{PP} {P}pipeline_parallel_split_points=layers.2 {P}pipeline_parallel_layers_per_stage=4",
        "split_points and parallelism.pipeline_parallel_layers_per_stage",
        f"{P}pipeline_parallel_split_points=",
    ),
    (f"{PP} {SCHEDULE}=ZBVZeroBubble {BY_OP}", "selective_ac_option", f"{SCHEDULE}=GPipe"),
    (
        f"{PP} {SCHEDULE}=ZBVZeroBubble {P}fsdp_reshard_after_forward=always",
        "fsdp_reshard_after_forward",
        f"{SCHEDULE}=GPipe",
    ),
    (f"{PP} {MICRO}=3", "microbatch_size (3) is not a whole number", f"{MICRO}=4"),
    (f"{PP} {MICRO}=8", "microbatch_size (8) is 1 microbatch", f"{SCHEDULE}=GPipe"),
    (
        f"{PP} {SCHEDULE}=Interleaved1F1B --training.local_batch_size=5",
        "microbatch_size (1) is 5 microbatches",
        "--training.local_batch_size=6",
    ),
    ("--compile.enable --compile.components=", "components is empty", "--compile.components=loss"),
    (
        "--data.mixture=a,b --training.dataset_path=c",
        "data.mixture and",
        "--training.dataset_path=",
    ),
    (
        "--training.enable_cpu_offload --optimizer.offload=cpu",
        "training.enable_cpu_offload already",
        "--optimizer.offload=none",
    ),
    (
        "--optimizer.offload=auto --optimizer.offload_prefetch=8",
        "optimizer.offload_prefetch needs",
        "--optimizer.offload=cpu",
    ),
    (
        f"{PP} --optimizer.offload=cpu --optimizer.offload_prefetch=8",
        "and no pipeline",
        "--optimizer.offload_prefetch=0",
    ),
    (
        f"{FP32} --training.gradient_dtype=bfloat16",
        "training.gradient_dtype = bfloat16 needs",
        "--training.mixed_precision_param=auto",
    ),
    (
        f"{FP8} --fp8.params --training.enable_cpu_offload",
        "fp8.params does not work with",
        "--fp8.no-params",
    ),
    (
        "--checkpoint.load_step=3 --checkpoint.no-enable",
        "checkpoint.load_step needs",
        "--checkpoint.enable",
    ),
    ("--checkpoint.initial_load_in_hf", "initial_load_in_hf has no", "--model.hf_assets_path=a"),
    (
        "--checkpoint.no-initial_load_model_only",
        "checkpoint.initial_load_model_only is off",
        "--checkpoint.initial_load_path=a",
    ),
    ("--checkpoint.export_dtype=bfloat16", "export_dtype is", "--checkpoint.last_save_model_only"),
    ("--checkpoint.folder=", "checkpoint.folder is empty", "--checkpoint.folder=a"),
    (
        "--activation_checkpoint.selective_ac_option=3/2",
        "selective_ac_option is '3/2'",
        "--activation_checkpoint.selective_ac_option=2/3",
    ),
    (
        "--activation_checkpoint.selective_ac_option=0",
        "selective_ac_option is '0'",
        "--activation_checkpoint.selective_ac_option=3",
    ),
    (
        "--compile.enable --optimizer.implementation=foreach",
        "optimizer.implementation is 'foreach'",
        "--compile.components=model",
    ),
    (
        "--profiling.enable_profiling --profiling.profile_freq=3",
        "profiling.profile_freq (3)",
        "--profiling.profile_freq=4",
    ),
    ("--data.mixture a b --training.dataset=c4", "data.mixture and", "--training.dataset=Builtin"),
    ("--job.dump_folder=", "job.dump_folder is empty", "--job.dump_folder=a"),
    (f"{TE} {TP} {ASYNC}", "with parallelism.enable_async_tensor_parallel", NATIVE),
    (f"{TE} {PP} {SCHEDULE}=ZBVZeroBubble", "with parallelism.pipeline_parallel_schedule", NATIVE),
    (f"{TE} {BY_OP}", "with activation_checkpoint.selective_ac_option", NATIVE),
    (f"{TE} {FP32}", "with training.mixed_precision_param", NATIVE),
    (f"--model.block=te_layer {TP} --training.seq_len=33", "so training.seq_len (33)", TE),
    (f"{FP8} {NATIVE} --fp8.recipe=delayed", "no fp8.recipe = delayed", TE),
    (f"{FP8} {NATIVE} --fp8.attention=dpa --model.head_dim=128", "no fp8.attention", TE),
    (f"{FP8} {NATIVE} --fp8.params", "no fp8.params", TE),
    (f"{FP8} {NATIVE} --fp8.recipe=rowwise --fp8.format=hybrid", "fp8.format", "--fp8.format=auto"),
    (f"{FP8} --fp8.recipe=rowwise", "fp8.recipe = rowwise is torchao's", NATIVE),
    (f"{FP8} --fp8.emulate", "fp8.emulate is torchao's", NATIVE),
    (f"{FP8} --fp8.skip_modules=wk", "fp8.skip_modules is torchao's", NATIVE),
    (f"{FP8} --fp8.params --fp8.recipe=block", "fp8.params keeps", "--fp8.recipe=current"),
    (f"{FP8} --fp8.attention=dpa", "fp8.attention needs model.head_dim", "--model.head_dim=128"),
    (f"{FP8} --fp8.recipe=delayed --model.init=identity", "at zero", "--fp8.recipe=current"),
    (
        f"{FP8} --fp8.attention=dpa --model.head_dim=128 --training.document_mask",
        "no FP8 attention kernel",
        "--fp8.attention=off",
    ),
    (f"{FP8} {NATIVE} {FP32}", "fp8.enable goes with BF16", "--fp8.emulate"),
    (f"{FP8} --fp8.first_layers_bf16=6", "fp8.first_layers_bf16 and", "--model.n_layers=7"),
    (
        f"{FP8} --fp8.attention_backward=fp8 --model.head_dim=128",
        "fp8.attention_backward = fp8 needs",
        "--fp8.attention=dpa",
    ),
    (f"{FP8} --fp8.recipe=current --fp8.margin=1", "fp8.margin is for", "--fp8.recipe=delayed"),
    (f"{FP8} --model.dim=264 --model.head_dim=16", "model.dim comes to 264", "--model.dim=272"),
    (f"{FP8} {TP} --model.ffn_dim=48", "model.ffn_dim comes to 24", "--model.ffn_dim=64"),
    (f"{FP8} --fp8.recipe=block --model.ffn_dim=64", "multiple of 128", "--fp8.recipe=mxfp8"),
    (f"{FP8} --training.seq_len=33", "training.seq_len x", "--training.seq_len=34"),
    (f"{FP8} --fp8.output --model.vocab_size=257", "model.vocab_size comes", "--fp8.no-output"),
    (f"{FP8} --fp8.output --training.loss_chunk_tokens=9", "chunk_tokens comes", "--fp8.no-output"),
    *(
        (f"--compile.cuda_graphs {flag}", f"not work with {key}", "--compile.cuda_graphs=auto")
        for flag, key in [
            ("--optimizer.offload=auto", "optimizer.offload"),
            ("--parallelism.pipeline_parallel_degree=2", "parallelism.pipeline_parallel_degree"),
            ("--training.enable_cpu_offload", "training.enable_cpu_offload"),
        ]
    ),
]
CASES = [(2, *row) for row in ROWS] + [
    (4, f"{TP[:-1]}4 --model.vocab_size=6", "model.vocab_size (6) leaves", "--model.vocab_size=7"),
    (
        3,
        f"{SPARSE} {TP[:-1]}3 --model.n_heads=6 --model.dim=48 --training.seq_len=48 "
        "--model.n_shared_experts=1 --model.expert_ffn_dim=8",
        "model.expert_ffn_dim (8) does not divide",
        "--model.expert_ffn_dim=24",
    ),
]


@pytest.mark.parametrize(("ranks", "flags", "part", "fix"), CASES, ids=[row[2] for row in CASES])
def test_a_rule_names_its_key_and_lets_the_fixed_config_pass(ranks, flags, part, fix):
    assert part in refusal(flags, ranks=ranks)
    load(f"{flags} {fix}", ranks=ranks)


def test_every_message_has_a_row():
    files = {rules.__file__, fp8_rules.__file__, overlap_rules.__file__}
    reached = set()

    def trace(frame, event, argument):
        if frame.f_code.co_filename not in files:
            return None
        reached.add((frame.f_code.co_filename, frame.f_lineno))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for ranks, flags, _, _ in CASES:
            refusal(flags, ranks=ranks)
    finally:
        sys.settrace(before)
    without_row = [
        f"{Path(file).name}:{node.lineno} {textwrap.shorten(ast.unparse(node), 80)}"
        for file in files
        for node in ast.walk(ast.parse(Path(file).read_text()))
        if isinstance(node, ast.Yield | ast.Raise) and (file, node.lineno) not in reached
    ]
    assert without_row == []


@pytest.mark.parametrize(
    ("flags", "resolved"),
    [
        ("", ("native", "auto", "auto")),
        (FP8, ("te_modules", "delayed", "hybrid")),
        (f"{FP8} {NATIVE}", ("native", "current", "hybrid")),
        (f"{FP8} --model.init=identity", ("te_modules", "current", "hybrid")),
        (f"{FP8} --fp8.recipe=block", ("te_modules", "block", "e4m3")),
    ],
)
def test_what_auto_means(flags, resolved):
    config = load(flags)
    assert (config.model.block, config.fp8.recipe, config.fp8.format) == resolved


@pytest.mark.parametrize(
    ("flags", "resolved"),
    [
        ("--compile.enable", "auto"),
        ("", False),
        (f"--compile.enable {PP}", False),
        (f"--compile.enable {FP8}", "auto"),
        (f"--compile.enable {SPARSE} {EP}", False),
        ("--compile.enable --optimizer.offload=cpu", False),
    ],
)
def test_automatic_cuda_graphs_stay_on_only_where_a_step_can_be_captured(flags, resolved):
    assert load(f"--compile.cuda_graphs=auto {flags}", ranks=2).compile.cuda_graphs == resolved


@pytest.mark.parametrize(
    ("change", "warns"),
    [
        ("", False),
        ("--model.tie_embeddings", False),  # the shipped factor is dropped
        ("--model.tie_embeddings --optimizer.embedding_lr_scale=20", True),
        ("--model.init=gpt2 --optimizer.embedding_lr_scale=20", True),
    ],
)
def test_a_large_rate_for_a_small_embedding_gets_a_warning(monkeypatch, change, warns):
    monkeypatch.setattr(fp8_rules.log, "warning", (said := []).append)
    load(f"--job.config_file=llama_100m.toml {change}")
    assert any("embedding_lr_scale" in each for each in said) == warns
