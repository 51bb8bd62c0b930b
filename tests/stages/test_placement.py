"""What lives on the host: it changes no bit, and the plan chooses it only where it pays."""

import json
import os
import re
import subprocess

import pytest
from safetensors.torch import load_file

import letters
import peer
import preferences
from harness import probe
from ranks import five_steps, layout
from runs import DEVICES, Run, ftune, outcome, token_rows

GIB = 2**30
EVERYTHING = "embedding,head,layers,optimizer,gradients"
ROWS = token_rows(8, peer.VOCABULARY)


def on_host(what):
    return {"env": os.environ | {"FTUNE_ON_HOST": what}}


def assert_same_run(run, *words, what=EVERYTHING, said="streamed layer"):
    resident = outcome(run.train(*words, **on_host("nothing")).path)
    assert "on the host:" not in run.log
    run.train(*words, "--overwrite", **on_host(what))
    assert said in run.log
    assert outcome(run.path) == resident
    assert run.checks()["reload"]["result"] == "passed"


def three_steps(folder, family, device, quantization="none", **sections):
    model = peer.save_random_model(folder / "model", family, num_hidden_layers=5)
    return Run(
        folder,
        model,
        ROWS,
        device=device,
        model={"quantization": quantization},
        validation_dataset={"path": str(folder / "train.jsonl"), "limit": 2},
        step_scheduler={"global_batch_size": 4, "max_steps": 3, "ckpt_every_steps": 1},
        optimizer={"lr": 1e-2},
        **sections,
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "quantization", "lora"),
    [
        ("llama", "none", {"targets": ["q_proj", "up_proj", "lm_head"], "dropout": 0.1}),
        ("qwen2", "nf4", {"also_train": ["lm_head", "o_proj"]}),
        ("qwen3", "fp8", {}),
        ("qwen3_moe", "nf4", {}),
    ],
)
def test_streamed_weights_train_merge_and_generate_alike(
    family, quantization, lora, device, tmp_path
):
    run = three_steps(tmp_path, family, device, quantization, lora=lora)
    assert_same_run(run)

    def results(what):
        merged = tmp_path / what
        ftune("export", "--ckpt", run.path, "--to", merged, "--merge", **on_host(what))
        scored = ftune("eval", run.recipe, "--ckpt", run.path, "--json", **on_host(what))
        return (merged / "model.safetensors").read_bytes(), json.loads(scored.stdout)["val_loss"]

    assert results(EVERYTHING) == results("nothing")


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_may_resume_with_another_placement(device, tmp_path):
    run = three_steps(tmp_path, "qwen2", device, "nf4", lora={}).train(**on_host("layers=2"))
    again = tmp_path / "again"
    ftune("resume", "--ckpt", run.checkpoint(2), "--output_dir", again, **on_host("head,layers=3"))
    for name in [
        "final/adapter_model.safetensors",
        "checkpoints/step_000003/optimizer.safetensors",
    ]:
        assert (again / name).read_bytes() == (run.path / name).read_bytes()


@pytest.mark.parametrize("device", DEVICES)
def test_all_weights_train_alike_with_their_state_on_the_host(device, tmp_path):
    run = three_steps(tmp_path, "qwen2", device)
    assert_same_run(run, "--model.precision=bf16", said="the optimizer's state, the gradients")


@pytest.mark.parametrize("device", DEVICES)
def test_rollouts_and_new_tokens_are_the_same(device, tmp_path):
    model = letters.save_model(tmp_path / "model", num_hidden_layers=3)
    sections = {"lora": {}, "grpo": {"beta": 0.1}, "step_scheduler": {"max_steps": 2}}
    assert_same_run(letters.run(tmp_path, model, device=device, **sections))

    base = preferences.save_model(tmp_path / "base", "qwen2", num_hidden_layers=3)
    rows = [{"prompt": "one <|new|>", "completion": "two <|new|>"}] * 4
    sections = {"model": {"add_tokens": ["<|new|>"]}, "lora": {}, "device": device}
    run = Run(tmp_path / "tokens", base, rows, step_scheduler={"max_steps": 3}, **sections)
    assert_same_run(run)
    words = ["generate", "--ckpt", run.path, "--prompt=one <|new|>", "--max_new_tokens=8"]
    streamed = ftune(*words, **on_host(EVERYTHING))
    assert "3 layers will be streamed" in streamed.stderr
    assert streamed.stdout == ftune(*words).stdout


@pytest.mark.parametrize("device", DEVICES)
def test_a_reference_policy_and_a_teacher_are_the_same(device, tmp_path):
    model = preferences.save_model(tmp_path / "model", num_hidden_layers=3)
    pairs = preferences.pairs(4)
    assert_same_run(
        preferences.make_run("dpo", tmp_path / "dpo", model, pairs, lora={}, device=device)
    )

    teacher = preferences.save_model(tmp_path / "teacher", "qwen2", num_hidden_layers=4)
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs]
    sections = {"distill": {"teacher": str(teacher)}, "device": device}
    run = preferences.make_run("distill", tmp_path / "distill", model, rows, **sections)
    assert_same_run(run, said="4 streamed layers of the teacher")


def test_replicas_stream_and_shards_and_split_models_do_not(tmp_path):
    run = five_steps(tmp_path, "lora")
    assert_same_run(run, *layout(2, "replicate"))
    split = ["--distributed.strategy=split_layers", "--distributed.devices=cpu,cpu"]
    for words in [layout(2, "shard"), split]:
        assert "streamed" not in run.train(*words, "--overwrite", **on_host(EVERYTHING)).log


def test_a_wrong_word_is_named(model, tmp_path):
    run = Run(tmp_path, model, ROWS, lora={})
    for word in ["weights", "layers=", "layers=-1", "layers3"]:
        assert f'FTUNE_ON_HOST has "{word}"' in run.train(status=2, **on_host(word)).log


def shaped(folder, layers, width, inner, rows=4, length=2048, budget=22, **sections):
    """QLoRA of a Llama, of which there is only the config."""
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": 8}
    config = {"model_type": "llama", "vocab_size": 128_256} | sizes | heads
    (folder / "config.json").write_text(json.dumps(config))
    defaults = {
        "device": "cuda",
        "model": {"quantization": "nf4", "max_seq_length": length, "random_weights": True},
        "lora": {},
        "step_scheduler": {"global_batch_size": rows},
        "memory": {"budget": f"{budget}GiB", "host_budget": "120GiB"},
    }
    data = [{"input_ids": [(7 * row + i) % 999 for i in range(length)]} for row in range(rows)]
    return Run(folder, folder, data, **defaults | sections)


def plan(run, *words):
    return json.loads(ftune("plan", run.recipe, "--json", *words).stdout)


@pytest.mark.without_gpu
def test_70b_is_streamed_on_a_small_card_only(tmp_path):
    run = shaped(tmp_path, 80, 8192, 28_672)
    whole, small = plan(run, "--memory.budget=79GiB"), plan(run)
    assert not any(whole["on_host"].values())
    assert small["on_host"]["embedding"] and 40 < small["on_host"]["layers"] <= 80
    assert max(small["phases"].values()) == small["peak_bytes"] <= 22 * GIB
    placed = small["parts"]["weights"] + small["host"]["weights"]
    two_layers = 2 * 0.51 * (2 * 8192 * 9216 + 3 * 8192 * 28_672)
    assert placed == pytest.approx(whole["parts"]["weights"] + two_layers, rel=0.001)
    pinned = small["host_peak_bytes"] - small["host"]["runtime"]
    assert small["parts"]["runtime"] == pytest.approx(920 * 2**20 + pinned / 512, abs=4)
    assert small["host_peak_bytes"] == sum(small["host"].values())
    assert whole["expected_extra_time"] < small["expected_extra_time"] < 0.5


@pytest.mark.without_gpu
def test_one_sequence_of_160_000_tokens_fits_22_gib(tmp_path):
    run = shaped(tmp_path, 32, 4096, 14_336, rows=1, length=160_000, lora={"rank": 32})
    text = ftune("plan", run.recipe).stdout
    assert re.search(r"Peak: .* of 22.0 GiB\nPeak on the host: .*\nExpected speed: \d+%", text)


@pytest.mark.without_gpu
def test_a_refusal_tries_the_host_the_rank_the_targets_and_the_optimizer(tmp_path):
    run = shaped(tmp_path, 8, 4096, 14_336, length=512, budget=7, lora={"rank": 256})
    message = ftune("plan", run.recipe, "--memory.host_budget=3GiB", status=2).stderr
    changes = message.strip().split("It would fit with ")[1].split("; or with ")
    keys = [change.split(":")[0] for change in changes]
    assert keys == ["memory.host_budget", "optimizer.name", "lora.rank", "lora.targets"], message
    for change in changes:
        flag = "--" + change.removesuffix(" on a larger host").replace(": ", "=")
        assert plan(run, "--memory.host_budget=3GiB", flag)["peak_bytes"] <= 7 * GIB


@pytest.mark.without_gpu
def test_the_advised_host_budget_holds_while_loading_too(tmp_path):
    run = shaped(tmp_path, 32, 4096, 14_336, budget=5)
    stored = "--model.random_weights=false"
    for host, need in [("100MiB", "memory.host_budget is 100"), ("4GiB", "too little")]:
        message = ftune("plan", run.recipe, stored, f"--memory.host_budget={host}", status=2).stderr
        assert need in message
        advised = int(re.search(r"memory.host_budget: (\d+)GiB", message)[1])
    for budget, host in [(5, advised), (22, 4)]:
        words = [f"--memory.budget={budget}GiB", f"--memory.host_budget={host}GiB"]
        planned = plan(run, stored, *words)
        assert sum(planned["host"].values()) == planned["host_peak_bytes"] <= host * GIB
    assert planned["host"]["loading"] > 0


def test_inference_streams_only_what_it_must(tmp_path):
    shaped(tmp_path, 32, 4096, 14_336)  # 15,317 MiB: 1,002 in the embedding, and 416 in a layer.

    def placed(gpu, host=20_000):
        command = [probe("placement"), tmp_path, str(gpu), str(host)]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stderr or tuple(map(int, done.stdout.split()))

    assert placed(15_317 + 800) == (0, 0)
    assert placed(15_317) == (1, 0)
    # Two layers make up for the buffers, three for what is missing, and two for a KV cache.
    assert placed(14_000) == (1, 7)
    assert placed(14_000, host=1002 + 5 * 416 + 100) == (1, 5)
    assert "the host has room for only 1.95 GiB" in placed(14_000, host=2000)


def test_a_resume_splits_the_model_rather_than_change_its_micro_batches(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    base = peer.save_random_model(tmp_path / "model", "llama", **sizes)
    rows = [{"input_ids": [(row + i) % 50 for i in range(64)]} for row in range(32)]
    run = Run(tmp_path, base, rows, step_scheduler={"ckpt_every_steps": 1}).train()
    assert "up to 1,024 tokens" in run.log
    refusal = ftune("plan", run.recipe, "--memory.budget=1536MiB", status=2).stderr
    least = 1536 + float(re.search(r"which is ([\d.]+) MiB too little", refusal)[1])
    words = [f"--memory.budget={least + 2:.0f}MiB", "--distributed.devices=cpu,cpu"]
    anew = plan(run, *words)
    assert anew["strategy"] != "split_layers" and anew["tokens_per_micro_batch"] < 1024
    done = ftune("resume", "--ckpt", run.checkpoint(1), "--output_dir", tmp_path / "on", *words)
    assert "up to 1,024 tokens" in done.stderr


def test_a_merged_model_that_is_too_large_to_run_is_kept(model, tmp_path):
    run = Run(tmp_path, model, ROWS, lora={}, device="cpu", step_scheduler={"max_steps": 1}).train()
    merged = tmp_path / "merged"
    done = ftune("export", "--ckpt", run.path, "--merge", "--to", merged, "--memory.budget=1000B")
    assert "too large to compare" in done.stderr and "KL" not in done.stderr
    assert load_file(merged / "model.safetensors")
    assert "were not compared" in (merged / "README.md").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["nf4", "none"])
def test_a_model_larger_than_its_budget_trains_within_the_plan(quantization, tmp_path):
    """Its layers are large enough that a copy which wasn't waited for would show."""
    schedule = {"global_batch_size": 2, "max_steps": 2, "ckpt_every_steps": 1}
    run = shaped(tmp_path, 16, 4096, 14_336, rows=2, length=256, budget=4, step_scheduler=schedule)
    words = [f"--model.quantization={quantization}", "--lora.rank=8"]
    planned = plan(run, *words)
    assert planned["on_host"]["layers"] > 2
    process = run.start(*words)
    log = process.stderr.read()
    _, status, resources = os.wait4(process.pid, 0)
    assert status == 0, log
    assert 1024 * resources.ru_maxrss <= planned["host_peak_bytes"]
    for_tensors = planned["peak_bytes"] - planned["parts"]["runtime"] + 128 * 2**20
    assert max(run.metrics("peak_memory_bytes")) <= for_tensors
    assert run.checks()["reload"]["value"] == 0

    # A resume keeps the sizes of the pieces, which a larger budget alone would not.
    ample = tmp_path / "ample"
    words = ["--ckpt", run.checkpoint(1), "--output_dir", ample, "--memory.budget=14GiB"]
    assert "on the host:" not in ftune("resume", *words).stderr
    resident = load_file(ample / "final/adapter_model.safetensors")
    assert all(weight.equal(resident[name]) for name, weight in run.weights().items())
