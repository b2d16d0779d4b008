"""Every layout trains the same model as one process. All of these go through `train.train`.

`scripts/test.sh parity` runs this on a fork's model, with the fork's own flags. So nothing is
patched into these jobs: keys alone decide what they train.
"""

import os
from functools import cache
from itertools import product

import pytest

from tests.chats import conversations, write_records
from tests.support import (
    Case,
    assert_ran,
    assert_same_training,
    keys,
    launch,
    small_job,
    write_documents,
)

pytestmark = pytest.mark.slow

IS_FORKS_CHECK = "PARITY_FLAGS" in os.environ
FORKS_FLAGS = [flag for flag in os.environ.get("PARITY_FLAGS", "").splitlines() if flag]
VALIDATE = keys(
    validation__enable=True,
    validation__freq=2,
    validation__seq_len=24,  # not the training length, and 13 samples: no layout divides them
    data__holdout_fraction=0.055,
)
COMPILE_ALL = keys(compile__enable=True, compile__backend="aot_eager")
COMPILE = COMPILE_ALL | keys(compile__components="model,loss")  # the update only sees flat shards
COMPILE_BLOCKS = COMPILE_ALL | keys(compile__components="model")
COMPILE_UPDATE = COMPILE_ALL | keys(compile__components="optimizer")
TRACED = COMPILE | keys(compile__backend="eager")
BY_OP = keys(recompute="selective", activation_checkpoint__selective_ac_option="op")
OFFLOAD = keys(optimizer__offload="cpu")
PREFETCH = OFFLOAD | keys(optimizer__offload_prefetch=7)
ONCE = keys(parallelism__fsdp_reduce_scatter="step")
WHOLE_LOGITS = keys(parallelism__disable_loss_parallel=True)

THIRDS = keys(model__dim=48, model__n_heads=6, model__n_kv_heads=3, training__seq_len=36)
THIRDS |= keys(training__global_batch_size=12, batch=12)
SPARSE = keys(model__n_experts=12, model__experts_per_token=3, model__expert_ffn_dim=24)
SPARSE |= keys(training__steps=2)
SPARSE |= keys(optimizer__eps=1e-4)  # an expert with few tokens has gradients near zero
AUX = SPARSE | keys(model__aux_loss_weight=0.1)
BIAS = SPARSE | keys(model__balance="bias", model__bias_rate=0.01, model__router_scores="sigmoid")
BIAS |= keys(model__n_shared_experts=1, model__dense_layers=0)
MUON = keys(optimizer__name="Muon", optimizer__lr=2e-3)
DOCUMENTS = keys(training__document_mask=True, data__eos_id=0)
CHAT = keys(data__chat_template="chatml.jinja", training__seq_len=192, data__overlong="cut")

# What is trained. One process runs each of these, and every layout is compared with that.
JOBS = {
    "base": VALIDATE,
    "clipped": keys(training__max_norm=0.01),
    "tied": keys(model__tie_embeddings=True, training__max_norm=0.01) | VALIDATE,
    "vocab257": keys(model__vocab_size=257),
    "tied257": keys(model__vocab_size=257, model__tie_embeddings=True),
    "seq33": keys(training__seq_len=33),
    "documents": DOCUMENTS | VALIDATE,
    "chat": CHAT | VALIDATE | keys(validation__seq_len=160, training__loss_chunk_tokens=512),
    "options": keys(
        model__qk_norm=True,
        model__qkv_bias=True,
        model__sliding_window=5,
        model__window_layers=1,
        model__rope_scaling="yarn",
        optimizer__eps=1e-4,
        training__document_mask=True,
        data__eos_id=0,
    ),
    "biases": keys(
        model__qkv_bias=True, model__wo_bias=True, model__ffn_bias=True, optimizer__eps=1e-4
    ),
    "thirds": THIRDS | VALIDATE | keys(model__n_layers=7),
    "aux": AUX | DOCUMENTS | VALIDATE,
    "bias": BIAS | VALIDATE,
    "aux-thirds": AUX | THIRDS,
    "bias-thirds": BIAS | THIRDS | keys(debug__seed=1),  # at 0, a token is too near a tie
    "aux-chat": AUX | CHAT,
    "muon": MUON | keys(model__tie_embeddings=True, training__max_norm=0.5),
    "muon-thirds": MUON | THIRDS,
    "aux-muon": AUX | MUON | keys(model__n_shared_experts=1),
}

INTERLEAVED, ZERO_BUBBLE, V_SHAPE = "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble"

# ranks -> name -> (job, layout). FSDP takes the ranks that the other degrees leave.
LAYOUTS = {
    1: {
        "accumulate": ("base", keys(batch=2)),
        "unfolded": ("base", keys(fold=False)),
        "one-chunk": ("base", keys(training__loss_chunk_tokens=4096)),
        "recompute-full": ("base", keys(recompute="full")),
        "recompute-layers": ("base", keys(recompute="selective")),
        "recompute-op": ("base", BY_OP),
        "foreach": ("clipped", keys(optimizer__implementation="foreach")),
        "for-loop": ("clipped", keys(optimizer__implementation="for-loop")),
        "offload": ("clipped", OFFLOAD | keys(batch=2)),
        "offload-compile": ("tied", OFFLOAD | COMPILE_UPDATE),
        "offload-everything": ("tied", keys(training__enable_cpu_offload=True, batch=2)),
        "options-offload": ("options", OFFLOAD | keys(batch=2, recompute="full")),
        "compile": ("tied", COMPILE_ALL | keys(batch=4)),
    },
    2: {
        "fsdp": ("base", keys(batch=4)),
        "fsdp-accumulate": ("tied", keys(batch=1)),
        "fsdp-once": ("tied", ONCE | keys(batch=1)),
        "fsdp-kept": ("base", keys(batch=2, parallelism__fsdp_reshard_after_forward="never")),
        "replicas": ("base", keys(replicate=2, batch=4)),
        "replicas-accumulate": ("clipped", keys(replicate=2, batch=2)),
        "tp": ("base", keys(tp=2)),
        "tp-unfolded": ("clipped", keys(tp=2, fold=False)),
        "tp-plain": ("tied", keys(tp=2, sp=False)),
        "tp-plain-unfolded": ("seq33", keys(tp=2, sp=False, fold=False)),
        "tp-seq33": ("seq33", keys(tp=2)),
        "tp-whole-logits": ("vocab257", keys(tp=2) | WHOLE_LOGITS),
        "tp-vocab257": ("vocab257", keys(tp=2, batch=4)),
        "tp-recompute-op": ("clipped", keys(tp=2) | BY_OP),
        "tp-compile-recompute": ("vocab257", keys(tp=2, recompute="full") | COMPILE),
        "tp-traced": ("vocab257", keys(tp=2) | TRACED),
        "tp-plain-traced": ("vocab257", keys(tp=2, sp=False) | WHOLE_LOGITS | TRACED),
        "tp-halves": ("documents", keys(tp=2, overlap="halves") | TRACED),
        "tp-biases": ("biases", keys(tp=2)),
        "tp-plain-biases": ("biases", keys(tp=2, sp=False)),
        "pp-documents": ("documents", keys(pp=2, microbatch=2, recompute="full")),
        "fsdp-documents": ("documents", keys(batch=2) | OFFLOAD),
        "tp-documents": ("documents", keys(tp=2, fold=False) | BY_OP),
        "pp-v-shape-documents": ("documents", keys(pp=2, schedule=V_SHAPE, batch=4)),
        "pp-gpipe-documents": ("documents", keys(pp=2, schedule="GPipe", microbatch=4)),
        "pp-zero-bubble-options": ("options", keys(pp=2, schedule=ZERO_BUBBLE)),
        "cp-compile-options": ("options", keys(cp=2) | COMPILE_BLOCKS),
        "tp-plain-options": ("options", keys(tp=2, sp=False)),
        "fsdp-chat": ("chat", keys(batch=2)),
        "tp-chat": ("chat", keys(tp=2)),
        "cp-chat": ("chat", keys(cp=2, batch=4)),
        "pp-chat": ("chat", keys(pp=2, schedule=INTERLEAVED, microbatch=2)),
        "cp": ("base", keys(cp=2)),
        "cp-traced": ("clipped", keys(cp=2) | COMPILE_ALL | keys(compile__backend="eager")),
        "cp-unfolded": ("chat", keys(cp=2, fold=False, batch=4)),
        "pp-4x1": ("clipped", keys(pp=2, microbatch=2)),
        "pp-2x2": ("clipped", keys(pp=2, microbatch=2, batch=4)),
        "pp-gpipe": ("tied", keys(pp=2, schedule="GPipe", fold=False)),
        "pp-interleaved": ("tied", keys(pp=2, schedule=INTERLEAVED, batch=4)),
        "pp-zero-bubble": (
            "base",
            keys(pp=2, microbatch=2, schedule=ZERO_BUBBLE, recompute="full"),
        ),
        "pp-v-shape": ("tied", keys(pp=2, schedule=V_SHAPE, batch=4)),
        "pp-v-shape-compile": ("clipped", keys(pp=2, schedule=V_SHAPE) | COMPILE),
        "offload-fsdp": ("tied", PREFETCH | keys(batch=1)),
        "offload-pp": ("clipped", OFFLOAD | keys(pp=2, batch=2)),
        "offload-v-shape": ("tied", OFFLOAD | keys(pp=2, batch=2, schedule=V_SHAPE)),
        "offload-everything-fsdp": ("clipped", keys(training__enable_cpu_offload=True, batch=2)),
        "pp-bare-output": ("base", keys(pp=2, parallelism__pipeline_parallel_split_points="norm")),
    },
    3: {
        "fsdp3": ("thirds", keys(batch=2)),
        "tp3": ("thirds", keys(tp=3, batch=6)),
        "cp3": ("thirds", keys(cp=3, batch=12)),
        "pp3": ("thirds", keys(pp=3, schedule=INTERLEAVED, batch=6)),
    },
    4: {
        "hsdp": ("base", keys(replicate=2, batch=2)),
        "hsdp-once": ("chat", ONCE | keys(replicate=2, batch=1)),
        "fsdp-tp-once": ("vocab257", ONCE | OFFLOAD | keys(tp=2, batch=2)),
        "hsdp-accumulate": ("chat", keys(replicate=2, batch=1)),
        "fsdp-tp": ("tied257", keys(tp=2, batch=2)),
        "fsdp-tp-compile-op": ("clipped", keys(tp=2, batch=4, fold=False) | COMPILE | BY_OP),
        "replicas-tp": ("vocab257", keys(replicate=2, tp=2, batch=4, sp=False)),
        "tp-cp": ("base", keys(tp=2, cp=2, recompute="full")),
        "tp-cp-documents": ("documents", keys(tp=2, cp=2, batch=4)),
        "tp-cp-chat": ("chat", keys(tp=2, cp=2)),
        "hsdp-documents": ("documents", keys(replicate=2, batch=1)),
        "fsdp-tp-options": ("options", keys(tp=2, batch=4)),
        "tp-pp": ("clipped", keys(tp=2, pp=2, microbatch=2)),
        "tp-pp-zero-bubble": (
            "tied257",
            keys(tp=2, pp=2, microbatch=2, schedule=ZERO_BUBBLE, fold=False),
        ),
        "fsdp-pp": ("chat", keys(pp=2, batch=2)),
        "fsdp-pp-v-shape": ("tied", keys(pp=2, schedule=V_SHAPE, batch=4)),
        "cp-pp-compile": ("clipped", keys(cp=2, pp=2, microbatch=4) | COMPILE_BLOCKS),
        "offload-hsdp": ("clipped", PREFETCH | keys(replicate=2, batch=1)),
        "offload-tp-cp": ("tied257", OFFLOAD | keys(tp=2, cp=2, batch=2)),
        "pp4": ("tied", keys(pp=4)),
    },
    6: {
        "fsdp2-tp3": ("thirds", keys(tp=3, batch=3, fold=False) | WHOLE_LOGITS),
        "hsdp2x3": ("thirds", keys(replicate=2, batch=1)),
    },
    8: {
        "fsdp-tp-pp": ("tied", keys(tp=2, pp=2, batch=4)),
        "fsdp-tp-pp-unfolded": (
            "vocab257",
            keys(tp=2, pp=2, batch=2, fold=False, schedule=INTERLEAVED),
        ),
        "hsdp-pp": ("clipped", keys(replicate=2, pp=2, batch=2, schedule=ZERO_BUBBLE)),
        "fsdp-cp-tp": ("chat", keys(cp=2, tp=2, batch=2)),
        "cp-tp-pp": ("base", keys(cp=2, tp=2, pp=2, microbatch=2, recompute="selective")),
    },
}

# These run with each kind of balance.
EXPERT_LAYOUTS = {
    1: {"accumulate-recompute": keys(batch=2, recompute="full")},
    2: {
        "fsdp": keys(batch=2),
        "tp": keys(tp=2),
        "pp-zero-bubble": keys(pp=2, microbatch=4, schedule=ZERO_BUBBLE, recompute="full"),
        "ep2": keys(ep=2, batch=4),
        "ep2-tp": keys(ep=2, tp=2, fold=False),
        "ep2-cp": keys(ep=2, cp=2, batch=4) | BY_OP,
        "ep2-offload": keys(ep=2, batch=2, recompute="full") | OFFLOAD,
    },
    3: {"ep3": keys(ep=3, batch=2), "ep3-tp": keys(ep=3, tp=3), "ep3-cp": keys(ep=3, cp=3)},
    4: {
        "ep4": keys(ep=4, batch=1),
        "ep4-tp": keys(ep=4, tp=2, batch=4),
        "ep4-cp-tp": keys(ep=4, tp=2, cp=2),
        "ep2-fsdp": keys(ep=2, batch=2),
        "ep2-replicas": keys(ep=2, replicate=2, batch=1),
        "ep2-once": keys(ep=2, batch=1) | ONCE,
        "ep2-pp": keys(ep=2, pp=2, batch=4, microbatch=2, schedule=INTERLEAVED),
    },
    6: {
        "ep3-pp": keys(ep=3, pp=2, batch=4, microbatch=2),
        "ep3-replicas": keys(ep=3, replicate=2, batch=1),
    },
    8: {
        "ep4-pp": keys(ep=4, pp=2, tp=2, batch=4, microbatch=2, schedule=V_SHAPE),
        "ep4-replicas": keys(ep=4, replicate=2, batch=1),
        "ep2-hsdp": keys(ep=2, replicate=2, cp=2, batch=2),
    },
}
for ranks, layouts in EXPERT_LAYOUTS.items():
    for (name, layout), kind in product(layouts.items(), ("aux", "bias")):
        LAYOUTS[ranks][f"{kind}-{name}"] = (kind if ranks % 3 else f"{kind}-thirds"), layout
LAYOUTS[2]["aux-ep2-compile"] = "aux-muon", keys(ep=2, batch=4, recompute="full") | COMPILE_BLOCKS
LAYOUTS[2]["bias-ep2-compile"] = "bias", keys(ep=2, batch=4) | COMPILE_BLOCKS
LAYOUTS[4]["ep4-chat"] = "aux-chat", keys(ep=4, tp=2, cp=2, batch=4)

MUON_LAYOUTS = {
    1: {"offload": ("muon", PREFETCH | keys(batch=2)), "compile": ("muon", COMPILE_UPDATE)},
    2: {
        "fsdp-offload": ("muon", OFFLOAD | keys(batch=2)),
        "offload-everything": ("muon", keys(training__enable_cpu_offload=True, batch=4)),
        "replicas": ("muon", keys(replicate=2, batch=4)),
        "tp": ("muon", keys(tp=2)),
        "cp": ("muon", keys(cp=2)),
        "pp-v-shape": ("muon", keys(pp=2, schedule=V_SHAPE)),
        "ep": ("aux-muon", keys(ep=2, batch=4)),
    },
    3: {"fsdp3": ("muon-thirds", keys(batch=4))},
    4: {
        "hsdp": ("muon", keys(replicate=2, batch=2)),
        "fsdp-tp": ("muon", keys(tp=2, batch=4)),
        "tp-pp": ("muon", keys(tp=2, pp=2, microbatch=4)),
        "ep-fsdp-tp": ("aux-muon", keys(ep=2, tp=2, batch=4)),
    },
    8: {"split-experts": ("aux-muon", keys(batch=1))},
}
for ranks, layouts in MUON_LAYOUTS.items():
    LAYOUTS[ranks] |= {f"muon-{name}": layout for name, layout in layouts.items()}

# The first level: each technique once, on two ranks.
FIRST_LEVEL = {
    1: ["accumulate", "recompute-full"],
    2: [
        *("fsdp", "replicas", "offload-fsdp", "fsdp-documents"),
        *("tp", "tp-plain-unfolded", "tp-compile-recompute", "tp-documents"),
        *("cp", "cp-chat", "pp-4x1", "pp-v-shape"),
        *("muon-ep", "muon-tp"),
    ],
}
if (MOST_RANKS := os.environ.get("PARITY_RANKS")) is not None:
    LAYOUTS = {ranks: layouts for ranks, layouts in LAYOUTS.items() if ranks <= int(MOST_RANKS)}
elif IS_FORKS_CHECK:
    LAYOUTS = {n: {name: LAYOUTS[n][name] for name in names} for n, names in FIRST_LEVEL.items()}


def depth(layout):
    """Only a pipeline needs more than two layers."""
    return {} if "parallelism.pipeline_parallel_degree" in layout else keys(model__n_layers=2)


def reference(job, layout):
    return job if depth(layout) else f"{job}, deep"


def with_data(folder, job, layout):
    settings = small_job(folder, JOBS[job] | layout)
    del settings["optimizer.weight_decay_exempt"]  # the default has two parameter groups
    if job.endswith("chat"):
        path = write_records(folder / "chat.jsonl", conversations(150, words=3))
        settings["training.dataset_path"] = str(path)
    elif "data.eos_id" in settings:
        write_documents(settings["training.dataset_path"])
    return settings


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @cache
    def on(ranks):
        folder = tmp_path_factory.mktemp(f"ranks{ranks}")
        layouts = {name: (job, depth(of) | of) for name, (job, of) in LAYOUTS[ranks].items()}
        if ranks == 1:
            every = [each for of_ranks in LAYOUTS.values() for each in of_ranks.values()]
            layouts |= {reference(job, of): (job, depth(of)) for job, of in every}
        cases = {
            name: Case(with_data(folder / name, job, layout), more_flags=FORKS_FLAGS)
            for name, (job, layout) in layouts.items()
        }
        return launch(ranks, cases, folder)

    return on


@pytest.mark.parametrize(
    ("ranks", "name"), [(ranks, name) for ranks, layouts in LAYOUTS.items() for name in layouts]
)
def test_matches_one_process(outcomes, ranks, name):
    job, layout = LAYOUTS[ranks][name]
    outcome = outcomes(ranks)[name]
    if IS_FORKS_CHECK and outcome.refusal:
        pytest.skip(f"{name} is refused: {outcome.refusal}")
    assert_same_training(outcome, outcomes(1)[reference(job, layout)])
    logged = {key for line in outcome.metrics for key in line}
    assert "val_loss" in logged or "validation.enable" not in JOBS[job]
    assert {"expert_load_min", "expert_load_max"} <= logged or "model.n_experts" not in JOBS[job]


def test_the_model_trains_at_all(outcomes):
    """A flag that every job refuses would otherwise leave nothing to fail."""
    assert_ran(outcomes(1)["base"])


def test_the_jobs_exercise_what_they_are_named_for(outcomes):
    one = outcomes(1)
    assert all(line["grad_norm"] > 0.1 for line in one["clipped"].metrics)
    assert [line["step"] for line in one["base"].metrics if "val_loss" in line] == [2, 3]
    assert "output.weight" not in one["tied"].tensors["master"]
    assert one["vocab257"].tensors["exp_avg"]["tok_embeddings.weight"][256].abs().sum() > 0


def test_no_token_is_so_near_a_tie_that_rounding_could_reroute_it(tmp_path):
    every = [each for of_ranks in LAYOUTS.values() for each in of_ranks.values()]
    sparse = {reference(job, of): (job, of) for job, of in every if "model.n_experts" in JOBS[job]}
    cases = {
        name: Case(with_data(tmp_path / name, job, depth(of)), "tests.faults:routing_margins")
        for name, (job, of) in sparse.items()
    }
    margins = {name: min(each.notes[0]) for name, each in launch(1, cases, tmp_path).items()}
    near_ties = {name: margin for name, margin in margins.items() if margin <= 2e-6}
    assert len(margins) >= 2 and not near_ties, f"Give these jobs another debug.seed: {near_ties}"


def test_the_balances_are_at_work(outcomes):
    one = outcomes(1)
    assert all(line["aux_loss"] > 1 for line in one["aux"].metrics if "loss" in line)
    assert one["bias"].tensors["master"]["layers.1.moe.bias"].abs().max() > 0.015
