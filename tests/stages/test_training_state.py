"""All weights in 16 bits: split masters, and gradients and moments in bf16."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import peer
from ranks import layout
from runs import DEVICES, Run, ftune, outcome, reseal, token_rows

ROWS = token_rows(256, peer.VOCABULARY, longest=12)
IN_FP32 = "--optimizer.state_precision=fp32"


def bf16_run(folder, model, device="cpu", rate=1e-3, **steps):
    return Run(
        folder,
        model,
        ROWS,
        device=device,
        model={"precision": "bf16"},
        dataset={"shuffle": False},
        optimizer={"lr": rate},
        lr_scheduler={"warmup_steps": 0},
        step_scheduler={"global_batch_size": 4, "max_steps": 4, "ckpt_every_steps": 2} | steps,
    )


def joined(checkpoint, stem):
    parts = [load_file(file) for file in sorted(checkpoint.glob(f"{stem}.*safetensors"))]
    return {
        name: torch.cat([part[name] for part in parts]) if first.dim() else first
        for name, first in parts[0].items()
    }


def state_in(checkpoint):
    return joined(checkpoint, "optimizer")


def masters_in(checkpoint):
    """As the manual says to join them."""
    state = state_in(checkpoint)
    return {
        name: (value.float().view(torch.int32) + state[f"remainder/{name}"]).view(torch.float32)
        for name, value in joined(checkpoint, "model").items()
    }


def moves(weights, model):
    start = load_file(model / "model.safetensors")
    return torch.cat([(weights[name] - start[name]).flatten() for name in sorted(start)])


def share_of(actual, expected):
    return (actual @ expected / expected.square().sum()).item()


@pytest.mark.parametrize("device", DEVICES)
def test_updates_far_below_a_step_of_bf16_add_up_as_in_torch(model, device, tmp_path):
    run = bf16_run(tmp_path, model, device, rate=1e-6, max_steps=16, ckpt_every_steps=16).train()
    expected = peer.load(model, trainable=True)
    peer.train(expected, peer.in_batches(ROWS, 4)[:16], 1e-6)
    ours = moves(masters_in(run.checkpoint(16)), model)
    theirs = moves(expected.state_dict(), model)
    assert share_of(ours, theirs) == pytest.approx(1, abs=0.01)
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_256_micro_batches_sum_as_in_fp32(model, device, tmp_path):
    """After one step, the mean is a tenth of the gradient."""
    run = bf16_run(tmp_path, model, device, global_batch_size=256, local_batch_size=1, max_steps=1)

    def gradient(*words):
        state = state_in(run.train("--overwrite", *words).checkpoint(1))
        return torch.cat([state[n].flatten().float() for n in sorted(state) if "mean/" in n])

    ours, exact = gradient(), gradient(IN_FP32)
    assert share_of(ours, exact) == pytest.approx(1, abs=0.002)
    assert 0 < (ours - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], 10),
        (["--optimizer.name=adamw_8bit"], 8.05),
        ([IN_FP32], 16),
        (["--model.precision=fp16"], 12),
        (["--model.precision=fp32"], 16),
        (layout(2, "replicate"), 12),
    ],
)
def test_bytes_of_a_weight(words, expected, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 2}
    config = {"model_type": "llama", "vocab_size": 256, "num_attention_heads": 8} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    rows = token_rows(8, 256)
    run = Run(tmp_path, tmp_path, rows, model={"random_weights": True, "precision": "bf16"})
    parts = json.loads(ftune("plan", run.recipe, "--json", *words).stdout)["parts"]
    weights = 2 * (4 * 1024 + 3 * 4096) * 1024 + 2 * 256 * 1024
    each = (parts["weights"] + parts["training_state"]) / weights
    assert each == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_state_on_the_host_and_resuming_change_no_bit(model, optimizer, device, tmp_path):
    run = bf16_run(tmp_path, model, device, local_batch_size=2)
    expected = outcome(run.train(f"--optimizer.name={optimizer}").path)
    on_host = os.environ | {"FTUNE_ON_HOST": "optimizer,gradients"}
    ftune("resume", "--ckpt", run.checkpoint(2), "--output_dir", tmp_path / "again", env=on_host)
    assert outcome(tmp_path / "again") == expected


def test_other_ranks_take_the_masters_and_the_moments_over(model, tmp_path):
    run = bf16_run(tmp_path, model).train(*layout(2, "shard"))
    sharded = moves({name: weight.float() for name, weight in run.weights().items()}, model)
    again = tmp_path / "again"
    ftune("resume", "--ckpt", run.checkpoint(2), "--output_dir", again, *layout(1, "auto"))
    alone = moves(load_file(again / "final/model.safetensors"), model)
    assert (alone - sharded).norm() < 0.1 * sharded.norm()


@pytest.mark.parametrize("words", [[], layout(2, "shard")], ids=["whole", "in parts"])
def test_exports_and_new_runs_take_a_checkpoints_whole_masters(model, words, tmp_path):
    saved = bf16_run(tmp_path, model).train(*words).checkpoint(2)
    masters = masters_in(saved)
    assert any(not each.bfloat16().float().equal(each) for each in masters.values())
    for precision, kind in [("fp32", torch.float32), ("fp16", torch.float16)]:
        to = tmp_path / precision
        ftune("export", "--ckpt", saved, "--to", to, f"--model.precision={precision}")
        expected = {name: each.to(kind) for name, each in masters.items()}
        torch.testing.assert_close(load_file(to / "model.safetensors"), expected, atol=0, rtol=0)

    # A warm-up's first update has a rate of 0.
    new = bf16_run(tmp_path / "new", saved, max_steps=1).train("--lr_scheduler.warmup_steps=1")
    torch.testing.assert_close(masters_in(new.checkpoint(1)), masters, atol=0, rtol=0)


def test_an_adapter_on_a_checkpoint_has_the_base_that_other_programs_load(model, tmp_path):
    saved = bf16_run(tmp_path, model).train().checkpoint(2)

    def first_loss(name):
        settings = {"lora": {}, "step_scheduler": {"max_steps": 1}}
        run = Run(tmp_path / name, saved, token_rows(8, 50), **settings)
        return run.train("--model.precision=fp32").metrics("loss")

    beside_remainders = first_loss("beside")
    (saved / "optimizer.safetensors").unlink()
    assert first_loss("alone") == beside_remainders


def test_a_checkpoint_with_whole_masters_and_fp32_moments_resumes(model, tmp_path):
    """0.1.0 wrote those."""
    run = bf16_run(tmp_path, model).train(IN_FP32)
    earlier = shutil.copytree(run.checkpoint(2), tmp_path / "earlier/checkpoints/step_000002")
    state = {name: part for name, part in state_in(earlier).items() if "remainder/" not in name}
    save_file(masters_in(run.checkpoint(2)), earlier / "model.safetensors", {"format": "pt"})
    save_file(state, earlier / "optimizer.safetensors")
    reseal(earlier)

    ftune("resume", "--ckpt", earlier, "--output_dir", tmp_path / "same")
    assert outcome(tmp_path / "same") == outcome(run.path)
    auto = "--optimizer.state_precision=auto"
    log = ftune("resume", "--ckpt", earlier, "--output_dir", tmp_path / "lean", auto).stderr
    assert "fp32 moments are rounded to bf16" in log
    last = tmp_path / "lean/checkpoints/step_000004"
    assert state_in(last)["mean/model.embed_tokens.weight"].dtype == torch.bfloat16
    lean, exact = (moves(masters_in(folder), model) for folder in (last, run.checkpoint(4)))
    assert (lean - exact).norm() < 0.02 * exact.norm()
