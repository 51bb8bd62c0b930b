"""`ftune verify` and `ftune export`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import peer
from harness import probe
from runs import DEVICES, Run, ftune, token_rows

ROWS = token_rows(8, peer.VOCABULARY, seed=3)
IDS = ROWS[0]["input_ids"]
WITH_PEERS = os.environ | {"FTUNE_PYTHON": sys.executable}
WITHOUT_PEERS = os.environ | {"FTUNE_PYTHON": "/no/such/python"}


def trained(folder, model, *words, **sections):
    settings = {"optimizer": {"lr": 1e-2}, "step_scheduler": {"max_steps": 4}} | sections
    return Run(folder, model, ROWS, **settings).train(*words, env=WITH_PEERS)


def verify(folder, status, env):
    return json.loads(ftune("verify", "--ckpt", folder, "--json", status=status, env=env).stdout)


def results(checks):
    return {name: check["result"] for name, check in checks.items()}


@pytest.fixture(scope="module")
def adapter_run(model, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("run"), model, lora={"dropout": 0.1})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sections", [{}, {"lora": {}}], ids=["full", "lora"])
def test_a_run_with_a_verify_section_passes_every_check(model, sections, device, tmp_path):
    run = trained(tmp_path, model, verify={}, device=device, **sections)
    checks = run.checks()
    assert results(checks) == dict.fromkeys(["reload", "transformers", "resume"], "passed")
    assert checks["reload"]["value"] == checks["resume"]["value"] == 0
    assert checks["transformers"]["training_kl"] > 100 * checks["transformers"]["untrained_kl"]
    assert "transformers  passed" in run.log


def test_nf4_is_checked_with_widths_that_are_no_multiple_of_its_blocks(model, tmp_path):
    assert peer.SIZES["intermediate_size"] % 64 != 0
    run = trained(tmp_path, model, "--model.quantization=nf4", lora={}, verify={})
    assert set(results(run.checks()).values()) == {"passed"}


def test_a_dropped_adapter_fails_both_reloads(adapter_run, tmp_path):
    copy = shutil.copytree(adapter_run.path, tmp_path / "run")
    dropped = {
        name: weight * ("lora_B" not in name) for name, weight in adapter_run.weights().items()
    }
    save_file(dropped, copy / "final/adapter_model.safetensors")
    checks = verify(copy, 3, WITH_PEERS)
    assert results(checks) == {"reload": "failed", "transformers": "failed", "resume": "passed"}
    assert checks["reload"]["value"] == checks["transformers"]["training_kl"]


def test_a_kl_that_is_not_finite_fails(adapter_run, tmp_path):
    copy = shutil.copytree(adapter_run.path, tmp_path / "run")
    poisoned = {name: weight * torch.nan for name, weight in adapter_run.weights().items()}
    save_file(poisoned, copy / "final/adapter_model.safetensors")
    reload = verify(copy, 3, WITHOUT_PEERS)["reload"]
    assert (reload["result"], reload["value"]) == ("failed", None)


def test_a_resume_that_loses_its_moments_fails(adapter_run):
    output = subprocess.check_output([probe("resume_fault"), adapter_run.checkpoint(4)])
    check = json.loads(output)["resume"]
    assert check["result"] == "failed"
    assert check["value"] > 0


def test_a_check_that_cannot_run_says_why_and_does_not_pass(adapter_run):
    checks = verify(adapter_run.checkpoint(4), 3, WITHOUT_PEERS)
    assert results(checks) == {"reload": "passed", "transformers": "not run", "resume": "passed"}
    assert "/no/such/python" in checks["transformers"]["note"]


def test_a_model_that_hardly_moved_is_inconclusive(model, tmp_path):
    run = trained(tmp_path, model, "--optimizer.lr=1e-9", lora={}, verify={"no_check_resume": True})
    assert results(run.checks()) == {"reload": "passed", "transformers": "inconclusive"}


def test_exporting_an_adapter(adapter_run, tmp_path):
    command = ["export", "--ckpt", adapter_run.checkpoint(4), "--to", tmp_path / "adapter"]
    ftune(*command)
    contents = [
        {file.name: file.read_bytes() for file in folder.iterdir()}
        for folder in (tmp_path / "adapter", adapter_run.final)
    ]
    assert contents[0] == contents[1]
    assert "not an empty folder" in ftune(*command, status=2).stderr


def test_exporting_all_weights_gives_the_runs_precision(model, tmp_path):
    run = trained(tmp_path, model, "--model.precision=bf16")
    ftune("export", "--ckpt", run.checkpoint(4), "--to", tmp_path / "exported")
    for name in ["model.safetensors", "config.json", "README.md"]:
        assert (tmp_path / "exported" / name).read_bytes() == (run.final / name).read_bytes()


@pytest.mark.parametrize("lora", [{}, {"also_train": ["lm_head"]}], ids=["plain", "tied-head"])
def test_merging(model, lora, tmp_path):
    run = trained(tmp_path, model, lora=lora)
    log = ftune("export", "--ckpt", run.path, "--to", tmp_path / "merged", "--merge").stderr
    assert float(log.split("the merged one is ")[1]) < 1e-9
    expected = peer.logits(peer.load(model, run.final), IDS)
    merged = peer.logits(peer.load(tmp_path / "merged"), IDS)
    torch.testing.assert_close(merged, expected, atol=1e-4, rtol=0)
