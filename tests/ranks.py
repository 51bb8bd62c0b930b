"""Runs on several ranks, and the processes behind them."""

from pathlib import Path

import pytest

STRATEGIES = ["replicate", "shard"]
# Two ranks can share one card.
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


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
