"""Times whole GRPO steps of Qwen3-4B's shape on one GPU, with random weights, beside TRL.

A run counts only if every completion reaches full length, every group has advantages, and the
adapter changes. Otherwise this fails.
"""

import argparse
import json
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from card import Card, Usage
from workloads import QWEN3_4B, Shape

GIB = 2**30
RECIPES = Path(__file__).resolve().parents[2] / "recipes"
REWARD = "def noise(completion_ids, **rest): return [sum(ids) % 1009 for ids in completion_ids]\n"
TINY = Shape("qwen3", 2, 128, 256, 32, 256, True, num_attention_heads=4, num_key_value_heads=2)
GROUP, COMPLETIONS, RANK = 8, 32, 16
RATE = 2e-3  # Far above a usual one, so that the adapter grows within a few steps.
HEADER = f"{'':7}{'step':>4}{'seconds':>9}{'tensors':>9}{'gap':>10}"


@dataclass(frozen=True)
class Step:
    number: int
    seconds: float
    tensor_bytes: int
    gap: float  # The mean distance between the log-probabilities of cached and of full passes.


@dataclass(frozen=True)
class Bench:
    ftune: Path
    folder: Path
    card: Card | None  # Without one, it runs on the CPU.

    @property
    def device(self) -> str:
        return "cuda" if self.card else "cpu"

    def prepare(
        self, shape: Shape, prompt_length: int, prompts: int = 16, reward: str = REWARD
    ) -> list[str]:
        """Writes a model with a token for each letter, prompts and a reward. Returns their keys."""
        folder = self.folder
        (folder / "config.json").write_text(json.dumps(shape.config()))
        vocabulary = {letter: i for i, letter in enumerate(string.ascii_letters)}
        tokenizer = {
            "added_tokens": [],
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        }
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        # Or the family's usual stop token would be added, and now and then be drawn.
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": None}))
        draw = random.Random(0)
        with (folder / "train.jsonl").open("w") as rows:
            for _ in range(prompts):
                text = "".join(draw.choices(string.ascii_letters, k=prompt_length))
                print(json.dumps({"question": text}), file=rows)
        (folder / "rewards.py").write_text(reward)
        rewards = [{"type": "python", "file": str(folder / "rewards.py"), "function": "noise"}]
        return [
            f"--output_dir={folder / 'run'}",
            f"--device={self.device}",
            f"--model.name={folder}",
            "--model.random_weights=true",
            f"--dataset.path={folder / 'train.jsonl'}",
            "--dataset.subset=null",
            "--dataset.columns={prompt: question}",
            f"--grpo.rewards={json.dumps(rewards)}",
        ]

    def measure(
        self, name: str, command: Sequence[str | Path], run: Path, length: int
    ) -> list[Step]:
        """Runs a trainer that leaves ftune's metrics and a final adapter in the folder `run`."""
        started = time.perf_counter()
        with self.card.watching() if self.card else nullcontext(Usage()) as usage:
            done = subprocess.run(
                command, stdout=sys.stderr, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=False
            )
        if done.returncode != 0:
            sys.exit(f"error: {name} ended with status {done.returncode}")
        whole = f"{time.perf_counter() - started:.1f} s in all"

        print(HEADER)
        steps = []
        for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
            if line["completion_length"] != length or line["flat_group_share"] or line["skipped"]:
                sys.exit(f"error: a step of {name} was short, flat or skipped: {line}")
            seconds = line["tokens"] / line["tokens_per_s"]
            step = Step(line["step"], seconds, line["peak_memory_bytes"], line["logprob_gap"])
            memory = step.tensor_bytes / GIB
            print(f"{name:7}{step.number:4}{seconds:9.2f}{memory:9.2f}{step.gap:10.2g}")
            steps.append(step)
        size = adapter_size(run / "final")
        if not size > 0:
            sys.exit(f"error: the adapter of {name} has a size of {size}")
        process = f"; the process took {usage.peak_bytes / GIB:.2f} GiB" if self.card else ""
        print(f"{name:7}{whole}{process}; mean |B| {size:.2g}", flush=True)
        return steps


def adapter_size(folder: Path) -> float:
    """The mean magnitude in its B matrices, which start at zero."""
    tensors = load_file(folder / "adapter_model.safetensors")
    return statistics.fmean(
        b.float().abs().mean().item() for name, b in tensors.items() if "lora_B" in name
    )


def warm_seconds(steps: list[Step]) -> float:
    return statistics.median(step.seconds for step in steps[1:])


def lora(bench: Bench, shape: Shape, length: int, options: argparse.Namespace) -> None:
    """In bf16: 4 prompts of `length` tokens, with 8 completions of as many each."""
    recipe = {
        "model": {"precision": "bf16"},
        "lora": {"rank": RANK, "alpha": 2 * RANK},
        "grpo": {"num_generations": GROUP, "max_completion_length": length},
        "step_scheduler": {"global_batch_size": COMPLETIONS, "max_steps": options.steps},
        "optimizer": {"lr": RATE},
        "lr_scheduler": {"type": "constant"},
    }
    folder = bench.folder
    file = folder / "recipe.yaml"
    file.write_text(json.dumps(recipe))
    words = bench.prepare(shape, length)
    ours = bench.measure("ftune", [bench.ftune, "grpo", file, *words], folder / "run", length)
    if options.peer == "none":
        return
    script = Path(__file__).with_name("grpo_peer.py")
    command: list[str | Path] = [sys.executable, script, folder, bench.device]
    theirs = bench.measure("TRL", command, folder / "peer", length)
    gaps = (
        f"{one.gap / other.gap:.2f}x" if other.gap else "-"
        for one, other in zip(ours, theirs, strict=True)
    )
    print(f"TRL's step takes {warm_seconds(theirs) / warm_seconds(ours):.1f}x the time of ftune's")
    print(f"ftune's gap over transformers', step by step: {', '.join(gaps)}")


def within_24_gb(bench: Bench, card: Card) -> None:
    """The shipped recipe at full lengths: a step, a validation and a save; and all that resumed."""
    words = [*bench.prepare(QWEN3_4B, 2500), "--validation_dataset.fraction=0.25"]
    command: list[str | Path] = [bench.ftune, "grpo", RECIPES / "grpo_qwen3_4b_24gb.yaml", *words]
    with card.leaving_free(22 * GIB):
        for steps in [1, 2]:
            until = ["--resume", f"--step_scheduler.max_steps={steps}"]
            bench.measure("ftune", [*command, *until], bench.folder / "run", 1500)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workload", choices=["lora", "24gb", "tiny"], help="tiny tries lora's steps on the CPU"
    )
    parser.add_argument("--peer", choices=["trl", "none"], default="trl", help="24gb has none")
    parser.add_argument("--steps", type=int, default=3, help="of lora; the first only warms up")
    parser.add_argument("--ftune", type=Path, required=True, help="the program to time")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    try:
        card = None if options.workload == "tiny" else Card()
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: the benchmark needs a GPU: {error}")

    print(f"{card.name() if card else 'CPU'}; memory in GiB", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options.ftune, Path(folder), card)
        if card is None:
            lora(bench, TINY, 24, options)
        elif options.workload == "lora":
            lora(bench, QWEN3_4B, 512, options)
        else:
            within_24_gb(bench, card)


if __name__ == "__main__":
    main()
