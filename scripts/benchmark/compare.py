"""Times ftune and a peer on one device, one after the other, and prints the ratios."""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from card import Card, NoCard
from pictures import picture_rows, write_model
from rows import Row, gsm8k_rows, random_rows
from workloads import RATE, WORKLOADS, Workload

GIB = 2**30
MEASURED = f"{'tokens/s':>9}{'tensors':>9}{'process':>9}{'host':>8}{'step 1':>8}"
HEADER = f"{'':31}{MEASURED}{'planned':>9}{'on host':>9}{'save':>7}"


@dataclass(frozen=True)
class Result:
    tokens_per_s: float  # The median over the steps after the warm-up.
    tensor_bytes: int  # The most that was allocated for tensors at once.
    process_bytes: int  # The most that the whole process took of the card.
    host_bytes: int  # Its largest resident set, which has all that it pinned.
    first_step_s: float  # From the start of the process to the end of step 1.
    log: str

    def __str__(self) -> str:
        memory = f"{self.tensor_bytes / GIB:9.2f}{self.process_bytes / GIB:9.2f}"
        memory += f"{self.host_bytes / GIB:8.2f}"
        return f"{self.tokens_per_s:9,.0f}{memory}{self.first_step_s:7.1f}s"


@dataclass(frozen=True)
class Bench:
    card: Card | NoCard
    workload: Workload
    folder: Path
    rows: list[Row]
    model: Path | None = None  # With weights of the workload's shape, in place of random ones.

    def measure(self, command: Sequence[str | Path], metrics: Path) -> Result:
        """Runs a trainer that logs "step 1/" and leaves `metrics`, or prints them."""
        started = time.perf_counter()
        first_step_s = 0.0
        log = ""
        stopped = False
        with (
            self.card.watching() as usage,
            (self.folder / "output").open("w") as output,
            subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True) as process,
        ):
            for line in process.stderr or []:
                log += line
                if line.startswith("step 1/"):
                    first_step_s = time.perf_counter() - started
                if not self.workload.finishes and line == f"Saving step {self.workload.steps}\n":
                    stopped = True
                    os.kill(process.pid, signal.SIGKILL)
            _, status, resources = os.wait4(process.pid, 0)
        if status != 0 and not stopped:
            sys.exit(log[-2000:])
        lines = metrics.read_text().splitlines()
        steps = [json.loads(line) for line in lines if '"tokens_per_s"' in line]
        timed = steps[self.workload.warm_up :]
        if any(step.get("skipped") for step in timed):
            sys.exit(f"error: a timed step was skipped:\n{log[-2000:]}")
        speed = statistics.median(step["tokens_per_s"] for step in timed)
        memory = steps[-1]["peak_memory_bytes"], usage.peak_bytes, 1024 * resources.ru_maxrss
        return Result(speed, *memory, first_step_s, log)

    def write_recipe(self) -> Path:
        """Every setting that the workload doesn't fix keeps its default."""
        workload, folder = self.workload, self.folder
        if workload.picture_side:
            write_model(workload, folder)
        else:
            (folder / "config.json").write_text(json.dumps(workload.shape.config()))
        (folder / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in self.rows))
        targets = {"targets": workload.targets} if workload.targets else {}
        lora = {"rank": workload.rank, "dropout": workload.dropout} | targets
        saves = {"ckpt_every_steps": workload.warm_up} if workload.saves else {}
        recipe = {
            "output_dir": str(folder / "run"),
            "device": workload.device,
            "model": {
                "name": str(self.model or folder),
                "random_weights": self.model is None,
                "max_seq_length": workload.length,
                "precision": workload.precision,
                "quantization": workload.quantization,
            },
            "lora": lora if workload.rank else False,
            "dataset": {"path": str(folder / "train.jsonl")},
            "step_scheduler": {"global_batch_size": workload.rows} | saves,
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

    def run_script(self, python: str | Path, name: str, *arguments: str | Path) -> Result:
        script = Path(__file__).with_name(name)
        return self.measure([python, script, *arguments], self.folder / "output")

    def run_peer(self, name: str, peer: str) -> Result:
        if self.workload.picture_side:
            return self.run_script(sys.executable, "pictures_peer.py", self.folder, peer)
        return self.run_script(sys.executable, "peer.py", name, str(self.workload.steps), peer)

    def run_unsloth(self, python: Path) -> Result:
        name = "pictures_unsloth.py" if self.workload.picture_side else "unsloth_peer.py"
        return self.run_script(python, name, self.folder)


def logged(pattern: str, result: Result) -> str:
    found = re.search(pattern, result.log)
    return found[1] if found else "-"


def show_peer(peer: str, theirs: Result, ours: Result) -> None:
    speed, memory = ours.tokens_per_s / theirs.tokens_per_s, ours.tensor_bytes / theirs.tensor_bytes
    print(f"{'':22}{peer:9}{theirs}\n{'':22}{'ratio':9}{speed:8.2f}x{memory:8.2f}x", flush=True)


def compare(name: str, bench: Bench, options: argparse.Namespace) -> None:
    ours = bench.run_ftune(options.ftune, *(["--profile"] if options.profile else []))
    planned, save = logged(r"peak at (\S+) GiB", ours), logged(r"training up for (\S+)", ours)
    on_host = logged(r"host, at (\S+) GiB", ours)
    print(f"{name:22}{'ftune':9}{ours}{planned:>9}{on_host:>9}{save:>7}", flush=True)
    if options.verbose:
        print(ours.log)
    elif options.profile:
        print(logged(r"(Profile of step .*\n(?: .*\n)*)", ours), flush=True)
    if options.peer != "none" and bench.workload.has_peer:
        peer = "plain" if bench.workload.device == "cpu" else options.peer  # Liger needs a GPU.
        show_peer(peer, bench.run_peer(name, peer), ours)
    if options.unsloth and bench.workload.suits_unsloth:
        show_peer("unsloth", bench.run_unsloth(options.unsloth), ours)


def rows_of(workload: Workload, folder: Path, options: argparse.Namespace) -> list[Row]:
    if workload.gsm8k:
        return gsm8k_rows(workload, options.gsm8k, options.tokenizer)
    return picture_rows(workload, folder) if workload.picture_side else random_rows(workload)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; else all")
    parser.add_argument("--peer", choices=["compiled", "plain", "none"], default="compiled")
    parser.add_argument("--unsloth", type=Path, help="a Python that has Unsloth, to time that too")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl, for its workload")
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json for those rows")
    parser.add_argument("--models", type=Path, help="a folder that planted.py wrote models to")
    parser.add_argument("--steps", type=int, default=30, help="the most steps to time")
    parser.add_argument("--verbose", action="store_true", help="show ftune's log")
    parser.add_argument("--profile", action="store_true", help="show where a step's time goes")
    parser.add_argument("--ftune", type=Path, required=True, help="the program to time")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}; expected any of {', '.join(WORKLOADS)}")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    names = options.workloads or list(WORKLOADS)
    try:
        card = Card() if any(WORKLOADS[name].device == "cuda" for name in names) else NoCard()
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: the benchmark needs a GPU: {error}")

    print(f"{card.name()}; memory in GiB\n{HEADER}")
    for name in names:
        workload = replace(WORKLOADS[name], timed=min(WORKLOADS[name].timed, options.steps))
        if workload.gsm8k and not (options.gsm8k and options.tokenizer):
            print(f"{name:22}skipped: it needs --gsm8k and --tokenizer")
            continue
        model = options.models / name if options.models else None
        with tempfile.TemporaryDirectory() as folder:
            rows = rows_of(workload, Path(folder), options)
            compare(name, Bench(card, workload, Path(folder), rows, model), options)


if __name__ == "__main__":
    main()
