"""Times ftune's start on short chat rows, and Hugging Face's `datasets` on the same cores.

    python scripts/benchmark/tokenizing.py [ROWS...] [--peer ROWS] [--model NAME]

ftune's time is that of the whole `ftune plan`. The peer's leaves out Python's imports, and it finds
no targets.
"""

import argparse
import json
import os
import random
import resource
import string
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def write_rows(path: Path, count: int) -> None:
    """A question of 10 words and a reply of 15, from 20,000 made-up words by Zipf's law."""
    draw = random.Random(0)
    words = [
        "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 7))) for _ in range(20_000)
    ]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    with path.open("w") as file:
        for _ in range(count):
            messages = [
                {
                    "role": role,
                    "content": " ".join(draw.choices(words, cum_weights=weights, k=length)),
                }
                for role, length in [("user", 10), ("assistant", 15)]
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def cpu_seconds() -> float:
    usages = map(resource.getrusage, [resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN])
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


@contextmanager
def timed(label: str) -> Iterator[list[str]]:
    """Prints the time of the block, and the remarks that it adds."""
    remarks: list[str] = []
    start, cpu_start = time.perf_counter(), cpu_seconds()
    yield remarks
    times = [f"{time.perf_counter() - start:.2f} s", f"{cpu_seconds() - cpu_start:.2f} s of CPU"]
    print(f"{label}: {', '.join(times + remarks)}", flush=True)


def memory_mib(process: int) -> dict[str, int]:
    lines = map(str.split, Path(f"/proc/{process}/status").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) >> 10 for words in lines if words[-1] == "kB"}


def run_ftune(ftune: Path, recipe: Path) -> str:
    """Returns its peaks of memory."""
    environment = os.environ | {"FTUNE_CACHE": str(recipe.parent / "cache")}
    own = resident = 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([ftune, "plan", recipe], env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            memory = memory_mib(process.pid)
            own = max(own, memory.get("RssAnon", 0))
            resident = max(resident, memory.get("VmHWM", 0))
            time.sleep(0.02)
        if process.returncode != 0:
            log.seek(0)
            raise SystemExit(log.read())
    return f"{own} MiB resident, or {resident} MiB with mapped files"


def time_datasets(rows: Path, model: str, label: str) -> None:
    """With one process, whose tokenizer has a thread a core, and with a process a core."""
    import datasets
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(model)
    for processes in [len(os.sched_getaffinity(0)), None]:
        with (
            tempfile.TemporaryDirectory(dir=rows.parent) as cache,
            timed(f"{label}, datasets with num_proc={processes}"),
        ):
            datasets.Dataset.from_json(str(rows), cache_dir=cache).map(
                lambda batch: {
                    "input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)
                },
                batched=True,
                num_proc=processes,
                remove_columns=["messages"],
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--peer", type=int, help="at which of those sizes to time datasets")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ftune", type=Path, default=ROOT / "build/ftune")
    arguments = parser.parse_args()
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            rows, recipe = Path(folder, "rows.jsonl"), Path(folder, "recipe.yaml")
            write_rows(rows, count)
            keys = {"model": {"name": arguments.model}, "dataset": {"path": str(rows)}}
            recipe.write_text(json.dumps({**keys, "device": "cpu"}))
            label = f"{count:,} rows of {rows.stat().st_size >> 20} MiB"
            for start in ["first", "second"]:
                with timed(f"{label}, ftune's {start} start") as remarks:
                    remarks.append(run_ftune(arguments.ftune, recipe))
            if count == arguments.peer:
                time_datasets(rows, arguments.model, label)


if __name__ == "__main__":
    main()
