"""A workload's examples, as tokens, so that every trainer gets the same ones."""

import json
import random
from pathlib import Path
from typing import Any

from workloads import Workload

Row = dict[str, list[Any]]
NO_TARGET = -100


def random_rows(workload: Workload) -> list[Row]:
    draw = random.Random(0)
    vocabulary = range(workload.shape.vocab_size)
    count = workload.steps * workload.rows
    return [{"input_ids": draw.choices(vocabulary, k=workload.length)} for _ in range(count)]


def gsm8k_rows(workload: Workload, problems: Path, tokenizer_file: Path) -> list[Row]:
    """The first problems, with their answers as the targets."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    rows = []
    for line in problems.read_text().splitlines()[: workload.steps * workload.rows]:
        problem = json.loads(line)
        question = tokenizer.encode(problem["question"] + "\n").ids
        answer = tokenizer.encode(problem["answer"]).ids
        rows.append(
            {"input_ids": question + answer, "labels": [NO_TARGET] * len(question) + answer}
        )
    return rows
