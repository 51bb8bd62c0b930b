"""A model's multi-token prediction module trains as in NeMo Automodel, and is exported by name."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import peer
from ranks import assert_same_steps, layout
from runs import DEVICES, Run, ftune, outcome, token_rows
from stages import mtp_peer
from stages.mtp_peer import KINDS, NEMOTRON

# The first has targets that are too near its start for any depth.
ROWS = [{"input_ids": [5, 6], "labels": [5, 6]}, *token_rows(8, peer.VOCABULARY)]
LORA = {"rank": 4, "targets": ["*"], "exclude": ["experts.*"]}
MTP = {"depth": 2, "loss_weight": 0.7}


def three_steps(folder, kind=NEMOTRON, **sections):
    defaults = {
        "model": {"precision": "fp32"},
        "mtp": MTP,
        "dataset": {"shuffle": False},
        "step_scheduler": {"global_batch_size": 3, "ckpt_every_steps": 1},
        "optimizer": {"lr": 2e-3},
    }
    return Run(folder, mtp_peer.save_model(folder, kind), ROWS, **defaults | sections)


def names_of_module(weights):
    return {name for name in weights if name.startswith("mtp.")}


def reference(folder, kind, model, adapter=None):
    return mtp_peer.load(model, folder / "layers", kind, MTP["depth"], MTP["loss_weight"], adapter)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_steps_and_exports_are_the_references(kind, method, device, tmp_path):
    run = three_steps(tmp_path, kind, device=device, **({"lora": LORA} if method == "lora" else {}))
    base, adapter = tmp_path / "model", None
    if method == "lora":  # A warm-up's first update has a rate of 0.
        adapter = tmp_path / "untrained/final"
        warm_up = ["--step_scheduler.max_steps=1", "--lr_scheduler.warmup_steps=1"]
        run.train(*warm_up, f"--output_dir={adapter.parent}")
    expected = reference(tmp_path, kind, base, adapter)
    next_token_loss = peer.mean_loss(peer.load(base), ROWS[:3])
    losses, norms = peer.train(expected, peer.in_batches(ROWS, 3), 2e-3)
    run.train()
    assert run.metrics("loss") == pytest.approx(losses, rel=1e-4)
    assert run.metrics("grad_norm") == pytest.approx(norms, rel=1e-4)
    own_share = MTP["loss_weight"] * run.metrics("mtp_loss")[0]
    assert own_share == pytest.approx(losses[0] - next_token_loss, rel=1e-4)
    assert run.checks()["reload"]["value"] == 0

    whole = tmp_path / "whole"
    ftune("export", "--ckpt", run.path, "--merge", "--to", whole)
    before, after = (load_file(each / "model.safetensors") for each in (base, whole))
    assert names_of_module(after) == names_of_module(before)
    for name in [f"mtp.{kind['fusion'][-1]}.weight", *(n for n in after if "q_proj" in n)]:
        assert not after[name].equal(before[name]), name
    trained = peer.mean_loss(expected, ROWS)
    assert peer.mean_loss(reference(tmp_path, kind, whole), ROWS) == pytest.approx(
        trained, rel=1e-4
    )
    if method == "lora":  # PEFT passes over the module that transformers doesn't have.
        merged = peer.mean_loss(peer.load(whole), ROWS)
        assert peer.mean_loss(peer.load(base, run.final), ROWS) == pytest.approx(merged, rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "model", "lora"),
    [
        ("nemotron_h", {"precision": "bf16"}, False),
        ("nemotron_h", {"precision": "bf16", "quantization": "nf4"}, LORA | {"dropout": 0.1}),
        ("qwen3_5", {"precision": "bf16", "quantization": "fp8"}, {}),
        ("qwen3_5_moe", {"precision": "fp16"}, False),
    ],
    ids=["bf16", "nf4", "fp8", "fp16"],
)
def test_resuming_is_exact_in_every_type(kind, model, lora, device, tmp_path):
    run = three_steps(tmp_path, KINDS[kind], device=device, model=model, lora=lora).train()
    assert not any(run.metrics("skipped"))
    ftune("resume", "--ckpt", run.checkpoint(1), "--output_dir", tmp_path / "again")
    assert outcome(tmp_path / "again") == outcome(run.path)
    ftune("export", "--ckpt", run.checkpoint(3), "--to", tmp_path / "exported")
    assert (tmp_path / "exported" / run.weights_file().name).read_bytes() == (
        run.weights_file().read_bytes()
    )
    if lora is False:
        first = run.metrics()[0]
        exact = run.train("--overwrite", "--model.precision=fp32").metrics()[0]
        for field in ["mtp_loss", "grad_norm"]:
            assert first[field] == pytest.approx(exact[field], rel=0.05)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("nemotron_h", ["--distributed.ranks=2", "--distributed.ep_size=2"]),
        ("nemotron_h", ["--distributed.strategy=split_layers", "--distributed.devices=[cpu, cpu]"]),
        ("qwen3_5", layout(2, "shard")),  # Its head is tied.
        ("qwen3_5", layout(2, "replicate")),
    ],
    ids=["experts", "split", "shard", "replicate"],
)
def test_layouts_and_single_examples_take_the_same_steps(kind, words, tmp_path):
    run = three_steps(tmp_path, KINDS[kind])
    packed = run.train().metrics()
    run.train("--overwrite", "--step_scheduler.local_batch_size=1", *words)
    assert_same_steps(run, packed, ["loss", "mtp_loss", "grad_norm"])
    assert run.checks()["reload"]["value"] == 0


@pytest.mark.parametrize("device", DEVICES)
def test_frozen_weights_on_the_host_change_no_bit(device, tmp_path):
    run = three_steps(tmp_path, device=device, model={"precision": "bf16"}, lora=LORA).train()
    resident = outcome(run.path)
    run.train("--overwrite", env=os.environ | {"FTUNE_ON_HOST": "embedding,head,layers"})
    assert outcome(run.path) == resident


def test_validation_and_a_run_without_the_section_leave_the_module_out(tmp_path):
    run = three_steps(tmp_path, validation_dataset={"path": str(tmp_path / "train.jsonl")}).train()
    expected = peer.mean_loss(peer.load(run.final), ROWS)
    assert run.metrics("val_loss")[-1] == pytest.approx(expected, rel=1e-4)
    assert "mtp was on and is now off" in run.resume("--mtp=false", status=2).log
    run.train("--overwrite", "--mtp=false")
    assert not run.metrics("mtp_loss")
    base = load_file(tmp_path / "model/model.safetensors")
    assert all(run.weights()[name].equal(base[name]) for name in names_of_module(base))


def test_an_adapter_trains_on_with_the_module_or_without(tmp_path):
    first = three_steps(tmp_path, lora={"rank": 4}).train()
    names = [name for name in first.weights() if ".mtp." in name]
    assert names and not any(".experts." in name for name in names)
    for mtp in [True, False]:
        more = Run(tmp_path / str(mtp), first.final, ROWS, mtp=mtp).train().weights()
        assert {more[name].equal(first.weights()[name]) for name in names} == {not mtp}


def test_experts_that_are_stored_stacked_are_exported_so(tmp_path):
    run = three_steps(tmp_path, KINDS["qwen3_5_moe"])
    losses = run.train().metrics("loss")
    file = tmp_path / "model/model.safetensors"
    save_file(mtp_peer.with_stacked_experts(load_file(file)), file, metadata={"format": "pt"})
    assert run.train("--overwrite").metrics("loss") == losses
    assert names_of_module(run.weights()) == names_of_module(load_file(file))


def test_what_cannot_be_trained_is_refused(tmp_path):
    run = three_steps(tmp_path)
    assert "adapts only the MTP module" in run.train("--lora.targets=mtp.*", status=2).log
    assert "is for SFT, not DPO" in ftune("dpo", run.recipe, status=2).stderr
    other = peer.save_random_model(tmp_path / "other")
    assert "has no multi-token prediction" in run.train("--model.name", other, status=2).log

    model = tmp_path / "model"
    peer.load(model).save_pretrained(model)
    assert "has no weights for the multi-token prediction" in run.train(status=2).log
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 2}))
    assert "ftune trains a single module" in run.train("--overwrite", status=2).log
    run.train("--overwrite", "--mtp=false")


def test_a_fault_in_the_module_is_named(tmp_path):
    run = three_steps(tmp_path)
    file = tmp_path / "model/model.safetensors"
    weights = load_file(file)
    weights["mtp.layers.0.eh_proj.weight"][0, 0] = torch.inf
    save_file(weights, file, metadata={"format": "pt"})
    assert "in the MTP module, projection (forward)" in run.train(status=1).log
