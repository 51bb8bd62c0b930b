"""Times whole steps of DPO and of distillation on one GPU, with random weights, beside TRL.

dpo is LoRA on Qwen3-4B's shape, with 8 pairs of 1,024 + 256 + 256 tokens in a step, none seen
before. distill trains all weights of Qwen3-0.6B's shape towards Qwen3-4B's, on 4 x 2,048 tokens.
TRL goes first: as it is, with Liger's kernels, and on Unsloth. ftune gets no more memory than the
fastest of those.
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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workloads import QWEN3_4B, Shape

GIB = 2**30
CONTEXT_BYTES = 792 * 2**20  # What a budget holds besides tensors.
QWEN3_06B = Shape("qwen3", 28, 1024, 3072, 128, 151_936, True, num_attention_heads=16)
TINY = Shape("qwen3", 2, 64, 128, 16, 256, True, num_attention_heads=4, num_key_value_heads=2)
PAIRS, EXAMPLES = 8, 4

Recipe = dict[str, Any]


@dataclass(frozen=True)
class Result:
    name: str
    seconds: float  # The median of the steps after the first.
    tensor_bytes: int


def save_model(folder: Path, shape: Shape) -> str:
    """Its config, and a tokenizer that has a token for each letter."""
    folder.mkdir()
    vocabulary = {token: i for i, token in enumerate([*string.ascii_letters, "</s>"])}
    files = {
        "config.json": shape.config(),
        "tokenizer.json": {
            "added_tokens": [],
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        },
        "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", "eos_token": "</s>"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def save_rows(folder: Path, rows: list[dict[str, Any]]) -> dict[str, str]:
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"path": str(folder / "train.jsonl")}


def dpo(folder: Path, steps: int, tiny: bool) -> Recipe:
    draw = random.Random(0)
    prompt, reply = (32, 8) if tiny else (1024, 256)
    lengths = {"prompt": prompt, "chosen": reply - 1, "rejected": reply - 1}  # And a stop token.
    rows = [
        {key: "".join(draw.choices(string.ascii_letters, k=n)) for key, n in lengths.items()}
        for _ in range(steps * PAIRS)
    ]
    return {
        "model": {"name": save_model(folder / "model", TINY if tiny else QWEN3_4B)},
        "lora": {"rank": 16, "alpha": 32},
        "dataset": save_rows(folder, rows),
        "step_scheduler": {"global_batch_size": PAIRS},
    }


def distill(folder: Path, steps: int, tiny: bool) -> Recipe:
    draw = random.Random(0)
    student, teacher, length = (TINY, TINY, 32) if tiny else (QWEN3_06B, QWEN3_4B, 2048)
    rows = [
        {"input_ids": draw.choices(range(student.vocab_size), k=length)}
        for _ in range(steps * EXAMPLES)
    ]
    return {
        "model": {"name": save_model(folder / "model", student)},
        "distill": {
            "teacher": save_model(folder / "teacher", teacher),
            "teacher_random_weights": True,
        },
        "dataset": save_rows(folder, rows),
        "step_scheduler": {"global_batch_size": EXAMPLES},
    }


def run(command: list[str | Path]) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=False)


def time_trl(file: Path, ways: list[str], unsloth: Path | None) -> list[Result]:
    """Those of the ways to run it that came to their end."""
    here = Path(__file__).parent
    commands: dict[str, list[str | Path]] = {
        way: [sys.executable, here / "objectives_peer.py", file, way] for way in ways
    }
    if unsloth:
        commands["unsloth"] = [unsloth, here / "objectives_unsloth.py", file]
    for way, command in commands.items():
        if status := run(command).returncode:
            print(f"warning: the peer {way} ended with status {status}")
    output = file.with_name("peer.jsonl")
    lines = map(json.loads, output.read_text().splitlines() if output.exists() else [])
    return [
        Result(line["name"], statistics.median(line["seconds"][1:]), line["tensor_bytes"])
        for line in lines
    ]


def time_ftune(command: list[str | Path], output: Path) -> Result:
    if status := run(command).returncode:
        sys.exit(f"error: ftune ended with status {status}")
    steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    if any(step["skipped"] or not step["grad_norm"] > 0 for step in steps):
        sys.exit("error: a step of ftune was skipped, or had no gradient")
    seconds = statistics.median(step["tokens"] / step["tokens_per_s"] for step in steps[1:])
    return Result("ftune", seconds, steps[-1]["peak_memory_bytes"])


def compare(objective: str, folder: Path, options: argparse.Namespace) -> None:
    recipe = {"dpo": dpo, "distill": distill}[objective](folder, options.steps, options.tiny)
    recipe["model"] |= {"random_weights": True, "precision": "bf16"}
    recipe |= {"output_dir": str(folder / "run"), "device": "cpu" if options.tiny else "cuda"}
    file = folder / "recipe.yaml"
    file.write_text(json.dumps(recipe))

    peers = time_trl(file, options.peers, options.unsloth)
    fastest = min(peers, key=lambda peer: peer.seconds, default=None)
    command = [options.ftune, objective, file]
    if fastest and not options.tiny:
        command.append(f"--memory.budget={(fastest.tensor_bytes + CONTEXT_BYTES) // 2**20}MiB")
    ours = time_ftune(command, folder / "run")

    rows = recipe["step_scheduler"]["global_batch_size"]
    for result in [*peers, ours]:
        speed = f"{rows / result.seconds:9.2f}{result.tensor_bytes / GIB:9.2f}"
        print(f"{objective:9}{result.name:12}{result.seconds:9.3f}{speed}")
    if fastest:
        print(
            f"{objective:9}ftune is {fastest.seconds / ours.seconds:.2f}x as fast as {fastest.name}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objectives", nargs="+", choices=["dpo", "distill"])
    parser.add_argument("--peers", nargs="*", choices=["trl", "liger"], default=["trl", "liger"])
    parser.add_argument("--unsloth", type=Path, help="a Python that has Unsloth, to time that too")
    parser.add_argument("--steps", type=int, default=6, help="the first only warms up")
    parser.add_argument("--tiny", action="store_true", help="try a tiny shape on the CPU")
    parser.add_argument("--ftune", type=Path, required=True, help="the program to time")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    print(f"{'':21}{'seconds':>9}{'rows/s':>9}{'GiB':>9}")
    for objective in options.objectives:
        with tempfile.TemporaryDirectory() as folder:
            compare(objective, Path(folder), options)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
