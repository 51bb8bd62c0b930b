"""Pictures on several ranks or devices, with weights on the host, and in other pieces."""

import json
import os
import re

import pytest

from data.probed_model import chat
from pictures.seeing_models import MODELS, noise, seeing_model
from ranks import DEVICES, STRATEGIES, assert_same_steps, layout
from runs import Run, ftune, outcome

SIZES = {"a.png": (40, 56), "b.png": (48, 32), "c.png": (88, 88)}
TEXT = [{"messages": chat("What?" * length, "no")} for length in (1, 9, 20)]
# In steps of three, some ranks have no picture, and in the second step none has one.
ROWS = [
    {"messages": chat("<image><image>What?", "yes"), "images": ["b.png", "a.png"]},
    *TEXT[1:],
    *TEXT,
    {"messages": chat("<image>What?", "yes"), "images": ["c.png"]},
    {"messages": chat("Say <image>", "hello"), "images": ["a.png"]},
    TEXT[0],
]


def three_steps(folder, family, trains_tower=True, rows=ROWS, **sections):
    seeing_model(folder / "model", family)
    for seed, (name, size) in enumerate(SIZES.items()):
        noise(*size, seed).save(folder / name)
    defaults = {
        "model": {"precision": "fp32"},
        "lora": {"rank": 4, "targets": ["up_proj", *[MODELS[family]["tower"]] * trains_tower]},
        "dataset": {"shuffle": False},
        "validation_dataset": {"path": str(folder / "train.jsonl"), "limit": 2},
        "optimizer": {"lr": 1e-3},
        "step_scheduler": {"global_batch_size": 3, "max_steps": 3, "ckpt_every_steps": 1},
    }
    return Run(folder, folder / "model", rows, **defaults | sections)


def assert_same_on_two_ranks(run, strategies=STRATEGIES):
    alone, names = run.train().metrics(), run.weights().keys()
    for strategy in strategies:
        run.train("--overwrite", *layout(2, strategy))
        assert_same_steps(run, alone)
        assert run.checks()["reload"]["value"] == 0
        assert run.weights().keys() == names


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "trains_tower"),
    [("qwen3_5", False), ("qwen3_vl", True), ("gemma3", True), ("gemma4_small", True)],
)
def test_two_ranks_take_the_steps_of_one(family, trains_tower, device, tmp_path):
    assert_same_on_two_ranks(three_steps(tmp_path, family, trains_tower, device=device))


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("gemma4_small", {"lora": False}),
        ("gemma3", {"lora": False, "model": {"precision": "fp32", "unfreeze": ["vision_tower"]}}),
        ("idefics3", {"lora": {"rank": 4, "also_train": ["vision_model"]}}),
    ],
    ids=["decoder", "both", "tower"],
)
def test_whole_weights_are_sharded_and_resumed(family, sections, tmp_path):
    run = three_steps(tmp_path, family, **sections)
    assert_same_on_two_ranks(run, ["shard"])
    unbroken = outcome(run.path)
    ftune("resume", "--ckpt", run.checkpoint(1), "--overwrite")
    assert outcome(run.path) == unbroken


def test_experts_on_two_ranks_serve_pictures(tmp_path):
    run = three_steps(tmp_path, "qwen3_vl_moe", lora={"rank": 4, "targets": ["q_proj", "visual"]})
    alone = run.train().metrics()
    run.train("--overwrite", "--distributed.ranks=2", "--distributed.ep_size=2")
    assert_same_steps(run, alone)


@pytest.mark.parametrize("trains_tower", [False, True])
def test_pairs_on_two_ranks_take_the_steps_of_one(trains_tower, tmp_path):
    pairs = [
        {"prompt": row["messages"][:1], "chosen": "yes", "rejected": "no way"}
        | {key: row[key] for key in row.keys() - {"messages"}}
        for row in ROWS
    ]
    run = three_steps(tmp_path, "qwen3_vl", trains_tower, pairs, dpo={})
    run.method = "dpo"
    assert_same_on_two_ranks(run, ["shard"])


def test_grpo_on_two_ranks_draws_and_learns_as_one(tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def first(completion_ids, **rest):\n    return [ids[0] for ids in completion_ids]"
    )
    reward = {"type": "python", "file": str(tmp_path / "rewards.py"), "function": "first"}
    grpo = {"num_generations": 3, "max_completion_length": 8, "beta": 0.1, "rewards": [reward]}
    steps = {"global_batch_size": 6, "max_steps": 2}
    run = three_steps(tmp_path, "qwen3_vl", grpo=grpo, step_scheduler=steps)
    assert_same_on_two_ranks(run)
    assert all(run.metrics("grad_norm"))


@pytest.mark.parametrize("devices", ["cpu,cpu", pytest.param("cuda:0,cpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4_small"])
def test_a_split_model_takes_the_steps_of_one_device(family, devices, tmp_path):
    run = three_steps(tmp_path, family)
    alone = run.train().metrics()
    words = ["--distributed.strategy=split_layers", f"--distributed.devices={devices}"]
    run.train("--overwrite", "--device=auto", "--memory.budget=4GiB", *words)
    assert "Strategy: split_layers" in run.log
    assert_same_steps(run, alone)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "sections",
    [{"model": {"quantization": "nf4"}}, {"lora": False, "model": {"precision": "bf16"}}],
    ids=["qlora", "full"],
)
def test_what_lives_on_the_host_changes_no_bit(sections, device, tmp_path):
    run = three_steps(tmp_path, "qwen3_vl", device=device, **sections)
    resident = outcome(run.train().path)
    everything = {"FTUNE_ON_HOST": "embedding,head,layers,optimizer,gradients"}
    run.train("--overwrite", env=os.environ | everything)
    assert "on the host:" in run.log
    assert outcome(run.path) == resident


def test_micro_batches_change_only_rounding(tmp_path):
    """Two examples of a step share a picture, and so its dropout in the tower."""
    rows = [ROWS[0], ROWS[7], TEXT[0]] * 3
    run = three_steps(tmp_path, "qwen3_vl", rows=rows)
    together = run.train("--lora.dropout=0.2").metrics()
    run.train("--overwrite", "--lora.dropout=0.2", "--step_scheduler.local_batch_size=1")
    assert_same_steps(run, together)


@pytest.mark.parametrize("device", DEVICES)
def test_the_least_budget_gives_the_same_bytes_for_a_long_row(device, tmp_path):
    """One of its pictures lies across the end of an MLP's tile."""
    words = "<image>" + "?" * 440 + "<image>" + "?" * 600
    rows = [{"messages": chat(words, "yes"), "images": ["a.png", "c.png"]}, *TEXT[:2]] * 3
    run = three_steps(tmp_path, "qwen3_vl", rows=rows, device=device)
    refusal = ftune("plan", run.recipe, "--memory.budget=512MiB", status=2).stderr
    count, unit = re.search(r"which is ([\d.]+) ([MG])iB too little", refusal).groups()
    budget = 512 + int(float(count) * (1024 if unit == "G" else 1)) - 8
    refusal = ftune("plan", run.recipe, f"--memory.budget={budget}MiB", status=2).stderr
    budget += float(re.search(r"which is ([\d.]+) MiB too little", refusal)[1]) + 0.1
    run.train(f"--memory.budget={int(2**20 * budget)}B")
    assert "512 in an MLP" in run.log and "recompute" in run.log
    tight, lines = outcome(run.path), run.metrics()
    ample = ftune("resume", "--ckpt", run.checkpoint(1), "--overwrite", "--memory.budget=4GiB")
    assert "all activations are kept" in ample.stderr
    assert outcome(run.path) == tight
    assert_same_steps(run.train("--overwrite"), lines)


def go_on_with_text(run, status=0):
    later = Run(run.path.with_name("later"), run.final, TEXT, optimizer={"weight_decay": 0.5})
    later.log = ftune("sft", later.recipe, status=status).stderr
    return later


def test_text_leaves_an_adapters_tower_as_it_is(tmp_path):
    run = three_steps(tmp_path, "qwen3_5").train()
    before, after = run.weights(), go_on_with_text(run).weights()
    unchanged = {name for name, weight in before.items() if weight.equal(after[name])}
    assert unchanged == {name for name in before if "visual" in name} != set()


def test_an_adapter_may_have_the_tower_alone(tmp_path):
    run = three_steps(tmp_path, "qwen3_5", lora={"rank": 4, "targets": ["visual"]}).train()
    assert run.checks()["reload"]["result"] == "passed"
    evaluated = json.loads(ftune("eval", run.recipe, "--ckpt", run.path, "--json").stdout)
    assert evaluated["val_loss"] == pytest.approx(run.metrics("val_loss")[-1], rel=1e-5)
    assert "tunes only the vision tower" in go_on_with_text(run, status=2).log
