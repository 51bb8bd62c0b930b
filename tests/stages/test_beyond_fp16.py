"""Families whose residual stream outgrows fp16 train in that precision all the same."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import letters
import peer
from runs import DEVICES, Run, ftune, outcome, token_rows

ROWS = token_rows(12, peer.VOCABULARY)
LARGEST = torch.finfo(torch.float16).max
# The weights that are made large. Per-layer inputs read the stream in fp16, so in `gemma4_text`
# only the branches may be large.
PLANTED = {
    "gemma3_text": ("down_proj.weight", "post_feedforward_layernorm.weight"),
    "gemma4_text": ("down_proj.weight",),
    "gemma4": ("experts.down_proj", "post_feedforward_layernorm.weight"),
    "gpt_oss": ("experts.down_proj",),
    "qwen3_5_text": ("down_proj.weight", "out_proj.weight"),
    "qwen3_5_moe": ("down_proj.weight",),
    "qwen4_text": ("down_proj.weight", "out_proj.weight"),
    "qwen4_moe": ("down_proj.weight",),
}


def with_every_expert_chosen(keys):
    """Or else rounding would change which of two close ones is."""
    if "text_config" in keys:
        return keys | {"text_config": with_every_expert_chosen(keys["text_config"])}
    return keys | dict.fromkeys({"top_k_experts", "num_experts_per_tok"} & keys.keys(), 6)


def planted_model(folder, family, **settings):
    keys = with_every_expert_chosen(peer.FAMILIES[family]) | settings
    model = peer.save_random_model(folder, family, **keys)
    weights = load_file(model / "model.safetensors")
    for name, weight in weights.items():
        if ".layers.0." not in name and "vis" not in name and name.endswith(PLANTED[family]):
            weight.mul_(0.9 * LARGEST / weight.abs().max())
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


def largest_activation(model):
    seen = []
    for module in model.modules():
        module.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    peer.mean_loss(model, ROWS)
    return max(output.abs().max() for output in seen if isinstance(output, torch.Tensor))


@pytest.fixture(autouse=True)
def as_on_a_t4(monkeypatch):
    monkeypatch.setenv("FTUNE_COMPUTE_CAPABILITY", "75")


def precision_for(device):
    return {"precision": "fp16" if device == "cpu" else "auto"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("family", PLANTED)
def test_steps_are_those_of_fp32(family, method, device, tmp_path):
    model = planted_model(tmp_path / "model", family)
    assert largest_activation(peer.load(model)) > LARGEST
    sections = {"lora": {"rank": 4}} if method == "lora" else {}
    sections |= {"model": precision_for(device), "optimizer": {"lr": 1e-7}}
    steps = {"global_batch_size": len(ROWS), "num_epochs": 12, "ckpt_every_steps": 6}
    run = Run(tmp_path, model, ROWS, device=device, step_scheduler=steps, **sections)
    exact = run.train("--model.precision=fp32", "--device=cpu").metrics()

    run.train("--overwrite")
    assert "in fp16" in run.log and "reference" not in run.log

    assert run.metrics("loss") == pytest.approx([step["loss"] for step in exact], rel=2e-3)
    # By then the loss scale has settled.
    assert run.metrics("grad_norm")[-1] == pytest.approx(exact[-1]["grad_norm"], rel=2e-2)
    assert run.checks()["reload"]["value"] == 0
    ftune("resume", "--ckpt", run.checkpoint(6), "--output_dir", tmp_path / "again")
    assert outcome(tmp_path / "again") == outcome(run.path)


def test_each_overflow_gives_every_block_more_room(tmp_path):
    """The head's gradient is large, as there are few targets, and the MLPs enlarge theirs by more
    than they have room for at first."""
    model = planted_model(tmp_path / "model", "gemma3_text")
    weights = load_file(model / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith("up_proj.weight"):
            weight.mul_(32)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    steps = {"global_batch_size": len(ROWS), "num_epochs": 8}
    run = Run(tmp_path, model, ROWS, lora={}, model={"precision": "fp16"}, step_scheduler=steps)
    skipped = run.train("--optimizer.lr=1e-7").metrics("skipped")
    assert skipped[0] and not skipped[-1]


def test_other_tools_are_told_to_use_bf16(tmp_path):
    model = planted_model(tmp_path / "model", "gemma3_text")
    run = Run(tmp_path, model, ROWS, lora={}, model={"precision": "fp16"}, verify={}).train()
    assert run.checks()["transformers"]["result"] != "failed"
    assert "dtype=torch.bfloat16" in (run.final / "README.md").read_text()
    ftune("export", "--ckpt", run.path, "--merge", "--to", tmp_path / "merged")
    assert AutoConfig.from_pretrained(tmp_path / "merged").dtype == torch.bfloat16


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "qwen3_5_text"])
def test_four_bit_rollouts_sample_the_policy_that_is_trained(family, device, tmp_path):
    sizes = {"vocab_size": len(letters.TOKENS), "intermediate_size": 128}
    model = planted_model(tmp_path / "model", family, **sizes)
    for file in letters.save_model(tmp_path / "letters").glob("tokenizer*"):
        shutil.copy(file, model)
    steps = {"max_steps": 10}  # The first may overflow.
    run = letters.run(tmp_path, model, lora={}, device=device, step_scheduler=steps)
    run.train("--model.quantization=nf4", f"--model.precision={precision_for(device)['precision']}")
    assert max(run.metrics("logprob_gap")) < 5e-3
