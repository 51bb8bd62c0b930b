"""Times ftune and a peer on one GPU, one after the other, and prints the ratios."""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from card import Card
from workloads import RATE, WORKLOADS, Workload

GIB = 2**30
HEADER = f"{'':31}{'tokens/s':>9}{'tensors':>9}{'process':>9}{'step 1':>8}{'planned':>9}{'save':>7}"


@dataclass(frozen=True)
class Result:
    tokens_per_s: float  # The median over the steps after the warm-up.
    tensor_bytes: int  # The most that was allocated for tensors at once.
    process_bytes: int  # The most that the whole process took of the card.
    first_step_s: float  # From the start of the process to the end of step 1.
    log: str

    def __str__(self) -> str:
        memory = f"{self.tensor_bytes / GIB:9.2f}{self.process_bytes / GIB:9.2f}"
        return f"{self.tokens_per_s:9,.0f}{memory}{self.first_step_s:7.1f}s"


@dataclass(frozen=True)
class Bench:
    card: Card
    workload: Workload
    folder: Path

    def measure(self, command: Sequence[str | Path], metrics: Path) -> Result:
        """Runs a trainer that logs "step 1/" and leaves `metrics`, or prints them."""
        started = time.perf_counter()
        first_step_s = 0.0
        log = ""
        with (
            self.card.watching() as usage,
            (self.folder / "output").open("w") as output,
            subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True) as process,
        ):
            for line in process.stderr or []:
                log += line
                if line.startswith("step 1/"):
                    first_step_s = time.perf_counter() - started
        if process.returncode != 0:
            sys.exit(log[-2000:])
        steps = [json.loads(line) for line in metrics.read_text().splitlines() if line[:1] == "{"]
        speed = statistics.median(step["tokens_per_s"] for step in steps[self.workload.warm_up :])
        return Result(speed, steps[-1]["peak_memory_bytes"], usage.peak_bytes, first_step_s, log)

    def write_recipe(self) -> Path:
        """Every setting that the workload doesn't fix keeps its default."""
        workload, folder = self.workload, self.folder
        (folder / "config.json").write_text(json.dumps(workload.shape.config()))
        draw = random.Random(0)
        with (folder / "train.jsonl").open("w") as rows:
            for _ in range(workload.steps * workload.rows):
                ids = draw.choices(range(workload.shape.vocab_size), k=workload.length)
                print(json.dumps({"input_ids": ids}), file=rows)
        recipe = {
            "output_dir": str(folder / "run"),
            "device": "cuda",
            "model": {
                "name": str(folder),
                "random_weights": True,
                "max_seq_length": workload.length,
                "precision": workload.precision,
                "quantization": workload.quantization,
            },
            "lora": {"rank": workload.rank} if workload.rank else False,
            "dataset": {"path": str(folder / "train.jsonl")},
            "step_scheduler": {"global_batch_size": workload.rows},
            "optimizer": {"name": workload.optimizer, "lr": RATE},
            "memory": {"budget": f"{workload.budget_gib}GiB" if workload.budget_gib else "auto"},
        }
        (folder / "recipe.yaml").write_text(json.dumps(recipe))
        return folder / "recipe.yaml"

    def run_ftune(self, ftune: Path, *flags: str) -> Result:
        budget = self.workload.budget_gib
        with self.card.leaving_free(int(budget * GIB) if budget else None):
            command: list[str | Path] = [ftune, "sft", self.write_recipe(), *flags]
            return self.measure(command, self.folder / "run/metrics.jsonl")

    def run_peer(self, name: str, peer: str) -> Result:
        script = Path(__file__).with_name("peer.py")
        steps = str(self.workload.steps)
        return self.measure([sys.executable, script, name, steps, peer], self.folder / "output")


def logged(pattern: str, result: Result) -> str:
    found = re.search(pattern, result.log)
    return found[1] if found else "-"


def compare(name: str, bench: Bench, options: argparse.Namespace) -> None:
    ours = bench.run_ftune(options.ftune, *(["--profile"] if options.profile else []))
    planned, save = logged(r"peak at (\S+) GiB", ours), logged(r"training up for (\S+)", ours)
    print(f"{name:22}{'ftune':9}{ours}{planned:>9}{save:>7}", flush=True)
    if options.verbose:
        print(ours.log)
    elif options.profile:
        print(logged(r"(Profile of step .*\n(?: .*\n)*)", ours), flush=True)
    if options.peer != "none" and bench.workload.has_peer:
        theirs = bench.run_peer(name, options.peer)
        speed = ours.tokens_per_s / theirs.tokens_per_s
        print(f"{'':22}{options.peer:9}{theirs}")
        print(f"{'':22}{'ratio':9}{speed:8.2f}x{ours.tensor_bytes / theirs.tensor_bytes:8.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; else all")
    parser.add_argument("--peer", choices=["compiled", "plain", "none"], default="compiled")
    parser.add_argument("--steps", type=int, default=10, help="the most steps to time")
    parser.add_argument("--verbose", action="store_true", help="show ftune's log")
    parser.add_argument("--profile", action="store_true", help="show where a step's time goes")
    parser.add_argument("--ftune", type=Path, required=True, help="the program to time")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}; expected any of {', '.join(WORKLOADS)}")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        card = Card()
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: the benchmark needs a GPU: {error}")

    print(f"{card.name()}; memory in GiB\n{HEADER}")
    for name in options.workloads or WORKLOADS:
        workload = replace(WORKLOADS[name], timed=min(WORKLOADS[name].timed, options.steps))
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Bench(card, workload, Path(folder)), options)


if __name__ == "__main__":
    main()
