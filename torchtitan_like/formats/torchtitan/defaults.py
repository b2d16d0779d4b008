"""Where a config is silent, our default holds. This says where torchtitan's would have differed."""

from torchtitan_like.config.families import FAMILIES
from torchtitan_like.config.values import as_toml
from torchtitan_like.formats.torchtitan.keys import JULY, V010, V022
from torchtitan_like.formats.torchtitan.layers import Layers


def differences(layers: Layers, version: int) -> list[str]:
    """List the defaults that differ and that matter to this run."""
    july, latest = version == JULY, version == V022
    saves, validates = layers["checkpoint.enable"], layers["validation.enable"]
    pipeline = layers["parallelism.pipeline_parallel_degree"] > 1
    flavor = layers["model.flavor"].lower()
    is_sparse = any(word in flavor for word in ("moe", "b-a")) or layers["model.name"] == "gpt_oss"
    no_data = not (layers["training.dataset_path"] or layers["data.mixture"])
    rows = [  # our key, torchtitan's default, and whether it applies
        ("job.dump_folder", '"./torchtitan/outputs"', not latest),
        ("model.tokenizer_path", "a tokenizer in its tree", "model.hf_assets_path" not in layers),
        ("training.dataset", '"c4_mini"' if july else '"c4_test"', no_data),
        ("model.balance", '"bias"', is_sparse),
        ("training.mixed_precision_param", '"bfloat16"', True),
        ("optimizer.implementation", '"foreach"', july),
        ("parallelism.pipeline_parallel_microbatch_size", "a microbatch a rank", pipeline and july),
        ("parallelism.pipeline_parallel_first_stage_less_layers", "1", pipeline and latest),
        ("parallelism.pipeline_parallel_last_stage_less_layers", "1", pipeline and latest),
        ("activation_checkpoint.mode", '"selective"', True),
        (
            "compile.components",
            '["model"]' if version < V010 else '["model", "loss"]',
            layers["compile.enable"],
        ),
        ("checkpoint.enable", "false", True),
        ("checkpoint.keep_latest_k", "0, which keeps all", saves and july),
        ("checkpoint.last_save_model_only", "true", saves and latest),
        ("validation.dataset_path", '"c4_validation"', validates),
        ("validation.freq", "10", validates),
        ("validation.local_batch_size", "8", validates),
        ("validation.seq_len", "2048", validates),
        ("comm.init_timeout_seconds", "300", True),
        ("comm.train_timeout_seconds", "100", True),
        ("debug.seed", "a new one for each run", True),
    ]
    lines = [
        f"{name} is {'unset' if layers[name] is None else as_toml(layers[name])} (there: {theirs})"
        for name, theirs, applies in rows
        if applies and name not in layers
    ]
    if layers["checkpoint.initial_load_path"] and not (saves and "checkpoint.enable" in layers):
        lines.append("checkpoint.initial_load_path is loaded (there: only with checkpoint.enable)")
    return lines + ([] if latest else _flavor_differences(layers, july))


def _flavor_differences(layers: Layers, july: bool) -> list[str]:
    flavor = layers["model.flavor"].lower()
    if layers["model.name"] in FAMILIES and flavor != "hf":
        return [
            "model.flavor has the shape of docs/families.md, and masks documents only with "
            "training.document_mask (there: a shape and a mask of its own)"
        ]
    if layers["model.name"] != "llama3" or flavor == "hf":
        return []
    rows = [
        ("model.rope_scaling_factor", "1, no scaling", True),
        ("model.vocab_size", "the tokenizer's", True),
        ("model.n_layers", "8", july and flavor == "debugmodel"),
    ]
    return [
        f"{name} is the flavor's, as in v0.2.2 (there: {theirs})"
        for name, theirs, applies in rows
        if applies and name not in layers
    ]
