"""Times whole GRPO steps of Qwen3-4B's shape on one GPU, with random weights.

There is no stop token, so every completion reaches full length, and every group has advantages.
"""

import argparse
import json
import random
import string
import subprocess
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from card import Card
from workloads import QWEN3_4B

GIB = 2**30
RECIPES = Path(__file__).resolve().parents[2] / "recipes"
REWARD = "def noise(completion_ids, **rest): return [sum(ids) % 1009 for ids in completion_ids]\n"


def prepare(folder: Path, prompt_length: int) -> list[str]:
    """Writes a model with a token for each letter, prompts and a reward. Returns their keys."""
    (folder / "config.json").write_text(json.dumps(asdict(QWEN3_4B)))
    vocabulary = {letter: i for i, letter in enumerate(string.ascii_letters)}
    tokenizer = {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    draw = random.Random(0)
    with (folder / "train.jsonl").open("w") as rows:
        for _ in range(16):
            text = "".join(draw.choices(string.ascii_letters, k=prompt_length))
            print(json.dumps({"question": text}), file=rows)
    (folder / "rewards.py").write_text(REWARD)
    rewards = [{"type": "python", "file": str(folder / "rewards.py"), "function": "noise"}]
    return [
        f"--output_dir={folder / 'run'}",
        f"--model.name={folder}",
        "--model.random_weights=true",
        f"--dataset.path={folder / 'train.jsonl'}",
        "--dataset.subset=null",
        "--dataset.columns={prompt: question}",
        f"--grpo.rewards={json.dumps(rewards)}",
    ]


def measure(card: Card, command: list[str | Path], folder: Path) -> None:
    started = time.perf_counter()
    with card.watching() as usage:
        subprocess.run(command, check=True)
    print(
        f"{time.perf_counter() - started:.1f}s; the process took {usage.peak_bytes / GIB:.2f} GiB"
    )
    for line in map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()):
        print(
            f"step {line['step']}: {line['tokens'] / line['tokens_per_s']:.2f}s,",
            f"tensors {line['peak_memory_bytes'] / GIB:.2f} GiB,",
            f"length {line['completion_length']:.0f}, flat {line['flat_group_share']:.0%},",
            f"logprob_gap {line['logprob_gap']:.2g}",
            flush=True,
        )


def lora(card: Card, ftune: Path, folder: Path) -> None:
    """In bf16: 4 prompts of 512 tokens, with 8 completions of 512 each."""
    recipe = {"lora": {}, "step_scheduler": {"global_batch_size": 32, "max_steps": 3}}
    file = folder / "recipe.yaml"
    file.write_text(json.dumps(recipe))
    measure(card, [ftune, "grpo", file, *prepare(folder, 512)], folder)


def within_24_gb(card: Card, ftune: Path, folder: Path) -> None:
    """The shipped recipe at full lengths: a step, a validation and a save; and all that resumed."""
    words = [*prepare(folder, 2500), "--validation_dataset.fraction=0.25"]
    recipe = RECIPES / "grpo_qwen3_4b_24gb.yaml"
    with card.leaving_free(22 * GIB):
        for steps in [1, 2]:
            length = f"--step_scheduler.max_steps={steps}"
            measure(card, [ftune, "grpo", recipe, "--resume", *words, length], folder)


def main() -> None:
    workloads = {"lora": lora, "24gb": within_24_gb}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--ftune", type=Path, required=True, help="the program to time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workloads[options.workload](Card(), options.ftune, Path(folder))


if __name__ == "__main__":
    main()
