"""Every setting, with its type, default and help.

A setting that torchtitan v0.2.2 has keeps its name and meaning here; the defaults are ours.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from torchtitan_like.config.comm import Comm
from torchtitan_like.config.data import Data, by_name
from torchtitan_like.config.families import family_in, family_named, own_keys
from torchtitan_like.config.keys import FROM_FLAVOR, Key, fill, key, keys_of
from torchtitan_like.config.model import Model
from torchtitan_like.config.tuning import Lora
from torchtitan_like.storage import Location, within

RUN_LOCK = ".run-id"  # in a run's folder, where a live job keeps it locked


@dataclass(frozen=True, kw_only=True)
class Job:
    """The run as a whole."""

    config_file: str | None = key(
        None, "TOML file to read. A bare name is also looked up among the shipped configs."
    )
    extends: str | None = key(None, "Another TOML file, which this one overrides.")
    dump_folder: str = key("./outputs", "The run's folder: config, metrics and checkpoints.")
    description: str = key("", "A label for the run, shown in the log.")
    print_config: bool = key(False, "Log the resolved config before training.")
    dry_run: bool = key(
        False, "Check the settings for WORLD_SIZE ranks, print them as TOML, and exit."
    )


@dataclass(frozen=True, kw_only=True)
class Training:
    """Data, batch and precision."""

    dataset: str | None = key(
        None, "builtin is the source of Python's standard library, a stand-in for examples."
    )
    dataset_path: str | None = key(
        None, "File, folder or glob of text or tokens. Wins over training.dataset."
    )
    steps: int = key(10000, "Optimizer steps to train for.", at_least=1)
    epochs: float | None = key(
        None, "Train for this many passes over the data, in place of training.steps.", above=0
    )
    seq_len: int = key(2048, "Tokens in a sample.", at_least=1)
    document_mask: bool = key(
        False,
        "Keep attention inside each document, and restart positions there. A document's last token "
        "then predicts nothing. Conversations are always masked.",
    )
    varlen_kernel: Literal["auto", "cudnn", "flash"] = key(
        "auto",
        "A GPU's kernel for masked documents and sliding windows. auto is cudnn if Transformer "
        "Engine is installed, and otherwise flash.",
    )
    local_batch_size: int = key(
        8,
        "Samples that a data-parallel rank takes in one forward and backward. Unless you set it, "
        "it is lowered until it divides the rank's share of the global batch. auto is the largest "
        "that divides it and is estimated to fit the device.",
        at_least=1,
        auto=1,
    )
    global_batch_size: int = key(
        -1,
        "Samples in a step, reached by accumulating gradients. -1 is one local batch on each "
        "data-parallel rank, which changes with the layout. auto is 8, halved until the data has "
        "that many samples.",
        at_least=-1,
        auto=8,
    )
    max_norm: float = key(
        1.0, "Clip the global gradient norm to this. 1e30 turns clipping off.", above=0
    )
    mixed_precision_param: Literal["auto", "bfloat16", "float32"] = key(
        "auto", "Compute precision; auto is bfloat16 on a GPU. Master weights are always float32."
    )
    mixed_precision_reduce: Literal["float32", "bfloat16"] = key(
        "float32", "Precision in which gradients are summed across data-parallel ranks."
    )
    gradient_dtype: Literal["float32", "bfloat16"] = key(
        "float32", "Precision in which gradients are kept and summed over a step's microbatches."
    )
    freeze: tuple[str, ...] = key(
        (),
        "Weights that are not trained. Each entry is a part of their dotted names, such as "
        "tok_embeddings, layers.0 or attention.wq, in which * and [0-7] match as in a shell.",
    )
    frozen_dtype: Literal["auto", "float8"] = key(
        "auto",
        "How the blocks' frozen matrices are held. auto is the compute precision, or FP8 under "
        "fp8.enable. float8 rounds them, halves their memory, and needs no FP8 hardware.",
    )
    enable_cpu_offload: bool = key(
        False,
        "FSDP's own offload, of weights and gradients too, with the update on the CPU. It saves "
        "more GPU memory than optimizer.offload, and is much slower.",
    )
    loss_chunk_tokens: int = key(
        4096, "Tokens whose logits exist at one time. Fewer take less memory.", at_least=1
    )
    max_skipped_steps: int = key(
        3, "Stop after this many steps in a row with a non-finite loss or gradient.", at_least=1
    )
    skip_steps: tuple[int, ...] = key(
        (), "Steps whose batches are passed over, with no update. Other steps keep their batches."
    )
    gc_freq: int = key(
        50, "Steps between garbage collections, which all ranks then run together.", at_least=1
    )


# Offloaded state streams through this many buffers on the GPU, each for this many parameters.
OFFLOAD_BUFFERS, OFFLOAD_CHUNK_VALUES = 4, 2**24
MUON_BATCH_VALUES = 2**26  # a rank orthogonalises this many at once, or one matrix if that is more


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The update."""

    name: Literal["AdamW", "Adam", "Muon"] = key(
        "AdamW",
        "The update rule. Unlike AdamW, Adam adds the weight decay to the gradient. Muon updates "
        "the blocks' matrices and the experts, and leaves the rest to AdamW, at the same rate and "
        "decay.",
    )
    lr: float = key(
        8e-4,
        "Peak learning rate. A run that starts from trained weights has 2e-5, or 2e-4 with LoRA.",
        at_least=0,
    )
    beta1: float = key(0.9, "Decay of the first moment.", at_least=0, below=1)
    beta2: float = key(0.95, "Decay of the second moment.", at_least=0, below=1)
    momentum: float = key(0.95, "Decay of Muon's one moment.", at_least=0, below=1)
    newton_schulz: Literal["gram", "standard"] = key(
        "gram",
        "How Muon computes its iterations. Both give the same result but for rounding. gram takes "
        "fewer FLOPs, and fp16 where standard takes BF16.",
    )
    eps: float = key(1e-8, "Added to the update's denominator.", above=0)
    weight_decay: float = key(
        0.1,
        "Weight decay, on all parameters but those of optimizer.weight_decay_exempt.",
        at_least=0,
    )
    embedding_lr_scale: float = key(
        1.0,
        "Multiplies the embedding's learning rate, but not its weight decay. An embedding that "
        "starts at a deviation of 1 hardly moves at the matrices' rate. A tied embedding starts "
        "small, and needs no factor.",
        above=0,
    )
    output_lr_scale: float = key(1.0, "The same for an output layer that is not tied.", above=0)
    norm_lr_scale: float = key(1.0, "The same for the norms' weights.", above=0)
    base_dim: int | None = key(
        None,
        "The model.dim at which the rates and the weight decay were tuned. They are then scaled "
        "to this model's width. Default: they apply as they are.",
        at_least=1,
    )
    weight_decay_exempt: tuple[Literal["norm", "bias", "embedding", "output"], ...] = key(
        ("norm", "bias"),
        "Kinds of parameter that get no weight decay. A tied output layer is an embedding.",
    )
    implementation: Literal["fused", "foreach", "for-loop"] = key(
        "fused", "torch's kernels for the update. Only fused can be compiled."
    )
    offload: Literal["none", "cpu", "auto"] = key(
        "none",
        "Keep masters and moments in host memory: cpu all of them, auto only those that do not fit "
        "on the GPU.",
    )
    offload_prefetch: int = key(
        0,
        "With optimizer.offload = cpu: how many chunks of the optimizer's state to fetch during "
        "the backward. Each chunk after the fourth takes 192 MiB of the GPU.",
        at_least=0,
        at_most=256,
    )


@dataclass(frozen=True, kw_only=True)
class LRScheduler:
    """The learning rate: a linear warm-up, then a stable stretch, then a decay."""

    warmup_steps: int = key(200, "Steps of warm-up.", at_least=0)
    total_steps: int | None = key(
        None,
        "Length of the schedule, if that is not training.steps. Later steps keep its last rate.",
        at_least=1,
    )
    decay_ratio: float | None = key(
        None,
        "Share of the schedule that decays; the rest is stable. Default: all after warm-up.",
        at_least=0,
        at_most=1,
    )
    decay_type: Literal["linear", "sqrt", "cosine"] = key("linear", "Shape of the decay.")
    min_lr_factor: float = key(
        0.0, "The rate that the decay heads for, as a share of the peak.", at_least=0, at_most=1
    )


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    """The layout. It changes speed and memory, and never the model that is trained."""

    data_parallel_replicate_degree: int = key(
        1, "Copies of the weights: plain replication, or HSDP when also sharding.", at_least=1
    )
    data_parallel_shard_degree: int = key(
        -1, "FSDP degree; -1 takes the ranks that the other degrees leave.", at_least=-1
    )
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = key(
        "default",
        "Whether FSDP frees gathered weights after the forward. By default it does, except in a "
        "pipeline.",
    )
    fsdp_reduce_scatter: Literal["microbatch", "step", "auto"] = key(
        "auto",
        "How often FSDP reduces gradients. With step, each rank keeps and sums unsharded gradients "
        "until the step ends, as a pipeline always does. auto is step where that is estimated to "
        "fit the device.",
    )
    fsdp_kept_blocks: int = key(
        0,
        "Blocks whose weights FSDP gathers only once a step, and keeps until the step ends. With "
        "any, it keeps the embedding and the output layer too. auto is as many as are estimated "
        "to fit the device.",
        at_least=0,
        auto=0,
    )
    tensor_parallel_degree: int = key(1, "Ranks that split each matmul.", at_least=1)
    sequence_parallel: bool = key(
        True, "Under tensor parallelism, also split the tokens between the matmuls."
    )
    fold_batch_sequence: bool = key(
        True, "Keep activations as [batch*seq, dim], so that collectives run on dim 0."
    )
    disable_loss_parallel: bool = key(
        False, "Gather the logits on each tensor-parallel rank instead of splitting the loss."
    )
    enable_async_tensor_parallel: bool = key(
        False, "Overlap tensor-parallel collectives with their matmuls. Needs compile.enable."
    )
    overlap: Literal["auto", "none", "reorder", "halves"] = key(
        "auto",
        "Hide tensor and expert parallelism's collectives behind matmuls, in compiled blocks. "
        "reorder hides most of the backward's. halves also hides the forward's, by running two "
        "halves of each microbatch in turn. auto is reorder where Inductor compiles the blocks, "
        "except under context parallelism.",
    )
    context_parallel_degree: int = key(1, "Ranks that split each sample's tokens.", at_least=1)
    expert_parallel_degree: int = key(
        1,
        "Ranks that split each layer's experts. It takes no ranks of its own: it divides the "
        "product of the FSDP, context and tensor degrees.",
        at_least=1,
    )
    pipeline_parallel_degree: int = key(1, "Ranks that split the layers.", at_least=1)
    pipeline_parallel_schedule: Literal[
        "GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble"
    ] = key(
        "1F1B",
        "The pipeline's schedule. GPipe and 1F1B give a rank one stage, and the others two by "
        "default.",
    )
    pipeline_parallel_microbatch_size: int = key(
        1, "Samples in a microbatch. A local batch is one run of the schedule.", at_least=1
    )
    pipeline_parallel_layers_per_stage: int | None = key(
        None, "Sets the number of stages: about this many layers each.", at_least=1
    )
    pipeline_parallel_first_stage_less_layers: int | None = key(
        None, "How many layers the embedding counts as. Default: its share of compute.", at_least=0
    )
    pipeline_parallel_last_stage_less_layers: int | None = key(
        None, "How many layers the output counts as. Default: its share of compute.", at_least=0
    )
    pipeline_parallel_split_points: tuple[str, ...] = key(
        (), "The first module of each stage after the first, such as layers.8."
    )
    module_fqns_per_model_part: tuple[tuple[str, ...], ...] = key(
        (), "Each stage's modules in full, from tok_embeddings, layers.N, norm and output."
    )

    @property
    def zero_bubble(self) -> bool:
        """Whether the schedule splits each backward: for the inputs, then for the weights."""
        return self.pipeline_parallel_degree > 1 and "ZeroBubble" in self.pipeline_parallel_schedule

    @property
    def fsdp_shards(self) -> int:
        """How many ranks shard a dense weight with FSDP. Context-parallel ranks do so too."""
        return self.data_parallel_shard_degree * self.context_parallel_degree

    @property
    def expert_shards(self) -> int:
        """How many ranks shard the experts that one expert-parallel rank has, with FSDP."""
        return self.fsdp_shards * self.tensor_parallel_degree // self.expert_parallel_degree

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        """The degrees along the axes of ranks, from the outermost."""
        return (
            self.pipeline_parallel_degree,
            self.data_parallel_replicate_degree,
            self.data_parallel_shard_degree,
            self.context_parallel_degree,
            self.tensor_parallel_degree,
        )

    @property
    def token_shards(self) -> int:
        """How many ranks split the tokens between the matmuls: 1 without sequence parallelism."""
        return self.tensor_parallel_degree if self.sequence_parallel else 1

    @property
    def needs_compiled_blocks(self) -> bool:
        """Whether some overlap is asked for that only the compiler can give."""
        return self.enable_async_tensor_parallel or self.overlap in ("reorder", "halves")

    @property
    def microbatch_pieces(self) -> int:
        """How many pieces of a microbatch a block runs on, one after the other."""
        return 2 if self.overlap == "halves" else 1

    @property
    def reshards(self) -> bool:
        """Whether FSDP frees a module's gathered weights between its forward and its backward."""
        default = self.pipeline_parallel_degree == 1  # a pipeline would gather for each microbatch
        return {"always": True, "never": False}.get(self.fsdp_reshard_after_forward, default)


@dataclass(frozen=True, kw_only=True)
class ActivationCheckpoint:
    """Recomputing activations in the backward instead of keeping them."""

    mode: Literal["none", "selective", "full", "auto"] = key(
        "none",
        "Which blocks are recomputed: all with full, those of selective_ac_option with selective, "
        "and with auto as few as are estimated to fit the device.",
    )
    selective_ac_option: str = key(
        "2",
        'For selective: "N" recomputes every N-th block, "K/N" K of every N blocks, and "op" the '
        "cheap ops of all blocks.",
    )

    @property
    def by_op(self) -> bool:
        return self.mode == "selective" and self.selective_ac_option.lower() == "op"

    def covers(self, layer: int) -> bool:
        """Tell whether this block is recomputed. `estimate.fit_recompute` resolves auto first."""
        if self.mode != "selective" or self.by_op:
            return self.mode != "none"
        some, _, every = self.selective_ac_option.rpartition("/")
        return (layer + 1) * int(some or 1) % int(every) < int(some or 1)


@dataclass(frozen=True, kw_only=True)
class Compile:
    """torch.compile."""

    enable: bool = key(
        False,
        "Compile the parts that compile.components lists, with torch.compile. auto does so on a "
        "GPU, if the run is estimated to be long enough to repay it.",
        auto=True,
    )
    components: tuple[Literal["model", "loss", "optimizer"], ...] = key(
        ("model", "loss", "optimizer"),
        "The parts that compile.enable compiles. The model is compiled block by block.",
    )
    backend: str = key("inductor", "torch.compile's backend.")
    cuda_graphs: bool | Literal["auto"] = key(
        False,
        "Replay the step from CUDA graphs, for a job whose kernels take longer to launch than "
        "to run. auto does so in a compiled job on GPUs, if its other settings allow.",
    )

    def covers(self, component: str) -> bool:
        return bool(self.enable) and component in self.components


@dataclass(frozen=True, kw_only=True)
class Fp8:
    """FP8 matmuls: Transformer Engine's in a TE block, and torchao's in the native one."""

    enable: bool = key(False, "Run the blocks' matmuls in FP8. Validation stays in BF16.")
    recipe: Literal["auto", "delayed", "current", "block", "mxfp8", "rowwise"] = key(
        "auto",
        "How scales are chosen. auto is delayed in a TE block, and current in the native one or "
        "from model.init = identity. "
        "rowwise is for the native block. mxfp8 needs Blackwell, and has never been run.",
    )
    format: Literal["auto", "hybrid", "e4m3"] = key(
        "auto",
        "The FP8 number format. hybrid keeps gradients in e5m2, and all else in e4m3. auto is "
        "hybrid for delayed and current scaling.",
    )
    amax_history_len: int = key(
        1024, "Delayed scaling: passes whose maxima are remembered.", at_least=1, at_most=2**16
    )
    amax_algorithm: Literal["max", "most_recent"] = key(
        "max", "Delayed scaling: which remembered maximum sets the scale."
    )
    margin: int = key(
        0,
        "Delayed scaling: powers of two of headroom above the remembered maximum.",
        at_least=0,
        at_most=16,
    )
    first_layers_bf16: int = key(0, "Blocks at the start that stay in BF16.", at_least=0)
    last_layers_bf16: int = key(0, "Blocks at the end that stay in BF16.", at_least=0)
    output: bool = key(False, "Run the output layer in FP8 too, with current scaling.")
    attention: Literal["off", "dpa", "mha"] = key(
        "off",
        "dpa runs attention's own matmuls in FP8. mha also hands its result on in FP8, which "
        "Transformer Engine can do with delayed scaling only; otherwise it equals dpa.",
    )
    attention_backward: Literal["bf16", "fp8"] = key(
        "bf16", "Precision of FP8 attention's backward. bf16 is the faster on an H100."
    )
    params: bool = key(
        False, "Hold and all-gather the blocks' weights in FP8. The masters stay in fp32."
    )
    where_possible: tuple[Literal["output", "params"], ...] = key(
        (),
        "Turn on each of these keys of [fp8] that is not set, if the job can use it. The log says "
        "which stay off.",
    )
    skip_modules: tuple[str, ...] = key(
        (), "Native block: linear layers whose names contain one of these stay in BF16."
    )
    emulate: bool = key(False, "Native block: round as FP8 would, without FP8 hardware. Slow.")

    def covers(self, layer: int, n_layers: int) -> bool:
        return self.enable and self.first_layers_bf16 <= layer < n_layers - self.last_layers_bf16


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Saving, resuming, and starting from other weights."""

    enable: bool = key(True, "Save checkpoints, and resume from the latest when started again.")
    folder: str = key(
        "checkpoint",
        "The checkpoints' folder, inside job.dump_folder, or an s3:// or gs:// URL. All ranks must "
        "see it.",
    )
    interval: int = key(500, "Steps between saves. The last step is saved too.", at_least=1)
    interval_seconds: float | None = key(
        None, "Also save when this long has passed since the start or the last save.", above=0
    )
    keep_latest_k: int = key(
        10,
        "How many checkpoints to keep; 0 keeps all. A finished run's last one stays too, as does "
        "the last one from before a spike or a divergence.",
        at_least=0,
    )
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = key(
        "disabled",
        "async copies the state to host memory and writes it while training goes on. Pinned "
        "memory makes that copy from a GPU faster.",
    )
    load_step: int = key(
        -1, "The step to resume from; -1 is the latest. Later ones are set aside.", at_least=-1
    )
    initial_load_path: str | None = key(
        None, "A checkpoint, Hugging Face folder or Hub name to start from, until the run saves."
    )
    initial_load_required: bool = key(
        False, "Refuse to start from random weights. Configs for tuning set this."
    )
    initial_load_model_only: bool = key(
        True,
        "Take only the weights of checkpoint.initial_load_path. With this off, the run also takes "
        "its settings, optimizer, step and place in the data.",
    )
    initial_load_in_hf: bool = key(
        False,
        "Start from the Hugging Face weights in model.hf_assets_path. A Hugging Face model in "
        "checkpoint.initial_load_path is recognised without this.",
    )
    base_path: str | None = key(
        None,
        "Where the base model is now, if it has moved. A run with frozen weights, or a PEFT "
        "adapter, reads those weights from there.",
    )
    last_save_model_only: bool = key(
        False, "The last step's checkpoint has only the weights, so it cannot be resumed."
    )
    export_dtype: Literal["float32", "bfloat16", "float16"] = key(
        "float32", "Precision of the weights that checkpoint.last_save_model_only saves."
    )
    allow_data_change: bool = key(
        False,
        "Resume although the data changed. Each dataset that stays goes on from its place, unless "
        "debug.seed or training.seq_len changed too.",
    )
    allow_model_change: bool = key(
        False, "Resume although a key of [model], such as RoPE's, changes what the weights compute."
    )
    allow_optimizer_change: bool = key(
        False, "Resume with another optimizer. A moment that the checkpoint lacks starts at zero."
    )
    allow_tokenizer_change: bool = key(
        False, "Load weights that were trained with another tokenizer. Data starts over."
    )


@dataclass(frozen=True, kw_only=True)
class Validation:
    """The loss on data that is not trained on, and scores on lm-eval's tasks."""

    enable: bool = key(False, "Validate every validation.freq steps, and after the last.")
    dataset_path: str | None = key(
        None, "File, folder or glob to validate on. Default: the training data's held-out part."
    )
    datasets: tuple[str, ...] = key(
        (),
        "Several datasets to validate on, each as PATH or NAME=PATH, and each logged as "
        "val_loss/NAME.",
    )
    freq: int = key(100, "Steps between validations.", at_least=1)
    at_start: bool = key(False, "Also validate before the first step, as step 0.")
    steps: int = key(
        -1, "Batches of each dataset to validate on, spread evenly; -1 is all.", at_least=-1
    )
    seq_len: int | None = key(None, "Tokens in a sample. Default: training.seq_len.", at_least=1)
    local_batch_size: int | None = key(
        None,
        "Samples of a batch on each data-parallel rank. By default a batch is as large as a "
        "training step's, so validation.steps covers the same samples on any layout.",
        at_least=1,
    )
    tasks: tuple[str, ...] = key(
        (),
        "lm-eval's tasks to score every validation.freq steps and after the last, with or without "
        "validation.enable. Each metric is logged as task/TASK/METRIC. Needs the lm-eval package.",
    )
    task_path: str | None = key(None, "A folder with the YAML files of your own tasks.")
    task_limit: int | None = key(None, "Score only each task's first items.", at_least=1)
    task_shots: int | None = key(None, "Examples in a prompt. Default: the task's.", at_least=0)
    task_chat: bool = key(False, "Put the tasks' prompts in the chat template.")

    @property
    def is_on(self) -> bool:
        return self.enable or bool(self.tasks)

    @property
    def paths(self) -> dict[str, str]:
        """Give the datasets to validate on by their names. A lone dataset_path has none."""
        return {"": self.dataset_path} if self.dataset_path else by_name(self.datasets)


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The console line, metrics.jsonl and TensorBoard."""

    log_freq: int = key(10, "Steps between logged steps.", at_least=1)
    layer_norms: bool = key(False, "Also log each layer's gradient norm and weight norm.")
    enable_tensorboard: bool = key(False, "Also write TensorBoard events.")
    save_tb_folder: str = key("tb", "The folder of TensorBoard's events, inside job.dump_folder.")
    enable_wandb: bool = key(False, "Also log to Weights & Biases. Needs the wandb package.")
    save_for_all_ranks: bool = key(False, "Every rank writes TensorBoard events, not only rank 0.")
    disable_color_printing: bool = key(False, "No colour, even on a terminal.")


@dataclass(frozen=True, kw_only=True)
class Profiling:
    """Traces and memory snapshots, one file for each rank."""

    enable_profiling: bool = key(False, "Write torch.profiler traces.")
    save_traces_folder: str = key("profile_traces", "The traces' folder, inside job.dump_folder.")
    profile_freq: int = key(10, "Steps between traces, and between snapshots.", at_least=1)
    profiler_active: int = key(1, "Steps in a trace.", at_least=1)
    profiler_warmup: int = key(3, "Steps that the profiler runs for before a trace.", at_least=0)
    enable_memory_snapshot: bool = key(
        False, "Write snapshots of the GPU allocator, also when memory runs out."
    )
    save_memory_snapshot_folder: str = key(
        "memory_snapshot", "The snapshots' folder, inside job.dump_folder."
    )


@dataclass(frozen=True, kw_only=True)
class Debug:
    """Reproducibility."""

    seed: int = key(
        0,
        "Decides the initial weights, the order of the data, and torch's random numbers.",
        at_least=0,
        below=2**63,
    )
    deterministic: bool = key(False, "Use only deterministic kernels, which are slower on a GPU.")


@dataclass(frozen=True)
class Tuning:
    """The settings that freeze weights, add adapters, or change how frozen weights are held."""

    lora: Lora = field(default_factory=Lora)
    freeze: tuple[str, ...] = ()
    fp8_storage: bool = False
    fp8: Fp8 = field(default_factory=Fp8)


PLAIN = Tuning()  # the model as its code makes it


@dataclass(frozen=True, kw_only=True)
class Config:
    """A resolved and checked config. Get one from `load_config`."""

    job: Job
    model: Model
    lora: Lora
    training: Training
    data: Data
    optimizer: Optimizer
    lr_scheduler: LRScheduler
    parallelism: Parallelism
    activation_checkpoint: ActivationCheckpoint
    compile: Compile
    fp8: Fp8
    checkpoint: Checkpoint
    validation: Validation
    metrics: Metrics
    profiling: Profiling
    comm: Comm
    debug: Debug

    @property
    def freezes(self) -> bool:
        """Whether the settings freeze any weight. A fork's model may also do so by itself."""
        return bool(self.lora.rank or self.training.freeze)

    @property
    def tuning(self) -> Tuning:
        fp8_storage = self.training.frozen_dtype == "float8"
        if not (self.freezes or fp8_storage):
            return PLAIN
        return Tuning(self.lora, self.training.freeze, fp8_storage, self.fp8)

    @property
    def data_parallel_degree(self) -> int:
        layout = self.parallelism
        return layout.data_parallel_replicate_degree * layout.data_parallel_shard_degree

    @property
    def accumulates(self) -> bool:
        """Whether a rank adds up the gradients of several microbatches in a step."""
        return self.training.global_batch_size > self.microbatch_size * self.data_parallel_degree

    @property
    def compiles_blocks(self) -> bool:
        """Whether each block is one compiled graph. TE's blocks never are."""
        return self.compile.covers("model") and self.model.block == "native"

    @property
    def overlap(self) -> str:
        """What parallelism.overlap comes to. It may change when compile.enable is resolved."""
        layout = self.parallelism
        if layout.overlap != "auto":
            return layout.overlap
        splits = layout.tensor_parallel_degree * layout.expert_parallel_degree > 1
        by_inductor = self.compiles_blocks and self.compile.backend == "inductor"
        gains = splits and by_inductor and layout.context_parallel_degree == 1
        return "reorder" if gains else "none"

    @property
    def regathers(self) -> bool:
        """Whether a block's backward gathers context parallelism's keys and values again.

        Only the compiler starts that gather early enough to hide it.
        """
        return self.parallelism.context_parallel_degree > 1 and self.compiles_blocks

    def regathers_inputs(self, in_fp8: bool) -> bool:
        """Whether a native block's backward gathers its tensor-parallel regions' inputs again.

        In FP8 the compiler keeps their transposed copies in any case.
        """
        return self.overlap != "none" and self.parallelism.token_shards > 1 and not in_fp8

    @property
    def microbatch_size(self) -> int:
        """Samples that go through the model together."""
        if self.parallelism.pipeline_parallel_degree > 1:
            return self.parallelism.pipeline_parallel_microbatch_size
        return self.training.local_batch_size

    @property
    def needs_varlen(self) -> bool:
        """Whether some attention is not plainly causal."""
        return self.training.document_mask or bool(self.model.sliding_window)

    @property
    def checkpoint_folder(self) -> Location:
        return within(self.job.dump_folder, self.checkpoint.folder)

    def validates(self, step: int) -> bool:
        return self.validation.is_on and (
            step % self.validation.freq == 0 or step == self.training.steps
        )

    @property
    def initial_load_path(self) -> str | None:
        assets = self.model.hf_assets_path if self.checkpoint.initial_load_in_hf else None
        return self.checkpoint.initial_load_path or assets

    @property
    def validation_seq_len(self) -> int:
        return self.validation.seq_len or self.training.seq_len

    @property
    def validation_local_batch_size(self) -> int:
        return self.validation.local_batch_size or self.microbatch_size

    @property
    def validation_samples(self) -> int | None:
        """The most samples that a validation reads, or None for all of them."""
        if self.validation.steps == -1:
            return None
        if self.validation.local_batch_size is None:
            return self.validation.steps * self.training.global_batch_size
        return self.validation.steps * self.validation.local_batch_size * self.data_parallel_degree


KEYS = {key.name: key for key in keys_of(Config)}
DEFAULTS = {name: key.default for name, key in KEYS.items() if key.default is not FROM_FLAVOR}
SHAPE_KEYS = tuple(key.name for key in keys_of(Model) if key.default is FROM_FLAVOR)
SIZE_KEYS = ("architecture", *(x for x in SHAPE_KEYS if not x.startswith(("rope_", "norm_"))))
PATH_KEYS = {
    *(name for name in KEYS if name.endswith(("_path", "folder"))),
    *("training.dataset", "data.mixture", "data.chat_template", "validation.datasets"),
    "validation.tasks",
}
URL_KEYS = {  # those of them that may name object storage
    *("checkpoint.folder", "checkpoint.initial_load_path", "checkpoint.base_path"),
    *("model.hf_assets_path", "model.tokenizer_path"),
    *("training.dataset_path", "data.mixture", "validation.dataset_path", "validation.datasets"),
}


def key_named(name: str) -> Key | None:
    """Find a key of the schema, or one of a family's own, for which it imports that family."""
    family = family_in(name)
    return own_keys(family).get(name) if family else KEYS.get(name)


def make_shape(values: dict[str, Any], prefix: str = "") -> Model:
    """Make a `Model`, or its family's subclass of that, from values under dotted names."""
    family = family_named(values.get(f"{prefix}architecture", Model.architecture))
    return fill(family.shape if family and family.shape else Model, values, prefix)


def with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Add the defaults to the values that the user gave, all under dotted names."""
    # This is the last place that knows which keys the user set.
    wanted = given.get("fp8.where_possible", ())
    unset = tuple(name for name in wanted if f"fp8.{name}" not in given)
    return DEFAULTS | given | {"fp8.where_possible": unset}
