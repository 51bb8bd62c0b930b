"""Times the preparation of short chat rows, and Hugging Face's `datasets` on the same cores.

PYTHONPATH=tests python tests/data/measure_scale.py MODEL_FOLDER ROWS... [--peer ROWS]
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from harness import probe

WORDS = ["the", "bees", "make", "honey", "what", "is", "a", "captain's", "log", "of", "1984", "why"]


def write_rows(path, count):
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            turns = [
                {"role": role, "content": " ".join(draw.choices(WORDS, k=words))}
                for role, words in [("user", 10), ("assistant", 15)]
            ]
            file.write(json.dumps({"messages": turns}) + "\n")


def time_ftune(folder):
    """Seconds, and the peak of resident memory that is not a mapped file."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen(
        [probe("data"), "totals", folder / "recipe.yaml", "0"],
        env=os.environ | {"FTUNE_CACHE": str(folder / "cache")},
        stdout=subprocess.DEVNULL,
    ) as process:
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.02)
    assert process.returncode == 0
    return f"{time.perf_counter() - start:.1f} s, {peak >> 20} MiB"


def time_datasets(folder):
    from datasets import load_dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    start = time.perf_counter()
    rows = load_dataset("json", data_files=str(folder / "rows.jsonl"), cache_dir=folder / "hf")
    rows["train"].map(
        lambda batch: {"ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)},
        batched=True,
        remove_columns=["messages"],
    )
    return f"{time.perf_counter() - start:.1f} s"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=Path)
    parser.add_argument("rows", type=int, nargs="+")
    parser.add_argument("--peer", type=int, help="the number of rows at which to time datasets")
    arguments = parser.parse_args()
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for file in ["tokenizer.json", "tokenizer_config.json"]:
                shutil.copyfile(arguments.model / file, folder / file)
            (folder / "config.json").write_text('{"vocab_size": 1000000, "eos_token_id": []}')
            (folder / "recipe.yaml").write_text(
                f"model: {{name: {folder}}}\ndataset: {{path: rows.jsonl}}"
            )
            write_rows(folder / "rows.jsonl", count)
            print(
                f"{count:,} rows: first {time_ftune(folder)}; second {time_ftune(folder)}",
                flush=True,
            )
            if count == arguments.peer:
                print(f"{count:,} rows: datasets {time_datasets(folder)}", flush=True)


if __name__ == "__main__":
    main()
