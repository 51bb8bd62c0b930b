"""busy.py [FTUNE...]: the quickstart's speed on idle cores, and beside one busy loop for each."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def tokens_per_second(ftune: Path, steps: int, loops: int) -> float:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        for _ in range(loops):
            loop = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            running.enter_context(loop)
            running.callback(loop.kill)
        command = [str(ftune), "sft", str(ROOT / "recipes/quickstart.yaml"), "--device=cpu"]
        command += [f"--output_dir={folder}/run", f"--step_scheduler.max_steps={steps}"]
        command += ["--validation_dataset.limit=1"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(done.stderr)
        lines = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
        speeds: list[float] = [line["tokens_per_s"] for line in lines if "tokens_per_s" in line]
    return statistics.median(speeds[1:])  # The first step warms up.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", type=Path, default=[ROOT / "build/ftune"])
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    for ftune in arguments.programs:
        idle, busy = (tokens_per_second(ftune, arguments.steps, loops) for loops in (0, cores))
        print(f"{ftune}: {idle:.0f} tokens/s on {cores} idle cores, {busy:.0f} on busy ones")


if __name__ == "__main__":
    main()
