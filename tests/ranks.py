"""Runs on several ranks or devices, and the processes behind them."""

from pathlib import Path

import pytest

import peer
from runs import Run, token_rows

STRATEGIES = ["replicate", "shard"]
# Two ranks can share one card.
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
ROWS = token_rows(19, peer.VOCABULARY)
METHODS = {
    "full-tied": ("qwen3", {"optimizer": {"lr": 1e-3, "weight_decay": 0.1}}),
    "full-biases": ("granite", {"optimizer": {"lr": 1e-3}}),
    "lora": ("llama", {"lora": {"rank": 4, "dropout": 0.2, "targets": ["q_proj", "down_proj"]}}),
    "qlora-8bit": (
        "qwen2",
        {
            "lora": {"rank": 64, "also_train": ["lm_head"]},
            "model": {"quantization": "nf4"},
            "optimizer": {"name": "adamw_8bit"},
        },
    ),
}


def five_steps(folder, method, batch=8, device="cpu", **more):
    family, sections = METHODS[method]
    return Run(
        folder,
        peer.save_random_model(folder / "model", family),
        ROWS,
        device=device,
        validation_dataset={"path": str(folder / "train.jsonl"), "limit": 4},
        step_scheduler={
            "global_batch_size": batch,
            "local_batch_size": 2,
            "max_steps": 5,
            "ckpt_every_steps": 2,
            "val_every_steps": 2,
        },
        **sections | {"model": {"precision": "fp32"} | sections.get("model", {})} | more,
    )


def layout(ranks, strategy):
    return ["--distributed.ranks", str(ranks), "--distributed.strategy", strategy]


def children(process):
    return [
        int(pid)
        for task in Path(f"/proc/{process.pid}/task").iterdir()
        for pid in (task / "children").read_text().split()
    ]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_same_steps(run, expected, fields=("loss", "grad_norm", "val_loss")):
    """`expected` is the lines of metrics.jsonl."""
    for field in fields:
        values = [line[field] for line in expected if field in line]
        assert run.metrics(field) == pytest.approx(values, rel=1e-5, abs=0), field
    for field in ("tokens", "target_tokens", "skipped"):
        assert run.metrics(field) == [line[field] for line in expected]
