"""Times ftune and a peer on one GPU, one after the other, and prints the ratios."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from workloads import LORA_RANK, RATE, WARM_UP_STEPS, WORKLOADS, Result, Workload


def measure(command: Sequence[str | Path], output: Path, metrics: Path) -> Result:
    """Runs a trainer whose standard output goes to `output`, and which leaves `metrics`."""
    started = time.perf_counter()
    first_step_s = 0.0
    log = []
    with (
        output.open("w") as stdout,
        subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True) as process,
    ):
        for line in process.stderr or []:
            log.append(line)
            if line.startswith("step 1/"):
                first_step_s = time.perf_counter() - started
    if process.returncode != 0:
        sys.exit("".join(log[-20:]))
    steps = [json.loads(line) for line in metrics.read_text().splitlines() if line.startswith("{")]
    speed = statistics.median(step["tokens_per_s"] for step in steps[WARM_UP_STEPS:])
    return Result(speed, steps[-1]["peak_memory_bytes"], first_step_s)


def write_recipe(workload: Workload, steps: int, folder: Path) -> Path:
    """Every setting that the workload doesn't fix keeps its default."""
    (folder / "config.json").write_text(json.dumps(asdict(workload.shape)))
    draw = random.Random(0)
    with (folder / "train.jsonl").open("w") as rows:
        for _ in range(steps * workload.rows):
            ids = draw.choices(range(workload.shape.vocab_size), k=workload.length)
            print(json.dumps({"input_ids": ids}), file=rows)
    recipe = {
        "output_dir": str(folder / "run"),
        "device": "cuda",
        "model": {"name": str(folder), "random_weights": True},
        "dataset": {"path": str(folder / "train.jsonl")},
        "step_scheduler": {"global_batch_size": workload.rows},
        "optimizer": {"lr": RATE},
    } | ({"lora": {"rank": LORA_RANK}} if workload.lora else {})
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def columns(result: Result) -> str:
    gibibytes = result.peak_bytes / 2**30
    return f"{result.tokens_per_s:10,.0f} {gibibytes:8.1f} {result.first_step_s:9.1f}"


def compare(name: str, steps: int, ftune: Path, peer: str, folder: Path) -> None:
    recipe = write_recipe(WORKLOADS[name], steps, folder)
    output = folder / "output"
    ours = measure([ftune, "sft", recipe], output, folder / "run/metrics.jsonl")
    print(f"{name:20} {'ftune':8} {columns(ours)}", flush=True)
    if peer == "none":
        return
    script = Path(__file__).with_name("peer.py")
    theirs = measure([sys.executable, script, name, str(steps), peer], output, output)
    speed, memory = ours.tokens_per_s / theirs.tokens_per_s, ours.peak_bytes / theirs.peak_bytes
    print(f"{'':20} {peer:8} {columns(theirs)}")
    print(f"{'':20} {'ratio':8} {speed:9.2f}x {memory:7.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; else all")
    parser.add_argument("--peer", choices=["compiled", "plain", "none"], default="compiled")
    parser.add_argument("--steps", type=int, default=10, help="timed steps, after the warm-up")
    parser.add_argument("--ftune", type=Path, required=True, help="the program to time")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}; expected any of {', '.join(WORKLOADS)}")
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    print(f"{'':29} {'tokens/s':>10} {'peak GiB':>8} {'step 1, s':>9}")
    for name in options.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, WARM_UP_STEPS + options.steps, options.ftune, options.peer, Path(folder))


if __name__ == "__main__":
    main()
