"""In fp16, every weight's gradient is that of fp32, however much the blocks' differ in size."""

from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

import peer
import preferences
from ranks import layout
from runs import DEVICES, Run, token_rows
from stages import mtp_peer

ROWS = token_rows(6, peer.VOCABULARY)
STILL = {"lr": 1e-30, "betas": [0, 0], "max_grad_norm": 0}
STEPS = 10  # For the loss scale to settle.
EVERY_EXPERT = {"num_experts_per_tok": 6}  # Or else rounding would choose between close ones.
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.02}
# What multiplies the weights whose names end so, from the first layer on. Whole matrices grow: with
# only a few large channels, a random model's gradients change with the least rounding.
SMALL_TABLES = {"embed_tokens.weight": 2**-8, "lm_head.weight": 2**-8}  # As if with more targets.
MLPS = {"down_proj.weight": 2**17, "up_proj.weight": 2**4}
PLANTED = {
    "qwen3_5_text": MLPS,
    "qwen3_5_moe": MLPS,
    "qwen4_text": MLPS,
    # At SwiGLU's limit, its gradient jumps.
    "gpt_oss": {"experts.down_proj": 2**17, "gate_up_proj_bias": 2**-3},
    "gemma3_text": MLPS | {"post_feedforward_layernorm.weight": 2**17},
    "gemma4": MLPS | {"experts.down_proj": 2**17, "post_feedforward_layernorm.weight": 2**15},
    # Per-layer inputs read the stream in fp16.
    "gemma4_text": MLPS | {"post_feedforward_layernorm.weight": 2**12},
}
SETTINGS = {
    "gpt_oss": EVERY_EXPERT,
    "qwen3_5_moe": {
        "text_config": peer.FAMILIES["qwen3_5_moe"]["text_config"] | EVERY_EXPERT | BALANCED
    },
    "gemma4": {"text_config": peer.FAMILIES["gemma4"]["text_config"] | {"top_k_experts": 6}},
}


def planted_model(folder, family):
    return plant(peer.save_random_model(folder, family, **SETTINGS.get(family, {})), family)


def plant(model, family):
    weights = load_file(model / "model.safetensors")
    for name, weight in weights.items():
        for suffix, factor in (SMALL_TABLES | PLANTED[family]).items():
            if name.endswith(suffix):
                weight.mul_(factor)
        weight.copy_(weight.clamp(-60_000, 60_000).half())
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


def standing_still(folder, family, method, device="cpu"):
    """A run whose weights stay as they are, and whose first moments are its last gradients."""
    model = planted_model(folder / "model", family)
    sections = {"model": {"quantization": "nf4"} if method == "qlora" else {}}
    if method != "full":  # While B is zero, A has no gradient.
        start = {"lora": {"rank": 8}, "optimizer": {"lr": 1e-2, "eps": 1e-30}}
        adapter = Run(folder / "adapter", model, ROWS, step_scheduler={"max_steps": 1}, **start)
        sections["model"]["adapter"] = str(adapter.train().final)
    return Run(
        folder,
        model,
        ROWS,
        device=device,
        optimizer=STILL,
        step_scheduler={"global_batch_size": len(ROWS), "local_batch_size": 2, "max_steps": STEPS},
        **sections,
    )


def gradients(run, *words):
    run.train("--overwrite", *words)
    assert not run.metrics("skipped")[-1]
    found = {}
    for file in sorted(run.checkpoint(run.saved_steps()[-1]).glob("optimizer*.safetensors")):
        for name, rows in load_file(file).items():
            if name.startswith("mean/"):
                found.setdefault(name, []).append(rows.double())
    return {name: torch.cat(parts) for name, parts in found.items()}


def exact_gradients(run):
    return gradients(run, "--model.precision=fp32", "--device=cpu", "--step_scheduler.max_steps=1")


def assert_near(found, exact):
    assert found.keys() == exact.keys()
    errors = {
        name: float((found[name] - g).norm() / g.norm()) for name, g in exact.items() if g.any()
    }
    assert {name: error for name, error in errors.items() if not error < 0.03} == {}


@pytest.fixture(autouse=True)
def as_on_a_t4(monkeypatch):
    monkeypatch.setenv("FTUNE_COMPUTE_CAPABILITY", "75")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "method"), [*product(PLANTED, ["full", "lora"]), ("qwen3_5_text", "qlora")]
)
def test_each_gradient_is_that_of_fp32(family, method, device, tmp_path):
    run = standing_still(tmp_path, family, method, device)
    exact = exact_gradients(run)
    assert_near(gradients(run, "--model.precision=fp16"), exact)


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("gemma3_text", layout(2, "replicate")),
        ("gemma4_text", layout(2, "shard")),
        ("qwen3_5_moe", ["--distributed.ranks=2", "--distributed.ep_size=2"]),
    ],
    ids=["replicate", "shard", "experts"],
)
def test_ranks_add_up_gradients_that_had_different_scales(family, words, tmp_path):
    run = standing_still(tmp_path, family, "full")
    exact = exact_gradients(run)
    assert_near(gradients(run, "--model.precision=fp16", *words), exact)


def test_a_rank_without_a_gradient_leaves_the_experts_of_others_theirs(tmp_path):
    """The model already wins one of the two pairs, by so much that its gradient is zero."""
    family = "qwen3_5_moe"
    size = len(preferences.make_model(tmp_path / "model", template=preferences.TEMPLATE).peer)
    text = peer.FAMILIES[family]["text_config"] | EVERY_EXPERT | {"vocab_size": size}
    model = plant(peer.save_random_model(tmp_path / "model", family, text_config=text), family)
    (pair,) = preferences.pairs(1)
    run = preferences.make_run(
        "dpo",
        tmp_path,
        model,
        [pair, pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]}],
        dpo={"loss_type": ["simpo"], "beta": 1e5, "loss_weights": [1e-7]},
        optimizer=STILL,
        step_scheduler={"global_batch_size": 2, "local_batch_size": 1, "max_steps": 2},
    )
    exact = exact_gradients(run)
    words = ["--model.precision=fp16", "--distributed.ranks=2", "--distributed.ep_size=2"]
    assert_near(gradients(run, *words), exact)


def test_the_gradients_of_an_mtp_module_are_those_of_fp32(tmp_path):
    model = plant(mtp_peer.save_model(tmp_path, mtp_peer.KINDS["qwen3_5"]), "qwen3_5_text")
    steps = {"global_batch_size": len(ROWS), "max_steps": STEPS}
    run = Run(tmp_path, model, ROWS, mtp={"depth": 2}, optimizer=STILL, step_scheduler=steps)
    exact = exact_gradients(run)
    assert_near(gradients(run, "--model.precision=fp16"), exact)
