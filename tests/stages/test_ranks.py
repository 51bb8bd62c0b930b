"""One recipe trains the same model on any number of ranks, under either strategy."""

import json
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

import letters
import peer
from harness import probe
from ranks import DEVICES, METHODS, ROWS, STRATEGIES, assert_same_steps, five_steps, layout
from runs import Run, ftune, outcome, token_rows


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [8, 2])
@pytest.mark.parametrize("method", METHODS)
def test_sft_takes_the_steps_of_one_rank(method, batch, device, tmp_path):
    """Ranks get unequal numbers of micro-batches, and with a batch of 2 the third gets none."""
    run = five_steps(tmp_path, method, batch, device).train()
    alone, weights = run.metrics(), run.weights()
    for strategy in STRATEGIES:
        for ranks in [2, 3]:
            run.train("--overwrite", *layout(ranks, strategy))
            assert f"Strategy: {strategy} over {ranks} ranks" in run.log
            assert run.log.count("Training ") == 1
            assert_same_steps(run, alone)
            assert run.checks()["reload"]["value"] == 0
            assert {name: tensor.shape for name, tensor in run.weights().items()} == {
                name: tensor.shape for name, tensor in weights.items()
            }


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_clipping_has_the_same_effect(strategy, tmp_path):
    run = five_steps(tmp_path, "full-tied")
    unclipped = run.train("--optimizer.max_grad_norm=0").metrics("loss")
    alone = run.train("--overwrite", "--optimizer.max_grad_norm=1e-6").metrics()
    assert run.metrics("loss") != pytest.approx(unclipped, rel=1e-3)
    run.train("--overwrite", "--optimizer.max_grad_norm=1e-6", *layout(2, strategy))
    assert_same_steps(run, alone)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [8, 2])
@pytest.mark.parametrize("sections", [{}, {"lora": {"rank": 4}}], ids=["full", "lora"])
def test_grpo_draws_and_learns_as_one_rank(sections, batch, device, tmp_path):
    run = letters.run(
        tmp_path,
        letters.save_model(tmp_path / "model"),
        functions=("share_of_a", "brevity"),
        device=device,
        model={"precision": "fp32"},
        step_scheduler={"global_batch_size": batch, "max_steps": 4},
        optimizer={"lr": 3e-4},
        validation_dataset={"fraction": 0.25},
        grpo={"num_generations": batch // 2 + batch % 4 // 2, "beta": 0.1, "num_iterations": 2},
        **sections,
    ).train()
    alone, completions = run.metrics(), letters.completions(run)
    assert all(line["grad_norm"] > 0 for line in alone)
    for strategy in STRATEGIES:
        for ranks in [2, 3]:
            run.train("--overwrite", *layout(ranks, strategy))
            assert letters.completions(run) == completions
            assert_same_steps(run, alone, ["loss", "grad_norm", "reward", "val_reward"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("method", ["full-tied", "qlora-8bit"])
def test_any_layout_resumes_a_checkpoint(method, strategy, device, tmp_path):
    run = five_steps(tmp_path, method, device=device).train(*layout(3, strategy))
    parts = sorted(path.name for path in run.checkpoint(2).glob("optimizer*"))
    in_parts = [f"optimizer.part-{rank:05}.safetensors" for rank in range(3)]
    assert parts == (in_parts if strategy == "shard" else ["optimizer.safetensors"])
    unbroken, lines = outcome(run.path), run.metrics()
    kept = shutil.copytree(run.checkpoint(2), tmp_path / "kept")

    ftune("resume", "--ckpt", run.checkpoint(2), "--overwrite")
    assert outcome(run.path) == unbroken
    for words in [layout(2, "shard"), layout(2, "replicate"), layout(1, "auto")]:
        log = ftune(
            "resume", "--ckpt", kept, "--output_dir", run.path, "--overwrite", *words
        ).stderr
        assert f"the strategy was {strategy} over 3 ranks" in log
        assert_same_steps(run, lines)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_grpo_resumes_exactly(strategy, tmp_path):
    run = letters.run(
        tmp_path,
        letters.save_model(tmp_path / "model"),
        model={"precision": "fp16"},
        step_scheduler={"ckpt_every_steps": 3},
        grpo={"beta": 0.1, "num_iterations": 2},
        lora={},
    ).train(*layout(2, strategy))
    unbroken = outcome(run.path)
    ftune("export", "--ckpt", run.checkpoint(3), "--to", tmp_path / "adapter")
    assert [path.name for path in (tmp_path / "adapter").glob("*.safetensors")] == [
        "adapter_model.safetensors"
    ]
    assert not list((tmp_path / "adapter").glob("*.cbor"))
    ftune("resume", "--ckpt", run.checkpoint(3), "--overwrite")
    assert outcome(run.path) == unbroken


@pytest.mark.parametrize("method", ["full-tied", "lora"])
def test_a_checkpoint_in_parts_is_verified_exported_and_evaluated(method, tmp_path):
    run = five_steps(tmp_path, method).train("--optimizer.lr=1e-2", *layout(2, "shard"))
    checks = json.loads(ftune("verify", "--ckpt", run.checkpoint(4), "--json").stdout)
    assert {check["result"] for check in checks.values()} == {"passed"} and len(checks) == 3

    ftune("export", "--ckpt", run.checkpoint(5), "--to", tmp_path / "export")
    exported = load_file(tmp_path / "export" / run.weights_file().name)
    torch.testing.assert_close(exported, run.weights(), rtol=0, atol=0)
    words = ["eval", run.recipe, "--ckpt", run.checkpoint(4), "--json", *layout(3, "shard")]
    assert json.loads(ftune(*words).stdout)["val_loss"] == pytest.approx(
        run.metrics("val_loss")[1], rel=1e-6
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_ranks_bad_example_skips_the_step_on_all(strategy, tmp_path):
    model = peer.save_random_model(tmp_path / "model", "qwen2")
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][-1] = torch.nan
    save_file(weights, model / "model.safetensors")
    rows = token_rows(6, peer.VOCABULARY - 1)
    rows[3] = {"input_ids": [peer.VOCABULARY - 1, 3]}
    steps = {"global_batch_size": 2}
    run = Run(tmp_path, model, rows, lora={}, dataset={"shuffle": False}, step_scheduler=steps)
    alone = run.train().metrics()
    run.train("--overwrite", *layout(2, strategy))
    assert run.metrics("skipped") == [False, True, False]
    assert "embedding (forward), for train.jsonl:4" in run.log
    assert run.metrics("loss")[2] == pytest.approx(alone[2]["loss"], rel=1e-5)

    run.train("--overwrite", "--guard.max_consecutive_skips=1", *layout(2, strategy), status=1)
    assert run.log.count("error: ") == 1 and run.saved_steps() == [2]


def test_accumulation_counts_the_ranks_once(model, tmp_path):
    steps = {"local_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1}
    run = Run(tmp_path, model, ROWS, step_scheduler=steps).train(*layout(2, "auto"))
    assert "of 8 examples" in run.log and "replicate over 2 ranks" in run.log
    assert (
        "of 8 examples" in run.resume("--distributed.ranks=1", "--step_scheduler.max_steps=2").log
    )
    for steps, ranks in [(3, 3), (4, 3)]:
        run.train("--resume", f"--step_scheduler.max_steps={steps}", *layout(ranks, "auto"))
        assert f"{steps} steps of 8 examples" in run.log


def test_a_check_that_cannot_run_says_so_on_several_ranks(tmp_path):
    run = five_steps(tmp_path, "lora").train(*layout(2, "shard"))
    shutil.rmtree(tmp_path / "model")
    checks = json.loads(ftune("verify", "--ckpt", run.path, "--json", status=3).stdout)
    assert {check["result"] for check in checks.values()} == {"not run"}


def test_the_plan_shards_what_does_not_fit_whole(tmp_path):
    model = letters.save_model(
        tmp_path / "model", hidden_size=2048, intermediate_size=8192, num_hidden_layers=32
    )
    run = Run(tmp_path, model, [{"input_ids": [1] * 99}], model={"random_weights": True})

    def plan(budget, ranks, *words, **options):
        words = [f"--memory.budget={budget}", f"--distributed.ranks={ranks}", *words]
        done = ftune("plan", run.recipe, "--device=auto", "--json", *words, **options)
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    whole, shared = plan("60GiB", 8), plan("16GiB", 8)
    assert (whole["strategy"], shared["strategy"]) == ("replicate", "shard")
    for part in ["weights", "training_state"]:
        assert shared["parts"][part] == pytest.approx(whole["parts"][part] / 8, rel=0.01)
    weights = whole["parts"]["weights"]  # At two bytes each, where gradients have four.
    assert whole["traffic"]["each_step"] == pytest.approx(2 * 7 / 8 * 2 * weights, rel=0.01)
    assert shared["traffic"]["each_micro_batch"] == pytest.approx(7 / 8 * 4 * weights, rel=0.01)
    words = ["--distributed.strategy=replicate", "--memory.host_budget=3GiB"]
    refusal = plan("16GiB", 8, *words, status=2)
    assert "would fit with distributed.strategy: shard" in refusal


@pytest.mark.parametrize("sections", [{}, {"lora": {"rank": 64}, "model": {"quantization": "nf4"}}])
def test_a_rank_holds_its_share_and_gathers_ahead(sections, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 3}
    model = peer.save_random_model(tmp_path / "model", "qwen2", **sizes)
    # One rank alone would hold its gradients in bf16.
    run = Run(tmp_path, model, ROWS, optimizer={"state_precision": "fp32"}, **sections)

    def watch(ranks, strategy):
        words = [probe("ranks"), run.recipe, "--model.precision=bf16", *layout(ranks, strategy)]
        return json.loads(subprocess.run(words, check=True, capture_output=True).stdout)

    alone, halves, seen = watch(1, "auto"), watch(2, "shard"), watch(4, "shard")
    for part in ["weights", "optimizer"]:
        # One rank also holds the zeros between the adapters of a layer, and shards don't.
        assert 0.37 < halves[part] / alone[part] < 0.505
        assert seen[part] / halves[part] == pytest.approx(0.5, rel=0.01)

    def started_before(seen, event, collective):
        return seen["trace"][: seen["trace"].index(event)].count(f"ftune::{collective}")

    # One agrees on the pass, and then come the embedding's, this layer's and the next one's.
    for layer in range(3):
        assert started_before(seen, f"model.layers.{layer}.self_attn", "all_gather") == layer + 4
    seen = watch(2, "replicate")
    above = 2 if sections else 3  # Two layers, and the head if it is trained.
    assert started_before(seen, "model.layers.0.mlp backward", "all_reduce") == above
