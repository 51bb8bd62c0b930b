"""An export doesn't round what the run didn't train."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import peer
from runs import Run, ftune, token_rows

ROWS = token_rows(4, peer.VOCABULARY)
IN_FP32 = ("A_log", ".D", "dt_bias", "correction_bias", "norm.weight", "router.bias", "sinks")


def exported(result, to, *words):
    log = ftune("export", "--ckpt", result, "--to", to, *words).stderr
    return load_file(to / "model.safetensors"), log


def trained(folder, model, precision):
    sections = {"lora": {"targets": ["v_proj"]}, "optimizer": {"lr": 1e-2}}
    return Run(folder, model, ROWS, model={"precision": precision}, **sections).train()


def changed(weights, base):
    """The last part of each module's name whose type or bits differ."""
    assert weights.keys() == base.keys()
    same = [n for n in base if weights[n].dtype == base[n].dtype and weights[n].equal(base[n])]
    return {name.split(".")[-2] for name in base.keys() - same}


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "granitemoehybrid", "gpt_oss"])
def test_fp32_tensors_among_bf16_leave_as_they_came(family, tmp_path):
    file = peer.save_random_model(tmp_path / "model", family) / "model.safetensors"
    base = {n: w if n.endswith(IN_FP32) else w.bfloat16() for n, w in load_file(file).items()}
    save_file(base, file, {"format": "pt"})
    run = trained(tmp_path, file.parent, "bf16")

    merged, log = exported(run.path, tmp_path / "merged", "--merge")
    assert changed(merged, base) == {"v_proj"}
    assert float(log.split("the merged one is ")[1]) < 1e-2
    assert AutoConfig.from_pretrained(tmp_path / "merged").dtype == torch.bfloat16
    asked, _ = exported(run.path, tmp_path / "asked", "--merge", "--model.precision=bf16")
    again, _ = exported(tmp_path / "merged", tmp_path / "again")
    assert changed(asked, merged) == changed(again, merged) == set()


def test_only_a_type_that_is_asked_for_rounds_the_rest(model, tmp_path):
    run = trained(tmp_path, model, "bf16")
    merged, _ = exported(run.path, tmp_path / "merged", "--merge")
    assert changed(merged, load_file(model / "model.safetensors")) == {"v_proj"}
    asked, _ = exported(run.path, tmp_path / "asked", "--merge", "--model.precision", "bf16")
    assert {weight.dtype for weight in asked.values()} == {torch.bfloat16}
