"""Tiny preference data, and holding one step of a run to a loss that TRL computes."""

import random
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file

import peer
from data.probed_model import chat
from data.small_model import make_model
from runs import Run, ftune, read_rows

Row = dict[str, Any]

# TRL counts all that follows a reply, and its ORPO and CPO add a BOS and an EOS that are missing.
TEMPLATE = (
    "<s>{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
TRL_SETTINGS = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
BATCH, LAST_STEP = 4, 3
LAST_ROWS = range(BATCH * (LAST_STEP - 1), BATCH * LAST_STEP)


def save_model(folder: Path, family: str = "llama", padding: int = 0, **settings: Any) -> Path:
    vocabulary = len(make_model(folder, template=TEMPLATE).peer) + padding
    ids = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 1}
    return Path(peer.save_random_model(folder, family, **ids | settings))


def words(draw: random.Random) -> str:
    return " ".join(draw.choices(["one", "two", "three", "four"], k=draw.randint(1, 6)))


def pairs(count: int = 12) -> list[Row]:
    draw = random.Random(0)
    rows = [{"prompt": chat(words(draw))} for _ in range(count)]
    for row in rows:
        for side, last in [("chosen", " yes"), ("rejected", " no")]:
            row[side] = [{"role": "assistant", "content": words(draw) + last}]
    return rows


def make_run(method: str, folder: Path, model: Path, rows: list[Row], /, **sections: Any) -> Run:
    """Two epochs in order, in fp32. Sections add to the defaults, key by key."""
    defaults: dict[str, Row] = {
        "model": {"precision": "fp32"},
        "dataset": {"shuffle": False},
        "step_scheduler": {
            "global_batch_size": BATCH,
            "local_batch_size": 3,
            "num_epochs": 2,
            "ckpt_every_steps": 2,
        },
        "optimizer": {"lr": 1e-3},
        method: {},
    }
    merged = {name: keys | sections.get(name, {}) for name, keys in defaults.items()}
    run = Run(folder, model, rows, **sections | merged)
    run.method = method
    return run


def train_to_last_step(run: Run) -> Run:
    """With no momentum and no clipping, Adam's first moment is the latest gradient."""
    epochs = ["--step_scheduler.num_epochs=1", f"--step_scheduler.max_steps={LAST_STEP}"]
    run.train(*epochs, "--optimizer.betas=[0, 0.999]", "--optimizer.max_grad_norm=0")
    return run


def before_last_step(run: Run) -> Any:
    """The weights have left the reference by then, so the loss is at no special point."""
    return peer.load(run.checkpoint(LAST_STEP - 1))


def assert_same_last_step(run: Run, policy: Any, loss: Any) -> None:
    assert run.metrics("loss")[-1] == pytest.approx(loss.item(), rel=1e-5, abs=1e-5)
    loss.backward()
    moments = load_file(run.checkpoint(LAST_STEP) / "optimizer.safetensors")
    named = list(policy.named_parameters())
    ours = torch.cat([moments[f"mean/{name}"].flatten() for name, _ in named])
    theirs = torch.cat([weight.grad.flatten() for _, weight in named])
    assert (ours - theirs).norm() / theirs.norm() < 1e-5


def inspect(run: Run, status: int = 0) -> tuple[list[Row], str]:
    done = ftune("inspect", run.recipe, "--json", status=status)
    return read_rows(done.stdout), done.stderr


def tokens(examples: list[Row]) -> list[tuple[list[int], list[int]]]:
    return [(example["input_ids"], example["labels"]) for example in examples]
