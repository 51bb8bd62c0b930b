"""model.quantization: fp8. test_gpu.py holds its validation loss to bf16's."""

import itertools
import json
import math
import os
import re
import sys
from statistics import mean

import pytest
import torch
from safetensors.torch import load_file, save_file

import letters
import peer
from peer_bitsandbytes import save_four_bit
from ranks import assert_same_steps, layout
from runs import DEVICES, Run, ftune, outcome, token_rows

ROWS = token_rows(12, peer.VOCABULARY, longest=70)
FP8 = {"quantization": "fp8"}
FUSED = [["q_proj", "k_proj", "v_proj"], ["o_proj"], ["gate_proj", "up_proj"], ["down_proj"]]


def rounded(values, largest):
    scale = torch.exp2(torch.log2(largest.double().clamp_min(1e-30) / 448).ceil()).float()
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


def by_token(values):
    scale = values.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 448
    return (values / scale).to(torch.float8_e4m3fn).float() * scale


class Product(torch.autograd.Function):
    """Projections of one input share a scale, for their weights and for a token's gradients."""

    @staticmethod
    def forward(context, x, weight):
        context.weight = weight
        return by_token(x) @ weight.T

    @staticmethod
    def backward(context, gradient):
        return by_token(gradient) @ context.weight, None


def fuse_in_fp8(linears):
    """The first computes all their outputs; it is always called first."""
    weight = torch.cat([linear.weight.detach() for linear in linears])
    weight = rounded(weight, weight.abs().max())
    outputs = []

    def forward(index, x):
        if index == 0:
            outputs[:] = Product.apply(x, weight).split([one.out_features for one in linears], -1)
        bias = linears[index].bias
        return outputs[index] + (0 if bias is None else bias)

    for index, linear in enumerate(linears):
        linear.forward = lambda x, index=index: forward(index, x)


def in_fp8(model, groups=FUSED):
    for layer in model.get_decoder().layers:
        modules = {name.split(".")[-1]: module for name, module in layer.named_modules()}
        for names in groups:
            fuse_in_fp8([getattr(modules[name], "base_layer", modules[name]) for name in names])
    return model


@pytest.mark.parametrize(
    ("family", "lora", "groups"),
    [
        ("qwen2", {}, FUSED),
        ("granite", {"targets": ["v_proj", "down_proj"]}, FUSED),
        ("llama", {"targets": ["q_proj"], "also_train": ["up_proj"]}, [*FUSED[:2], FUSED[3]]),
    ],
)
def test_a_step_is_that_of_peft_on_rounded_products(family, lora, groups, tmp_path):
    """From a trained adapter, so that both its factors count. A number that falls on the other side
    of a tie leaves the two a little apart, so they are measured against what FP8 itself changes."""
    model = peer.save_random_model(tmp_path / "model", family)
    steps = {"max_steps": 2}
    start = Run(
        tmp_path / "a", model, ROWS, lora=lora, optimizer={"lr": 1e-2}, step_scheduler=steps
    )
    adapter = start.train().final
    run = Run(tmp_path / "b", model, ROWS, model=FP8 | {"adapter": str(adapter)})
    assert "on an FP8 base" in run.train("--optimizer.max_grad_norm=0").log

    moments = load_file(run.checkpoint(1) / "optimizer.safetensors")
    actual = {name[5:]: 10 * value for name, value in moments.items() if name.startswith("mean/")}

    def errors_from(peft):
        loss = sum(peer.losses(peft, ROWS))
        loss.backward()
        gradients = {
            re.sub(r"^base_model\.model\.|(modules_to_save\.)?default\.", "", name): weight.grad
            for name, weight in peft.named_parameters()
            if weight.requires_grad
        }
        assert gradients.keys() == actual.keys()
        squares = sum((actual[name] - gradients[name]).square().sum() for name in actual)
        return abs(run.metrics("loss")[0] - loss.item()), squares.sqrt().item()

    plain = errors_from(peer.load(model, adapter, trainable=True))
    alike = errors_from(in_fp8(peer.load(model, adapter, trainable=True), groups))
    assert alike[0] < 0.2 * plain[0]
    assert alike[1] < 0.2 * plain[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "precision"),
    [("qwen2", "fp16"), ("gemma3", "bf16"), ("qwen3_moe", "bf16"), ("nemotron_h", "bf16")],
)
def test_reload_and_resume_are_exact(family, precision, device, tmp_path):
    run = Run(
        tmp_path,
        peer.save_random_model(tmp_path / "model", family),
        ROWS,
        device=device,
        model=FP8 | {"precision": precision},
        lora={"dropout": 0.1 if family == "qwen2" else 0},
        step_scheduler={"global_batch_size": 4, "ckpt_every_steps": 1},
    ).train()
    assert run.checks()["reload"]["value"] == 0 and not any(run.metrics("skipped"))
    ftune("resume", "--ckpt", run.checkpoint(1), "--output_dir", tmp_path / "again")
    assert outcome(tmp_path / "again") == outcome(run.path)


@pytest.mark.parametrize("random_weights", [False, True])
def test_shards_hold_the_same_codes(model, random_weights, tmp_path):
    sections = {"model": FP8 | {"random_weights": random_weights}, "lora": {}}
    run = Run(tmp_path, model, ROWS, step_scheduler={"local_batch_size": 1}, **sections)
    alone = run.train().metrics()
    assert_same_steps(run.train("--overwrite", *layout(3, "shard")), alone)
    assert run.checks()["reload"]["value"] == 0


def test_a_merge_is_into_the_rounded_weights_and_transformers_reads_the_adapter(model, tmp_path):
    sections = {"lora": {"targets": ["v_proj"]}, "optimizer": {"lr": 1e-2}, "verify": {}}
    run = Run(tmp_path, model, ROWS, model=FP8, **sections)
    checks = run.train(env=os.environ | {"FTUNE_PYTHON": sys.executable}).checks()
    assert {check["result"] for check in checks.values()} == {"passed"}
    assert checks["transformers"]["value"] < 1e-8
    assert "without FP8" in checks["transformers"]["note"]

    log = ftune("export", "--ckpt", run.path, "--to", tmp_path / "merged", "--merge").stderr
    assert "the dequantized FP8 weights" in log
    expected = load_file(model / "model.safetensors")
    for layer, group in itertools.product(range(2), FUSED):
        names = [name for name in expected if f".{layer}." in name and name.split(".")[-2] in group]
        largest = max(expected[name].abs().max() for name in names)
        expected |= {name: rounded(expected[name], largest) for name in names}
    adapter = run.weights()
    for name in expected:
        if "v_proj" in name:
            a, b = (adapter[f"base_model.model.{name[:-7]}.lora_{x}.weight"] for x in "AB")
            expected[name] += 2 * b @ a
    torch.testing.assert_close(load_file(tmp_path / "merged/model.safetensors"), expected)


@pytest.mark.gpu
def test_a_run_that_fits_only_in_fp8_is_verified_on_the_cpu(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 16384, "num_hidden_layers": 6}
    model = peer.save_random_model(tmp_path / "model", "llama", **sizes)
    sections = {"model": FP8 | {"precision": "fp32"}, "step_scheduler": {"max_steps": 2}}
    run = Run(tmp_path, model, ROWS, device="cuda", lora={}, verify={}, **sections)
    peak = json.loads(ftune("plan", run.recipe, "--json").stdout)["peak_bytes"]
    run.train(
        f"--memory.budget={peak // 2**20 + 1}MiB", env=os.environ | {"FTUNE_PYTHON": sys.executable}
    )
    assert run.checks()["transformers"]["result"] == "passed"
    assert "on the CPU" in run.checks()["transformers"]["note"]


def test_the_plan_counts_a_byte_for_each_weight(model, tmp_path):
    run = Run(tmp_path, model, ROWS, lora={}, model={"precision": "bf16"})
    dense, fp8 = (
        json.loads(ftune("plan", run.recipe, "--json", *words).stdout)["parts"]["weights"]
        for words in [[], ["--model.quantization=fp8"]]
    )
    frozen = sum(
        w.numel() for n, w in load_file(model / "model.safetensors").items() if "proj" in n
    )
    corners = 2 * 4 * 64 * 64  # Of the dense matrices' borders.
    assert dense - fp8 == frozen + 2 * corners


def test_what_cannot_be_held_in_fp8_is_refused(model, tmp_path):
    run = Run(tmp_path, model, ROWS, model=FP8)
    assert "FP8 weights can't be trained. Add a lora section" in run.train(status=2).log
    save_four_bit(model, tmp_path / "packed")
    log = run.train("--lora={}", f"--model.name={tmp_path / 'packed'}", status=2).log
    assert "model.quantization is fp8, but" in log and "is stored in 4 bits" in log
    assert not run.path.exists()


def test_a_weight_that_is_not_finite_is_not_rounded_away(tmp_path):
    model = peer.save_random_model(tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 5] = math.inf
    save_file(weights, model / "model.safetensors")
    run = Run(tmp_path, model, ROWS, model=FP8, lora={}, step_scheduler={"max_steps": 9})
    assert "model.layers.1.mlp, gate and up projections (forward)" in run.train(status=1).log


@pytest.mark.parametrize("device", DEVICES)
def test_grpo_learns(device, tmp_path):
    run = letters.run(
        tmp_path,
        letters.save_model(tmp_path / "model"),
        rows=letters.prompts(96),
        device=device,
        model=FP8,
        lora={},
        step_scheduler={"global_batch_size": 32, "max_steps": 25},
        optimizer={"lr": 5e-3},
        grpo={"temperature": 0.6},
    ).train()
    rewards = run.metrics("reward")
    assert rewards[0] < 0.3 and mean(rewards[-5:]) > 0.7
    assert run.metrics("logprob_gap")[0] < 0.01
    assert run.checks()["reload"]["value"] == 0
