"""LoRA and frozen weights train the same model on every layout as in one process."""

from functools import cache

import pytest
import torch

from tests.chats import conversations, write_records
from tests.distributed.test_layouts import (
    AUX,
    BIAS,
    BY_OP,
    CHAT,
    COMPILE_BLOCKS,
    MUON,
    OFFLOAD,
    ONCE,
    VALIDATE,
    ZERO_BUBBLE,
)
from tests.support import Case, assert_same_training, keys, launch, small_job

pytestmark = pytest.mark.slow

# B starts at zero, so A has a gradient from the second step on. Rank 3 divides by no degree.
LORA = keys(lora__rank=3, optimizer__lr=3e-3, optimizer__eps=1e-4, training__steps=3)
LORA |= keys(model__n_layers=2)
FP8_STORAGE = keys(training__frozen_dtype="float8")
JOBS = {
    "dense": LORA | VALIDATE | keys(model__qkv_bias=True, model__wo_bias=True, model__n_layers=4),
    "chat": LORA | CHAT | keys(model__tie_embeddings=True),
    "some": LORA
    | MUON
    | keys(lora__targets="wv,layers.1.*.w2", lora__train_in_full="tok_embeddings,ffn_norm")
    | keys(model__tie_embeddings=True),
    "sparse": AUX | LORA | keys(model__n_shared_experts=1),
    "fp8-storage": BIAS | LORA | FP8_STORAGE | VALIDATE,
    "freeze": keys(model__n_layers=2, training__freeze="tok_embeddings,layers.0,wo,output"),
    "freeze-top": keys(model__n_layers=2, training__freeze="layers.1,norm,output"),
}
LAYOUTS = {
    1: {
        "accumulate-offload": ("dense", OFFLOAD | keys(batch=2, recompute="full")),
    },
    2: {
        "fsdp": ("some", ONCE | keys(batch=2)),
        "replicas": ("chat", keys(replicate=2, batch=4) | BY_OP),
        "tp": ("dense", keys(tp=2)),
        "tp-plain": ("some", keys(tp=2, sp=False, fold=False)),
        "tp-compile-recompute": ("chat", keys(tp=2, recompute="full") | COMPILE_BLOCKS),
        "cp": ("chat", keys(cp=2)),
        "pp": ("some", keys(pp=2, microbatch=4)),
        "pp-zero-bubble": ("dense", keys(pp=2, microbatch=4, schedule=ZERO_BUBBLE)),
        "pp-frozen-first": ("freeze", keys(pp=2, microbatch=4)),
        "pp-frozen-last": ("freeze-top", keys(pp=2, microbatch=4)),
        "fsdp-freeze": ("freeze", keys(batch=2)),
        "ep": ("sparse", keys(ep=2, batch=4)),
    },
    4: {
        "fp8-fsdp-tp-ep": ("fp8-storage", keys(tp=2, ep=2, batch=4)),
    },
}


def case(folder, job, layout):
    settings = small_job(folder, JOBS[job] | layout)
    if job == "chat":
        path = write_records(folder / "chat.jsonl", conversations(150, words=3))
        settings["training.dataset_path"] = str(path)
    return Case(settings)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @cache
    def on(ranks):
        folder = tmp_path_factory.mktemp(f"lora{ranks}")
        layouts = LAYOUTS[ranks] | ({job: (job, {}) for job in JOBS} if ranks == 1 else {})
        return launch(ranks, {x: case(folder / x, *layouts[x]) for x in layouts}, folder)

    return on


@pytest.mark.parametrize(("ranks", "name"), [(n, name) for n in LAYOUTS for name in LAYOUTS[n]])
def test_matches_one_process(outcomes, ranks, name):
    assert_same_training(outcomes(ranks)[name], outcomes(1)[LAYOUTS[ranks][name][0]])


def test_only_the_chosen_weights_have_state_and_each_has_had_a_gradient(outcomes):
    state = outcomes(1)["some"].tensors["exp_avg"] | outcomes(1)["some"].tensors.get("momentum", {})
    adapted = ["layers.0.attention.wv", "layers.1.attention.wv", "layers.1.feed_forward.w2"]
    in_full = ["tok_embeddings", "layers.0.ffn_norm", "layers.1.ffn_norm"]
    expected = {f"{name}.lora_{factor}" for name in adapted for factor in "ab"}
    assert state.keys() == expected | {f"{name}.weight" for name in in_full}
    for job in ("dense", "sparse", "fp8-storage"):
        moments = outcomes(1)[job].tensors["exp_avg"]
        assert all(".lora_" in name and moment.any() for name, moment in moments.items())
    assert "layers.0.moe.experts.w2.lora_a" in outcomes(1)["sparse"].tensors["exp_avg"]


def test_a_frozen_router_keeps_its_bias(outcomes):
    assert torch.all(outcomes(1)["fp8-storage"].tensors["master"]["layers.1.moe.bias"] == 0)
